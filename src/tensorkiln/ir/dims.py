"""Symbolic integers: the sizes of tensors and the indices into them.

A `Dim` is an int, or a polynomial over atoms. Every atom knows its bounds, which is what lets division,
remainder, minimum and maximum simplify. Equal polynomials have equal text, so `==` is structural.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

#: The largest size of one dimension.
MAX_SIZE = 2**31 - 1

_PROOF_STEPS = 16


class Atom:
    """A factor of a polynomial. `text` identifies it; `free` holds the symbols and axes it depends on."""

    text: str
    low: int
    high: int
    free: frozenset[Atom]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __lt__(self, other: Atom) -> bool:
        return self.text < other.text

    def __repr__(self) -> str:
        return self.text

    @property
    def dim(self) -> Dim:
        return self.low if self.low == self.high else Poly({(self,): 1})


class Symbol(Atom):
    """A size that is known only at run time. Kernels are tuned near `typical`."""

    def __init__(self, name: str, low: int = 0, high: int = MAX_SIZE, typical: int = 1) -> None:
        self.name, self.low, self.high, self.typical = name, low, high, typical
        self.text = f"${name!r}:{low}:{high}"
        self.free = frozenset([self])

    def __str__(self) -> str:
        return self.name


class Axis(Atom):
    """A loop variable that runs from 0 up to `extent`."""

    def __init__(self, name: str, extent: Dim) -> None:
        self.name, self.extent = name, extent
        # One whose extent is 0 or 1 must stay in the indices, or a store would not know to run over it.
        self.low, self.high = 0, max(bounds(extent)[1] - 1, int(not isinstance(extent, int)))
        self.text = f"{name}<{extent!r}>"
        self.free = frozenset([self])


class Call(Atom):
    """What is left of `div`, `mod`, `min` or `max` when it does not simplify. Divisors are positive."""

    def __init__(self, fn: str, a: Dim, b: Dim) -> None:
        self.fn, self.a, self.b = fn, a, b
        self.text = f"{fn}({a!r},{b!r})"
        self.free = free(a) | free(b)
        (a_low, a_high), (b_low, b_high) = bounds(a), bounds(b)
        if fn == "div":
            corners = [x // max(y, 1) for x in (a_low, a_high) for y in (b_low, b_high)]
            self.low, self.high = min(corners), max(corners)
        elif fn == "mod":
            self.low, self.high = 0, max(b_high - 1, 0)
        else:
            self.low, self.high = INTEGER_CALLS[fn](a_low, b_low), INTEGER_CALLS[fn](a_high, b_high)

    def __str__(self) -> str:
        return f"{self.fn}({self.a}, {self.b})"


Monomial = tuple[Atom, ...]


class Poly:
    """A sum of products of atoms with integer coefficients; never a bare constant."""

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = dict(sorted(terms.items()))
        self.text = "+".join("*".join([str(c), *(a.text for a in m)]) for m, c in self.terms.items())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Poly) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return self.text

    def __str__(self) -> str:
        products = ("*".join(map(str, [c, *m] if c != 1 or not m else m)) for m, c in self.terms.items())
        return "+".join(products).replace("+-", "-")

    def __add__(self, other: Dim) -> Dim:
        return from_terms([*self.terms.items(), *terms(other).items()])

    def __mul__(self, other: Dim) -> Dim:
        pairs = ((m + n, c * d) for m, c in self.terms.items() for n, d in terms(other).items())
        return from_terms((tuple(sorted(m)), c) for m, c in pairs)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return floordiv(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return floordiv(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return mod(self, other)

    def __rmod__(self, other: Dim) -> Dim:
        return mod(other, self)

    @cached_property
    def free(self) -> frozenset[Atom]:
        return frozenset().union(*(atom.free for monomial in self.terms for atom in monomial))

    @cached_property
    def bounds(self) -> tuple[int, int]:
        total_low = total_high = 0
        for monomial, coefficient in self.terms.items():
            low = high = coefficient
            for atom in monomial:
                corners = [x * y for x in (low, high) for y in (atom.low, atom.high)]
                low, high = min(corners), max(corners)
            total_low, total_high = total_low + low, total_high + high
        return total_low, total_high


Dim = int | Poly
Shape = tuple[Dim, ...]


def terms(dim: Dim) -> dict[Monomial, int]:
    return dim.terms if isinstance(dim, Poly) else {(): dim} if dim else {}


def from_terms(pairs: Iterable[tuple[Monomial, int]]) -> Dim:
    total: dict[Monomial, int] = {}
    for monomial, coefficient in pairs:
        total[monomial] = total.get(monomial, 0) + coefficient
    total = {m: c for m, c in total.items() if c}
    return Poly(total) if any(total) else total.get((), 0)


def bounds(dim: Dim) -> tuple[int, int]:
    return dim.bounds if isinstance(dim, Poly) else (dim, dim)


def free(dim: Dim) -> frozenset[Atom]:
    return dim.free if isinstance(dim, Poly) else frozenset()


def atoms(dim: Dim) -> Iterator[Atom]:
    """Every atom in `dim`, those inside calls too."""
    for monomial in terms(dim):
        for atom in monomial:
            yield atom
            if isinstance(atom, Call):
                yield from atoms(atom.a)
                yield from atoms(atom.b)


def symbols_in(dims: Iterable[Dim]) -> tuple[Symbol, ...]:
    found = (atom for dim in dims for atom in sorted(free(dim)))
    return tuple(dict.fromkeys(atom for atom in found if isinstance(atom, Symbol)))


def as_atom(dim: Dim) -> Atom | None:
    match list(terms(dim).items()):
        case [((atom,), 1)]:
            return atom
    return None


def as_call(dim: Dim, fn: str) -> Call | None:
    atom = as_atom(dim)
    return atom if isinstance(atom, Call) and atom.fn == fn else None


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def ceildiv(a: Dim, b: Dim) -> Dim:
    return floordiv(a + b - 1, b)


def at_most(a: Dim, b: Dim) -> bool:
    """Whether a <= b is certain. False means only that a short search could not show it."""
    pending = [iter([b - a])]
    for _ in range(_PROOF_STEPS):
        while pending and (slack := next(pending[-1], None)) is None:
            pending.pop()
        if not pending:
            break
        assert slack is not None
        low, high = bounds(slack)
        if low >= 0:
            return True
        if high >= 0:
            pending.append(_lower_bounds(slack))
    return False


def _lower_bounds(dim: Dim) -> Iterator[Dim]:
    """`dim` with one atom replaced by its worst case, which may cancel against a symbol elsewhere in the sum."""
    for monomial, coefficient in terms(dim).items():
        for position, atom in enumerate(monomial):
            others = monomial[:position] + monomial[position + 1 :]
            worst = _limits(atom, upper=coefficient < 0)
            if worst and all(other.low >= 0 for other in others):
                factor = from_terms([(others, coefficient)])
                yield from (dim + factor * (limit - Poly({(atom,): 1})) for limit in worst)
                break


def _limits(atom: Atom, upper: bool) -> list[Dim]:
    if isinstance(atom, Axis) and upper:
        return [atom.extent - 1]
    if isinstance(atom, Call) and atom.fn == ("min" if upper else "max"):
        return [atom.a, atom.b]
    if isinstance(atom, Call) and atom.fn == "mod" and upper:
        return [atom.b - 1]
    return []


def in_range(index: Dim, extent: Dim) -> bool:
    return at_most(0, index) and at_most(index + 1, extent)


def less(a: Dim, b: Dim) -> Dim:
    """1 if a < b, else 0."""
    return clamp(b - a, 0, 1)


def equal(a: Dim, b: Dim) -> Dim:
    return 1 - less(a, b) - less(b, a)


def minimum(a: Dim, b: Dim) -> Dim:
    return a if at_most(a, b) else b if at_most(b, a) else Call("min", *sorted((a, b), key=repr)).dim


def maximum(a: Dim, b: Dim) -> Dim:
    return b if at_most(a, b) else a if at_most(b, a) else Call("max", *sorted((a, b), key=repr)).dim


def clamp(x: Dim, low: Dim, high: Dim) -> Dim:
    return minimum(maximum(x, low), high)


def _term_quotient(term: tuple[Monomial, int], divisor: tuple[Monomial, int]) -> Dim | None:
    factors = list(term[0])
    for atom in divisor[0]:
        if atom not in factors:
            return None
        factors.remove(atom)
    return None if term[1] % divisor[1] else from_terms([(tuple(factors), term[1] // divisor[1])])


def split(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    """(q, r) with a = q*b + r, where q takes the multiples of b that can be seen in a."""
    lead = max(terms(b).items(), key=lambda term: len(term[0]))
    quotient: Dim = 0
    for term in sorted(terms(a).items(), key=lambda term: -len(term[0])):
        part = _term_quotient((term[0], terms(a).get(term[0], 0)), lead)
        if part is not None and terms(part * b).keys() <= terms(a).keys():
            quotient, a = quotient + part, a - part * b
    if isinstance(b, int):
        whole = terms(a).get((), 0) // b
        quotient, a = quotient + whole, a - whole * b
    return quotient, a


def _peel(a: Dim, b: Dim) -> tuple[int, Dim, Dim] | None:
    """(g, x, r) with a = g*x + r and 0 <= r < g, for some g > 1 that divides b."""
    scale = math.gcd(*terms(b).values())
    for g in sorted({math.gcd(scale, c) for m, c in terms(a).items() if m} - {1}, reverse=True):
        x, r = split(a, g)
        if in_range(r, g):
            return g, x, r
    return None


def floordiv(a: Dim, b: Dim) -> Dim:
    """Rounds down. A zero divisor gives zero: it arises only in the sizes of empty tensors."""
    if b == 0:
        return 0
    if isinstance(a, int) and isinstance(b, int):
        return a // b
    quotient, rest = split(a, b)
    if rest == 0 or in_range(rest, b):
        return quotient
    if peeled := _peel(rest, b):
        return quotient + floordiv(peeled[1], split(b, peeled[0])[0])
    constant = terms(rest).get((), 0)
    if inner := as_call(rest - constant, "div"):
        return quotient + floordiv(inner.a + constant * inner.b, inner.b * b)
    if (inner := as_call(rest, "mod")) and (parts := split(inner.b, b))[1] == 0:
        return quotient + mod(floordiv(inner.a, b), parts[0])
    return quotient + Call("div", rest, b).dim


def mod(a: Dim, b: Dim) -> Dim:
    if b == 0:
        return 0
    if isinstance(a, int) and isinstance(b, int):
        return a % b
    rest = split(a, b)[1]
    if rest == 0 or in_range(rest, b):
        return rest
    if peeled := _peel(rest, b):
        g, x, r = peeled
        return g * mod(x, split(b, g)[0]) + r
    if (inner := as_call(rest, "mod")) and split(inner.b, b)[1] == 0:
        return mod(inner.a, b)
    return Call("mod", rest, b).dim


def recombine(dim: Dim) -> Dim:
    """Undoes the splitting of an index: (x // b) * b + x % b is x."""
    while (simpler := _recombine_once(dim)) is not None:
        dim = simpler
    return dim


def _recombine_once(dim: Dim) -> Dim | None:
    remainders = {a for m in terms(dim) for a in m if isinstance(a, Call) and a.fn == "mod"}
    for low in sorted(remainders):
        scale, high = split(dim, low.dim)[0], floordiv(low.a, low.b)
        options = [(high, low.a)]
        options += [(r.dim, mod(low.a, low.b * r.b)) for r in sorted(remainders) if r.a == high]
        for upper, whole in options:
            parts = scale * (upper * low.b + low.dim)
            if all(terms(dim).get(m) == c for m, c in terms(parts).items() if m):
                return dim - parts + scale * whole
    return None


CALLS: dict[str, Callable[[Dim, Dim], Dim]] = {"div": floordiv, "mod": mod, "min": minimum, "max": maximum}
INTEGER_CALLS: dict[str, Callable[[Any, Any], Any]] = {
    "div": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "min": min,
    "max": max,
}


def fold(dim: Dim, leaf: Callable[[Atom], Any], calls: Mapping[str, Callable[[Any, Any], Any]]) -> Any:
    """Computes `dim` in any arithmetic that mixes with ints."""
    total: Any = 0
    for monomial, coefficient in terms(dim).items():
        term: Any = coefficient
        for atom in monomial:
            if isinstance(atom, Call):
                value = calls[atom.fn](fold(atom.a, leaf, calls), fold(atom.b, leaf, calls))
            else:
                value = leaf(atom)
            term = term * value
        total = total + term
    return total


def substitute(dim: Dim, values: Mapping[Atom, Dim]) -> Dim:
    if not any(atom in values for atom in atoms(dim)):
        return dim
    return recombine(fold(dim, lambda atom: values.get(atom, atom.dim), CALLS))


Sizes = Mapping[str, int]


def resolve(dim: Dim, sizes: Sizes | None = None) -> int:
    """The value of a size, given its symbols by name. A static size needs none."""
    if isinstance(dim, int):
        return dim

    def leaf(atom: Atom) -> int:
        assert isinstance(atom, Symbol) and sizes is not None, atom
        return sizes[atom.name]

    return int(fold(dim, leaf, INTEGER_CALLS))


def resolve_shape(shape: Sequence[Dim], sizes: Sizes | None = None) -> tuple[int, ...]:
    return tuple(resolve(dim, sizes) for dim in shape)


def show(shape: Sequence[Dim]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def flatten(index: Sequence[Dim], shape: Sequence[Dim]) -> Dim:
    """The row-major position of `index`."""
    position: Dim = 0
    for coordinate, size in zip(index, shape, strict=True):
        position = position * size + coordinate
    return recombine(position)


def unflatten(position: Dim, shape: Sequence[Dim]) -> Shape:
    index: list[Dim] = []
    for axis, size in enumerate(shape):
        above = floordiv(position, product(shape[axis + 1 :]))
        outermost = all(earlier == 1 for earlier in shape[:axis])
        index.append(0 if size == 1 else above if outermost else mod(above, size))
    return tuple(index)


def matching_runs(old: Sequence[Dim], new: Sequence[Dim]) -> list[tuple[slice, slice]]:
    """Cuts two shapes of one tensor into the shortest runs of axes that have the same number of elements."""
    runs, start, done = [], 0, 0
    for end in range(1, len(old)):
        count = product(old[start:end])
        stops = (stop for stop in range(done + 1, len(new) + 1) if product(new[done:stop]) == count)
        if (stop := next(stops, done if count == 1 else None)) is not None:
            runs.append((slice(start, end), slice(done, stop)))
            start, done = end, stop
    return [*runs, (slice(start, None), slice(done, None))]


def reindex(index: Sequence[Dim], old: Sequence[Dim], new: Sequence[Dim]) -> Shape:
    """The index in shape `new` of the element that has `index` in shape `old`."""
    runs = matching_runs(old, new)
    return tuple(i for a, b in runs for i in unflatten(flatten(index[a], old[a]), new[b]))
