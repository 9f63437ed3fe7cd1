"""Copying an array with any strides into a dense one, at the speed of memory."""

from collections.abc import Callable

from thunkwright.codegen.function import Function
from thunkwright.codegen.memory import Pointer
from thunkwright.codegen.values import Value, concatenate, intrinsic, select
from thunkwright.ir.dtypes import S64, unsigned
from thunkwright.runtime.core.language import Field, Procedure, Struct, call, leave_if, memory

_MOST_AXES = 64  # that are longer than one, in an array that fits in memory
_SIZES = (1, 2, 4, 8)  # of the elements that move in registers
_CHANNELS = (2, 3, 4)  # the lengths of a short axis that is woven into a long one, or out of it
_VECTOR_BYTES = 16
_STRIP = 256  # elements of the destination's rows; the source lines that they come from stay in cache


class _Axis(Struct):
    count = Field()
    stride = Field()  # in the source
    to_stride = Field()


class _Plane:
    """Two axes. `inner` is the destination's last, and `outer` has the source's smallest other stride."""

    def __init__(self, axes: Value, to: Value, source: Value) -> None:
        self.fn, self._to, self._source = axes.fn, to, source
        inner, outer = _Axis.item(axes, 0), _Axis.item(axes, 1)
        self.inner_count, self.inner_stride, self.element = inner.count, inner.stride, inner.to_stride
        self.outer_count, self.outer_stride, self.to_stride = outer.count, outer.stride, outer.to_stride

    def source(self, inner: Value | int, outer: Value | int, size: int = 1) -> Pointer:
        return memory(self._source + self.inner_stride * inner + self.outer_stride * outer, unsigned(8 * size))

    def to(self, inner: Value | int, outer: Value | int, size: int = 1) -> Pointer:
        return memory(self._to + self.element * inner + self.to_stride * outer, unsigned(8 * size))

    def each_tile(self, inner_tile: int, outer_tile: int, copy: Callable[[Value, Value], object]) -> None:
        """Copy every tile, and return from the procedure. The last ones overlap their neighbours."""
        fn = self.fn
        with fn.loop(0, self.inner_count, _STRIP) as strip, fn.loop(0, self.outer_count, outer_tile) as outer:
            outer = intrinsic("smin", outer, self.outer_count - outer_tile)
            with fn.loop(strip, intrinsic("smin", strip + _STRIP, self.inner_count), inner_tile) as inner:
                copy(intrinsic("smin", inner, self.inner_count - inner_tile), outer)
        fn.leave(fn.index(0))


def _weave(plane: _Plane, size: int, channels: int) -> None:
    """As from channels first to channels last."""
    fn, lanes = plane.fn, _VECTOR_BYTES // size
    with fn.when(plane.inner_count.eq(channels) & plane.to_stride.eq(channels * size) & (plane.outer_count >= lanes)):
        with fn.loop(0, plane.outer_count, lanes) as start:
            outer = intrinsic("smin", start, plane.outer_count - lanes)
            rows = concatenate([plane.source(channel, outer, size).load(lanes) for channel in range(channels)])
            picks = [channel * lanes + lane for lane in range(lanes) for channel in range(channels)]
            plane.to(0, outer, size).store(rows.shuffle(picks))
        fn.leave(fn.index(0))


def _unweave(plane: _Plane, size: int, channels: int) -> None:
    lanes = _VECTOR_BYTES // size

    def copy(inner: Value, outer: Value) -> None:
        woven = plane.source(inner, 0, size).load(lanes * channels)
        for channel in range(channels):
            plane.to(inner, channel, size).store(woven.shuffle(range(channel, lanes * channels, channels)))

    is_woven = plane.outer_count.eq(channels) & plane.inner_stride.eq(channels * size)
    with plane.fn.when(is_woven & (plane.inner_count >= lanes)):
        plane.each_tile(lanes, channels, copy)


