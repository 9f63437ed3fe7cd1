"""The threads that work on one row together: how many they are, and how they reduce and scan."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from thunkwright.backends.gpu.kernels.device import MOST_THREADS, VECTOR_BYTES, WARP, DeviceFrame, DevicePointer
from thunkwright.codegen.values import Value, select
from thunkwright.ir.dtypes import U8

BLOCK = 128  # threads, unless a team needs more
PROCESSORS = 132  # of a large device
BUSY = PROCESSORS * 1024  # threads that keep it busy
LOCAL_BYTES = 40 << 10  # of shared memory, for the rows of a block
SHORT_ROW = 4  # elements, which one thread takes whichever way they lie
MOST_TURNS = 8  # vectors of a row that a thread keeps in registers
EXCHANGE_BYTES = 48  # that each member may bring to a reduction
_COLUMN_BLOCK = 512
_NARROWEST_STRIP = 8  # rows, which fill a sector
_COLUMN_LOCAL_BYTES = 16 << 10

Combine = Callable[[Sequence[Value], Sequence[Value]], list[Value]]


class Team(NamedTuple):
    """`size` threads. With `across`, neighbouring threads and a thread's vector lie across rows, and else along one."""

    size: int
    per_block: int
    across: bool
    width: int  # of a vector

    @property
    def threads(self) -> int:
        return self.size * self.per_block

    @property
    def rows(self) -> int:
        return self.width if self.across else 1


def power_of_two(number: int) -> int:
    """The least that is not below `number`."""
    return 1 << (number - 1).bit_length()


def team_across(rows: int, length: int, width: int, local_bytes: int) -> Team | None:
    """For rows that lie side by side in memory. None if a block's rows would not fit in shared memory."""
    teams, size = rows // width, 1
    side = min(WARP, power_of_two(teams))
    while teams * size < BUSY and length >= 8 * size:
        if size * side == _COLUMN_BLOCK:
            if teams >= side * PROCESSORS or side * width <= _NARROWEST_STRIP:
                break
            side //= 2  # narrower strips make more blocks
        size *= 2
    per_block = max(side, BLOCK // size if teams > WARP else WARP // size)
    return Team(size, per_block, True, width) if per_block * width * local_bytes <= _COLUMN_LOCAL_BYTES else None


def team_along(rows: int, length: int, width: int, local_bytes: int) -> Team:
    """For contiguous rows. A smaller team needs fewer barriers and shuffles, but the device has to be filled."""
    vectors = -(-length // width)
    size = min(power_of_two(vectors), MOST_THREADS)
    while size > 8 and rows * size > BUSY and (vectors <= MOST_TURNS * size // 2 or (size > 256 and not local_bytes)):
        size //= 2
    while size < BLOCK and BLOCK // size * local_bytes > LOCAL_BYTES:
        size *= 2
    return Team(size, max(1, min(BLOCK // size, max(power_of_two(rows), WARP // size))), False, width)


class Collective:
    """What the members of a team do together. Every thread of the block must take part, and all get the result."""

    def __init__(self, frame: DeviceFrame, team: Team) -> None:
        self._frame, self._team = frame, team
        self._apart = team.per_block if team.across else 1  # threads from one member to the next
        self._in_warp = max(1, min(team.size, WARP // self._apart))
        self._parts = team.size // self._in_warp
        self._scratch: DevicePointer | None = None
        self._used, self._depth = 0, frame.fn.depth

    @property
    def _member(self) -> Value:
        return (self._frame.thread >> (self._apart.bit_length() - 1)) & (self._team.size - 1)

    def synchronise(self) -> None:
        """What members have stored becomes visible to the others."""
        if self._parts > 1:
            self._frame.barrier()
        elif self._team.size > 1:
            self._frame.warp_barrier()

    def reduce(self, values: Sequence[Value], combine: Combine, commutes: bool) -> list[Value]:
        """Members are combined in their order."""
        values = self._butterflies(values, self._in_warp, combine, commutes)
        if self._parts == 1:
            return values
        read = self._exchange(values)
        if not self._team.across:
            return self._butterflies(read(self._member & (self._parts - 1)), self._parts, combine, commutes)
        values = read(0)
        for part in range(1, self._parts):
            values = combine(values, read(part))
        return values

    def scan(self, value: Value, neutral: Value, add: Callable[[Value, Value], Value]) -> tuple[Value, Value]:
        """The sum over the members before this one, and over all. The team lies along its row."""
        before, total = self._scan_in_warp(value, self._in_warp, neutral, add)
        if self._parts == 1:
            return before, total
        [part] = self._exchange([total])(self._member & (self._parts - 1))
        earlier, total = self._scan_in_warp(part, self._parts, neutral, add)
        return add(self._frame.shuffle(earlier, self._member >> 5), before), total

    def _scan_in_warp(
        self, total: Value, count: int, neutral: Value, add: Callable[[Value, Value], Value]
    ) -> tuple[Value, Value]:
        before = neutral
        for distance in (1 << k for k in range(count.bit_length() - 1)):
            other = self._frame.butterfly(total, distance)
            before = select((self._frame.thread & distance).ne(0), add(other, before), before)
            total = add(total, other)
        return before, total

    def _butterflies(self, values: Sequence[Value], count: int, combine: Combine, commutes: bool) -> list[Value]:
        for distance in (self._apart << k for k in range(count.bit_length() - 1)):
            first, second = values, [self._frame.butterfly(x, distance) for x in values]
            if not commutes:
                is_later = (self._frame.thread & distance).ne(0)
                pairs = [(select(is_later, b, a), select(is_later, a, b)) for a, b in zip(first, second, strict=True)]
                first, second = [a for a, _ in pairs], [b for _, b in pairs]
            values = combine(first, second)
        return list(values)

    def _exchange(self, values: Sequence[Value]) -> Callable[[Value | int], list[Value]]:
        """One member in each warp leaves its values in shared memory. The result reads those of one part."""
        frame, team, member = self._frame, self._team, self._member
        cells = self._parts * team.per_block
        if self._scratch is None:
            self._scratch = frame.shared(U8, cells * EXCHANGE_BYTES)
        thread = frame.thread
        slot = thread & (team.per_block - 1) if team.across else thread >> (team.size.bit_length() - 1)
        size = -(-cells * sum(x.dtype.size for x in values) // VECTOR_BYTES) * VECTOR_BYTES
        if frame.fn.depth > self._depth or self._used + size > cells * EXCHANGE_BYTES:
            frame.barrier()  # an earlier exchange may still be being read
            self._used = 0
        start, self._used = self._used, self._used + size
        arrays: dict[int, DevicePointer] = {}
        for number in sorted(range(len(values)), key=lambda number: -values[number].dtype.size):  # keeps them aligned
            arrays[number] = (self._scratch + start).cast(values[number].dtype) + slot
            start += cells * values[number].dtype.size
        with frame.fn.when((member & (self._in_warp - 1)).eq(0)):
            for number, x in enumerate(values):
                arrays[number][(member >> (self._in_warp.bit_length() - 1)) * team.per_block] = x
        frame.barrier()
        return lambda part: [arrays[number][part * team.per_block] for number in range(len(values))]
