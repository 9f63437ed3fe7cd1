"""The options `check_nan` and `check_inf`: look at what each thunk writes, and find the op that is to blame."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Sequence

from thunkwright.debugging.findings import FloatError, Reporter, first_index
from thunkwright.debugging.replay import INFINITY, MOVES, NAN, Kind, Replay, is_inexact
from thunkwright.debugging.sites import Moment, Site, Watcher, device_count
from thunkwright.interpreter import devices, evaluate_instr
from thunkwright.ir import Instr, Shape, ops
from thunkwright.runtime.arguments import Array
from thunkwright.thunks.tree import Allocation, Copy, Slice, Thunk

_NOTE_OF = {NAN: 0, INFINITY: 1}  # whether this call has made one
_NAN_ARGUMENT = 2  # the note of one that holds a NaN, counted from 1
_WORTH_A_WINDOW = 256 << 10  # bytes: in a larger array that is updated in place, only the update is looked at
_ALIGNMENT = 256


class CheckFloats(Watcher):
    def __init__(self) -> None:
        self._blamed: set[tuple[Kind, Instr | None]] = set()

    @functools.cached_property
    def _modes(self) -> dict[Kind, str]:
        modes = {INFINITY: self.options.check_inf, NAN: self.options.check_nan}
        return {kind: mode for kind, mode in modes.items() if mode != "off"}

    @functools.cached_property
    def _spare(self) -> Allocation:
        """For the operands that a thunk overwrites. It grows to the most that any needs."""
        return self.program.allocate(0)

    def around(self, site: Site) -> tuple[list[Thunk], list[Thunk]]:
        if site.is_copy or isinstance(site.instr.op, ops.DeviceOp) or not _may_make_one(site.instr):
            return [], []
        is_fusion = _can_replay(site)
        updated = [_is_only_updated(x) for x in site.instr.op.called[0].parameters] if is_fusion else []
        copies, kept, end = list[Thunk](), list[Slice](), 0
        read = [n for n, x in enumerate(site.inputs) if not (updated and updated[n])]
        for number, where in enumerate(site.inputs):
            if number in read and any(_overlap(where, x) for x in site.outputs):
                copies.append(Copy(where, where := dataclasses.replace(where, allocation=self._spare, offset=end)))
                end += -(-where.size // _ALIGNMENT) * _ALIGNMENT
                self._spare.size = max(self._spare.size, end)
            kept.append(where)
        sources = [number for number in read if is_inexact(site.inputs[number].shape)]
        check = functools.partial(self._check, site, _results(site) if is_fusion else [], sources)
        return copies, [self.look(check, [*kept, *site.outputs], "check", site)]

    def around_call(self) -> tuple[list[Thunk], list[Thunk]]:
        """A NaN in the results that no op made is traced to an argument."""
        if NAN not in self._modes or self.options.debug_thunk_ids or self.options.debug_thunk_names:
            return [], []
        program, names = self.program, [x for x in self.module.entry.parameters for _ in x.shape.leaves()]
        arguments = _inexact_leaves(program.parameters, Shape.tuple_of(program.parameter_shapes))
        results = _inexact_leaves(program.results, program.result_shape)

        def note_arguments(moment: Moment, arrays: list[Array]) -> None:
            holding = (number + 1 for number, x in zip(arguments, arrays, strict=True) if NAN.where(x).any())
            moment.notes[_NAN_ARGUMENT] = next(holding, 0)

        def check_results(moment: Moment, arrays: list[Array]) -> None:
            if (number := moment.notes[_NAN_ARGUMENT]) and not moment.notes[_NOTE_OF[NAN]]:
                for result, array in zip(results, arrays, strict=True):
                    if (bad := NAN.where(array)).any():
                        parameter = names[number - 1]
                        message = (
                            f"argument {self.module.entry.parameters.index(parameter)} ({parameter.name}) of "
                            f"{self.module.name} holds a NaN, and so does result {result} at {list(first_index(bad))}"
                        )
                        remedy = "no op here made one, so look at what made the argument"
                        self._report(NAN, None, moment, FloatError(message, cause=NAN.cause, remedy=remedy))

        first = self.look(note_arguments, list(arguments.values()), "check the arguments")
        return [first], [self.look(check_results, list(results.values()), "check the results")]

    def _check(
        self, site: Site, results: Sequence[Instr], sources: Sequence[int], moment: Moment, arrays: list[Array]
    ) -> None:
        """`results` give the outputs of a fusion that can be replayed. `sources` are the inputs that it computes on."""
        inputs, outputs = arrays[: len(site.inputs)], arrays[len(site.inputs) :]
        replay = None

        def bad_elements(kind: Kind) -> Array | None:
            nonlocal replay
            for array, where, result in itertools.zip_longest(outputs, site.outputs, results):
                is_window = result and _is_update(result)
                if is_inexact(where.shape) and (
                    (is_window and where.size > _WORTH_A_WINDOW) or kind.where(array).any()
                ):
                    replay = replay or (Replay(site.instr, inputs) if results else None)
                    if (
                        bad := kind.where(_updated_part(replay, result, array) if replay and is_window else array)
                    ).any():
                        return bad
            return None

        for kind in self._modes:
            if (bad := bad_elements(kind)) is None:
                continue
            came_in = any(kind.where(inputs[number]).any() for number in sources)
            if came_in and moment.notes[_NOTE_OF[kind]]:
                continue  # what has been reported is spreading
            reporter = Reporter(self.sources, self.module)
            made = [x.operands[1] if _is_update(x) else x for x in results]
            if replay and (origin := replay.origin(kind, made)):
                self._report(kind, origin.instr, moment, reporter.in_fusion(kind, site, moment.turns, replay, origin))
            elif not came_in and not (replay and replay.gives(kind, made)):
                self._report(kind, site.instr, moment, reporter.in_thunk(kind, site, moment.turns, inputs, bad))

    def _report(self, kind: Kind, instr: Instr | None, moment: Moment, error: FloatError) -> None:
        moment.notes[_NOTE_OF[kind]] = 1
        if self._modes[kind] == "fail":
            raise error
        if (kind, instr) not in self._blamed:
            self._blamed.add((kind, instr))
            error.message += f" (on device {devices.current_number()})" * (device_count(self.module) > 1)
            text = str(error).replace(f"error[{kind.cause}]: ", "", 1)
            warnings.warn_explicit(text, RuntimeWarning, "thunkwright", 0)  # no frame here is of use to the reader


def _may_make_one(instr: Instr) -> bool:
    if not isinstance(instr.op, ops.Fusion):
        return is_inexact(instr.shape)
    passive = (*MOVES, ops.Parameter, ops.Constant, ops.Tuple, ops.Iota)
    makers = [x for x in instr.op.calls.instructions if isinstance(x.op, ops.Select) or not isinstance(x.op, passive)]
    return is_inexact(instr.shape) and any(is_inexact(x.shape) for x in makers)


def _can_replay(site: Site) -> bool:
    instr = site.instr
    operands, inputs = ([x.shape for x in each] for each in (instr.operands, site.inputs))
    return isinstance(instr.op, ops.Fusion) and Shape.tuple_of(operands).compatible(Shape.tuple_of(inputs))


def _results(site: Site) -> list[Instr]:
    root = site.instr.op.called[0].root
    return list(root.operands) if isinstance(root.op, ops.Tuple) else [root] * len(site.outputs)


def _is_update(instr: Instr) -> bool:
    """Whether it is a result that only writes a window into an operand of its fusion."""
    is_result = all(user is instr.parent.root and isinstance(user.op, ops.Tuple) for user in instr.users)
    return (
        isinstance(instr.op, ops.DynamicUpdateSlice) and isinstance(instr.operands[0].op, ops.Parameter) and is_result
    )


def _is_only_updated(parameter: Instr) -> bool:
    return all(_is_update(user) and parameter not in user.operands[1:] for user in parameter.users)


def _updated_part(replay: Replay, update: Instr, array: Array) -> Array:
    whole, part, *starts = update.operands
    window = Instr(update.parent, ops.DynamicSlice(part.shape.dims), (whole, *starts), part.shape, update.name)
    found: Array = evaluate_instr(window, [array, *map(replay.value, starts)])
    return found


def _overlap(a: Slice, b: Slice) -> bool:
    return a.allocation is b.allocation and a.offset < b.offset + b.size and b.offset < a.offset + a.size


def _inexact_leaves(allocations: Sequence[Allocation], shape: Shape) -> dict[int, Slice]:
    """Of the arguments or the results, by their position."""
    pairs = enumerate(zip(allocations, (leaf for _, leaf in shape.leaves()), strict=True))
    return {n: Slice(block, 0, x.with_dims(x.dims), x.bytes) for n, (block, x) in pairs if is_inexact(x)}
