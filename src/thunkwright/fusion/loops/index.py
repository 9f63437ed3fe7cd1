"""The index algebra: sums of loop variables, quotients, remainders and clamps, simplified by their bounds."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

NO_VARIABLES: frozenset[Var] = frozenset()


class Atom:
    """An integer from `low` to `high`, both included."""

    __slots__ = ("high", "low", "variables")
    low: int
    high: int
    variables: frozenset[Var]

    @property
    def index(self) -> Affine:
        return Affine({self: 1}, 0) if self.low < self.high else constant(self.low)


class Var(Atom):
    """A loop variable, which counts from zero. It equals only itself."""

    __slots__ = ("name",)

    def __init__(self, name: str, extent: int) -> None:
        self.name, self.low, self.high, self.variables = name, 0, extent - 1, frozenset((self,))

    @property
    def extent(self) -> int:
        return self.high + 1

    def __repr__(self) -> str:
        return self.name


class _Structural(Atom):
    __slots__ = ("_hash", "_key")

    def _identify(self, key: Hashable, low: int, high: int, variables: frozenset[Var]) -> None:
        self._key, self._hash, self.low, self.high, self.variables = key, hash(key), low, high, variables

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Structural) and self._key == other._key


class Quotient(_Structural):
    __slots__ = ("divisor", "inner")

    def __init__(self, inner: Affine, divisor: int) -> None:
        self.inner, self.divisor = inner, divisor
        self._identify(("//", inner, divisor), inner.low // divisor, inner.high // divisor, inner.variables)

    def __repr__(self) -> str:
        return f"({self.inner})//{self.divisor}"


class Remainder(_Structural):
    __slots__ = ("divisor", "inner")

    def __init__(self, inner: Affine, divisor: int) -> None:
        self.inner, self.divisor = inner, divisor
        self._identify(("%", inner, divisor), 0, divisor - 1, inner.variables)

    def __repr__(self) -> str:
        return f"({self.inner})%{self.divisor}"


class Guarded(_Structural):
    """An index that is clamped only to keep a load safe: where it leaves its range, what is loaded goes unused."""

    __slots__ = ("inner", "limit")

    def __init__(self, inner: Affine, limit: int) -> None:
        self.inner, self.limit = inner, limit
        self._identify(("guard", inner, limit), max(inner.low, 0), min(inner.high, limit - 1), inner.variables)

    def __repr__(self) -> str:
        return f"guard({self.inner}, {self.limit})"


class Lookup(_Structural):
    """An integer that the program computes, clamped to 0..high. `source` is its expression."""

    __slots__ = ("source",)

    def __init__(self, source: Any, high: int) -> None:
        self.source = source
        self._identify(("lookup", source, high), 0, high, source.variables)

    def __repr__(self) -> str:
        return f"lookup({self.source}, {self.high})"


class Affine:
    """A constant plus multiples of atoms. Immutable."""

    __slots__ = ("_hash", "constant", "terms")

    def __init__(self, terms: dict[Atom, int], constant: int) -> None:
        self.terms, self.constant, self._hash = terms, constant, 0

    @property
    def low(self) -> int:
        return self.constant + sum([c * (atom.low if c > 0 else atom.high) for atom, c in self.terms.items()])

    @property
    def high(self) -> int:
        return self.constant + sum([c * (atom.high if c > 0 else atom.low) for atom, c in self.terms.items()])

    @property
    def variables(self) -> frozenset[Var]:
        return NO_VARIABLES.union(*[atom.variables for atom in self.terms])

    @property
    def as_var(self) -> Var | None:
        if len(self.terms) == 1 and not self.constant:
            [(atom, coefficient)] = self.terms.items()
            if coefficient == 1 and type(atom) is Var:
                return atom
        return None

    @property
    def is_linear(self) -> bool:
        """Whether every variable that occurs has a plain stride."""
        return all(type(atom) is Var or not atom.variables for atom in self.terms)

    def stride(self, var: Var) -> int | None:
        """How far this moves per step of `var`; None if that varies."""
        for atom in self.terms:
            if atom is not var and var in atom.variables:
                return None
        return self.terms.get(var, 0)

    def atoms(self) -> Iterator[Atom]:
        """Every atom, nested ones too."""
        for atom in self.terms:
            yield atom
            if isinstance(atom, Quotient | Remainder | Guarded):
                yield from atom.inner.atoms()

    def __hash__(self) -> int:
        if not self._hash:
            self._hash = hash((frozenset(self.terms.items()), self.constant))
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Affine) and self.constant == other.constant and self.terms == other.terms

    def __add__(self, other: Affine | int) -> Affine:
        if isinstance(other, int):
            return Affine(self.terms, self.constant + other) if other else self
        return weighted_sum(((self, 1), (other, 1)))

    def __sub__(self, other: Affine | int) -> Affine:
        return self + other * -1

    def __mul__(self, factor: int) -> Affine:
        return self if factor == 1 else weighted_sum(((self, factor),))

    def _split(self, divisor: int) -> tuple[Affine, Affine]:
        """(q, r) with self = q * divisor + r, where r's least value is in 0..divisor-1."""
        whole = {atom: c // divisor for atom, c in self.terms.items() if c % divisor == 0}
        rest = Affine({atom: c for atom, c in self.terms.items() if c % divisor}, self.constant)
        carry = rest.low // divisor
        return Affine(whole, carry), rest + -carry * divisor

    def _factor(self, divisor: int) -> tuple[int, Affine, Affine] | None:
        """A factor f of `divisor`, and (q, r) with self = q * f + r and 0 <= r < f."""
        for factor in sorted({math.gcd(c, divisor) for c in self.terms.values()} - {1}, reverse=True):
            whole, rest = self._split(factor)
            if rest.high < factor:
                return factor, whole, rest
        return None

    def __floordiv__(self, divisor: int) -> Affine:
        if divisor == 1:
            return self
        whole, rest = self._split(divisor)
        if rest.high < divisor:
            return whole
        if found := rest._factor(divisor):
            return whole + found[1] // (divisor // found[0])
        for atom, coefficient in rest.terms.items():
            if type(atom) is Quotient and coefficient == 1:
                return whole + (atom.inner + (rest - atom.index) * atom.divisor) // (atom.divisor * divisor)
        return whole + Quotient(rest, divisor).index

    def __mod__(self, divisor: int) -> Affine:
        rest = self._split(divisor)[1]
        if rest.high < divisor:
            return rest
        if found := rest._factor(divisor):
            factor, whole, small = found
            return whole % (divisor // factor) * factor + small
        return Remainder(rest, divisor).index

    def guarded(self, limit: int) -> Affine:
        """This index where it is in 0..limit-1, and some index in that range elsewhere."""
        low, high = self.low, self.high
        if low >= 0 and high < limit:
            return self
        return constant(0) if high < 0 or low >= limit else Guarded(self, limit).index

    def unguarded(self) -> Affine:
        """The index as it is wherever its outermost guards have no effect."""
        parts = [(a.inner.unguarded() if type(a) is Guarded else a.index, c) for a, c in self.terms.items()]
        return weighted_sum(parts, self.constant)

    def substitute(self, value_of: Callable[[Atom], Affine]) -> Affine:
        """Replace each variable and lookup, and simplify again."""
        parts = []
        for atom, coefficient in self.terms.items():
            if type(atom) is Quotient:
                value = atom.inner.substitute(value_of) // atom.divisor
            elif type(atom) is Remainder:
                value = atom.inner.substitute(value_of) % atom.divisor
            elif type(atom) is Guarded:
                value = atom.inner.substitute(value_of).guarded(atom.limit)
            else:
                value = value_of(atom)
            parts.append((value, coefficient))
        return weighted_sum(parts, self.constant)

    def where(self, values: dict[Var, Affine]) -> Affine:
        """Replace some variables. Lookups stay as they are."""
        return self.substitute(lambda atom: values[atom] if isinstance(atom, Var) and atom in values else atom.index)

    def __repr__(self) -> str:
        parts = [f"{atom}" if c == 1 else f"{c}*{atom}" for atom, c in self.terms.items()]
        return " + ".join(parts + [str(self.constant)] * (bool(self.constant) or not parts)).replace("+ -", "- ")


Index = tuple[Affine, ...]


def constant(number: int) -> Affine:
    return Affine({}, number)


ZERO = constant(0)


def weighted_sum(parts: Iterable[tuple[Affine, int]], offset: int = 0) -> Affine:
    terms: dict[Atom, int] = {}
    for part, weight in parts:
        offset += part.constant * weight
        for atom, coefficient in part.terms.items():
            if total := terms.get(atom, 0) + coefficient * weight:
                terms[atom] = total
            else:
                terms.pop(atom, None)
    return Affine(terms, offset)


def flatten(index: Sequence[Affine], dims: Sequence[int]) -> Affine:
    """The row-major offset of an index. Quotients and remainders of one number are put together again."""
    strides = [math.prod(dims[d + 1 :]) for d in range(len(dims))]
    offset = weighted_sum(zip(index, strides, strict=True))
    while joined := _join_remainder(offset):
        offset = joined
    return offset


def _join_remainder(offset: Affine) -> Affine | None:
    def irregular(x: Affine) -> int:
        return sum(isinstance(atom, Quotient | Remainder) for atom in x.atoms())

    for atom, c in offset.terms.items():
        if type(atom) is Remainder:
            quotient = atom.inner // atom.divisor
            if all(offset.terms.get(part) == c * atom.divisor * k for part, k in quotient.terms.items()):
                joined = weighted_sum([(offset, 1), (atom.index, -c), (atom.inner, c), (quotient, -c * atom.divisor)])
                if irregular(joined) < irregular(offset):
                    return joined
    return None


def reshape(index: Index, dims: Sequence[int], new_dims: Sequence[int]) -> Index:
    """The same element's index under other dimensions. Each run of dimensions that matches up is mapped alone."""
    old = [(i, size) for i, size in zip(index, dims, strict=True) if size != 1]
    result: list[Affine] = []
    position = 0
    while len(result) < len(new_dims):
        first, targets = position, [new_dims[len(result)]]
        have, want = 1, targets[0]
        while have != want:
            if have < want:
                have *= old[position][1]
                position += 1
            else:
                targets.append(new_dims[len(result) + len(targets)])
                want *= targets[-1]
        run = old[first:position]
        offset = run[0][0] if len(run) == 1 else flatten([i for i, _ in run], [size for _, size in run])
        for d, size in enumerate(targets):
            quotient = offset // math.prod(targets[d + 1 :])
            result.append(quotient % size if d else quotient)
    return tuple(result)