def _transpose(plane: _Plane, size: int) -> None:
    lanes = _VECTOR_BYTES // size
    half = lanes // 2
    zipped = [lane // 2 + lane % 2 * lanes for lane in range(lanes)]

    def copy(inner: Value, outer: Value) -> None:
        rows = [plane.source(inner + row, outer, size).load(lanes) for row in range(lanes)]
        for _ in range(lanes.bit_length() - 1):
            halves = [(rows[row], rows[row + half], start) for row in range(half) for start in (0, half)]
            rows = [first.shuffle([pick + start for pick in zipped], second) for first, second, start in halves]
        for row, vector in enumerate(rows):
            plane.to(inner, outer + row, size).store(vector)

    with plane.fn.when((plane.inner_count >= lanes) & (plane.outer_count >= lanes)):
        plane.each_tile(lanes, lanes, copy)


def _plane_copier(size: int) -> Procedure:
    def body(fn: Function, axes: Value, to: Value, source: Value) -> None:
        plane = _Plane(axes, to, source)
        with fn.when(plane.outer_stride.eq(size)):
            for channels in _CHANNELS:
                _weave(plane, size, channels)
                _unweave(plane, size, channels)
            _transpose(plane, size)
        plane.each_tile(1, 1, lambda i, j: plane.to(i, j, size).store(plane.source(i, j, size).load()))

    return Procedure(body, f"copy_plane_{size}")


_PLANE_COPIERS = {size: _plane_copier(size) for size in _SIZES}


@Procedure
def copy_axes(fn: Function, axes: Value, count: Value, to: Value, source: Value) -> None:
    with fn.when(count > 2):
        outermost = _Axis.item(axes, count - 1)
        with fn.loop(0, outermost.count) as i:
            copy_axes(fn, axes, count - 1, to + i * outermost.to_stride, source + i * outermost.stride)
        fn.leave(fn.index(0))
    plane = _Plane(axes, to, source)
    for size, copier in _PLANE_COPIERS.items():
        with fn.when(plane.element.eq(size)):
            fn.leave(copier(fn, axes, to, source))
    plane.each_tile(
        1, 1, lambda i, j: call(fn, "memcpy", plane.to(i, j).address, plane.source(i, j).address, plane.element)
    )


def _bring_nearest_second(axes: Value, count: Value) -> None:
    fn, second = axes.fn, _Axis.item(axes, 1)
    with fn.loop(2, count) as number:
        axis = _Axis.item(axes, number)
        with fn.when(abs(axis.stride) < abs(second.stride)):
            for name in _Axis.words:
                one, other = getattr(axis, name), getattr(second, name)
                setattr(axis, name, other)
                setattr(second, name, one)


def dimension_at(minor_to_major: Value, position: Value, rank: Value) -> Value:
    """A null order is row-major."""
    fn, dimension = rank.fn, rank.fn.variable(rank - 1 - position)
    with fn.when(minor_to_major.ne(0)):
        dimension.set(memory(minor_to_major)[position])
    return dimension.get()


@Procedure
def copy_array(
    fn: Function, to: Value, order: Value, source: Value, strides: Value, dims: Value, rank: Value, element: Value
) -> None:
    """`to` is dense in the minor-to-major `order`. `strides` are the source's, in bytes."""
    axes = fn.stack(S64, (_MOST_AXES + 2) * len(_Axis.words)).address.to(S64)
    count, size, run = fn.variable(fn.index(0)), fn.variable(element), fn.variable(element)
    with fn.loop(0, rank) as position:
        leave_if(memory(dims)[position].eq(0))
    with fn.loop(0, rank) as position, fn.repeat() as next_if:
        dimension = dimension_at(order, position, rank)
        length, stride, to_stride = memory(dims)[dimension], memory(strides)[dimension], size.get()
        size.set(to_stride * length)
        next_if(length.eq(1))
        extends_run = count.get().eq(0) & stride.eq(to_stride)  # what is dense on both sides moves as one element
        run.set(select(extends_run, size.get(), run.get()))
        next_if(extends_run)
        with fn.when(count.get().ne(0)):
            last = _Axis.item(axes, count.get() - 1)
            extends_last = stride.eq(last.stride * last.count)
            last.count = select(extends_last, last.count * length, last.count)
            next_if(extends_last)
        axis = _Axis.item(axes, count.get())
        axis.count, axis.stride, axis.to_stride = length, stride, to_stride
        count.set(count.get() + 1)
        next_if(count.get().ne(0))
    with fn.when(count.get().eq(0)):
        fn.leave(call(fn, "memcpy", to, source, run.get()))
    spare = _Axis.item(axes, count.get())
    spare.count, spare.stride, spare.to_stride = 1, 0, 0
    _bring_nearest_second(axes, count.get())
    copy_axes(fn, axes, count.get(), to, source)
