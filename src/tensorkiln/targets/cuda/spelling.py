"""The Triton spelling of fused expressions, as the source of hook functions.

Only numbers and names made here reach the source. Nothing from the model does.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from tensorkiln.ir import dims, expr
from tensorkiln.ir.dims import Atom, Axis, Call, Dim
from tensorkiln.ir.expr import Buffer, Expr, Lookup, Speller
from tensorkiln.ir.narrow import BF16, FP8
from tensorkiln.ir.scalar import LIBRARY
from tensorkiln.ir.stage import Loops, Stage, Store
from tensorkiln.ir.types import BOOL, F32, I8, I32, U8, DType, identity_of, is_float
from tensorkiln.targets import approximations

PREAMBLE = """\
import triton
import triton.language as tl
from triton.language.extra import libdevice
from tensorkiln.targets.cuda.kernels import combine_max, combine_min, combine_prod, combine_sum
from tensorkiln.targets.cuda.kernels import begin, floor_divide, flushed_exp2, prefetch, raise_flag
"""


def triton_type(dtype: DType) -> str:
    return {BOOL: "tl.int1", FP8: "tl.float8e4nv"}.get(dtype, f"tl.{dtype.name}")


class Hook:
    """The source of one function, in which every value has a name of its own."""

    def __init__(self, name: str, parameters: Sequence[str]) -> None:
        self.lines = ["@triton.jit", f"def {name}({', '.join(['args', *parameters])}):"]
        self._depth, self._numbers = 1, itertools.count()

    def __str__(self) -> str:
        return "\n".join(self.lines)

    def write(self, line: str) -> None:
        self.lines.append("    " * self._depth + line)

    def let(self, value: str) -> str:
        name = f"v{next(self._numbers)}"
        self.write(f"{name} = {value}")
        return name

    @contextmanager
    def loop(self, *bounds: object) -> Iterator[str]:
        counter = f"v{next(self._numbers)}"
        self.write(f"for {counter} in range({', '.join(map(str, bounds))}):")
        self._depth += 1
        yield counter
        self._depth -= 1


def _form(template: str, for_float32: str | None = None, for_bools: str | None = None) -> Callable[..., str]:
    def spell(s: TritonSpeller, node: Expr, *args: str) -> str:
        special = {F32: for_float32, BOOL: for_bools}.get(node.args[-1].dtype)
        return s.hook.let((special or template).format(*args))

    return spell


def _division(for_floats: Callable[..., str], operator: str) -> Callable[..., str]:
    def spell(s: TritonSpeller, node: Expr, a: str, b: str) -> str:
        if is_float(node.dtype):
            return for_floats(s, node, a, b)
        zero, one = (s(expr.const(number, node.dtype)) for number in (0, 1))
        return s.hook.let(
            f"tl.where({b} == {zero}, {zero}, {a} {operator} tl.where({b} == {zero}, {one}, {b}))"
        )

    return spell


def _cast(s: TritonSpeller, node: Expr, x: str) -> str:
    source = node.args[0]
    if node.dtype == BOOL:
        return s.hook.let(f"{x} != 0")
    if node.dtype == F32 and source.dtype in (I8, U8):
        # The instruction for this is slow. Added to the bits of 1.5 * 2**23, the byte becomes its last digits.
        return s((source.cast(I32) + 0x4B400000).bitcast(F32) - 1.5 * 2**23)
    if is_float(source.dtype) and node.dtype.kind in "iu":
        # Out of range, the conversion itself is undefined.
        low, high = (expr.const(identity_of(kind, node.dtype), node.dtype) for kind in ("max", "min"))
        wide = source if source.dtype.itemsize >= 4 else source.cast(F32)
        inside = s.hook.let(f"{s(wide.is_nan().select(0.0, wide))}.to({triton_type(node.dtype)})")
        return s.hook.let(
            f"tl.where({s(wide >= high.data)}, {s(high)}, tl.where({s(wide <= low.data)}, {s(low)}, {inside}))"
        )
    return s.hook.let(f"{x}.to({triton_type(node.dtype)})")


def _place_of(load: Expr) -> Expr:
    return Expr("place", load.dtype, [load])


class TritonSpeller(Speller[str]):
    """A scope in a hook. `points` names the position of each axis, and `ragged` the axes whose blocks may
    reach past their extents."""

    table = {  # noqa: RUF012
        **{name: _form(f"{{}} {sign} {{}}") for name, sign in {"add": "+", "sub": "-", "mul": "*"}.items()},
        **{name: _form(f"{{}} {sign} {{}}") for name, sign in {"lt": "<", "le": "<=", "eq": "=="}.items()},
        **{
            name: _form(f"{{}} {sign} {{}}")
            for name, sign in {"and": "&", "or": "|", "xor": "^", "shl": "<<"}.items()
        },
        **{
            name: _form(f"tl.{name}({{}})")
            for name in ("abs", "exp", "log", "erf", "sin", "cos", "floor", "ceil")
        },
        **{name: _form(f"libdevice.{name}({{}})") for name in ("tanh", *LIBRARY)},
        "exp2": _form("flushed_exp2({})"),
        "rsqrt": _form("tl.rsqrt({})"),
        "rough_div": _form("{} / {}"),
        "shr": _form("{} >> {}"),
        "round": _form("libdevice.rint({})"),
        "pow": _form("libdevice.pow({}, {})"),
        "sqrt": _form("tl.sqrt({})", "tl.sqrt_rn({})"),
        "div": _division(_form("{} / {}", "tl.div_rn(*tl.broadcast({}, {}))"), "//"),
        "rem": _division(_form("libdevice.fmod({}, {})"), "%"),
        "fma": _form("tl.fma({}, {}, {})"),
        "min": _form("combine_min({}, {})", for_bools="{} & {}"),
        "max": _form("combine_max({}, {})", for_bools="{} | {}"),
        "not": _form("~{}"),
        "select": _form("tl.where({}, {}, {})"),
        "cast": _cast,
        # Triton's own negation is 0 - x, which loses the sign of a zero.
        "neg": lambda s, node, x: s(node.args[0] * -1),
        "bitcast": lambda s, node, x: s.hook.let(f"{x}.to({triton_type(node.dtype)}, bitcast=True)"),
    }
    expansions = {  # noqa: RUF012
        # Triton would widen these operands and leave the result wide.
        ("max", BF16): lambda a, b: a.cast(F32).apply("max", b.cast(F32)).cast(BF16),
        ("tanh", F32): approximations.tanh,
        ("gelu", F32): functools.partial(approximations.gelu, exp2=lambda x: x.apply("exp2")),
    }

    def __init__(
        self,
        hook: Hook,
        stage: Stage,
        points: Mapping[Axis, str],
        ragged: Iterable[Axis] = (),
        known: Mapping[Expr, str] | None = None,
    ) -> None:
        super().__init__(known)
        self.hook, self.stage, self.points, self.ragged = hook, stage, dict(points), set(ragged)
        self._atoms: dict[Atom, str] = {}

    def at(self, points: Mapping[Axis, str], ragged: Iterable[Axis] = ()) -> TritonSpeller:
        """A scope inside this one."""
        known = {node: name for node, name in self.known.items() if node.free.isdisjoint(points)}
        inner = TritonSpeller(
            self.hook, self.stage, self.points | dict(points), self.ragged.union(ragged), known
        )
        inner._atoms = {atom: name for atom, name in self._atoms.items() if atom.free.isdisjoint(points)}
        return inner

    # Indices, which are 32 bits wide

    def position(self, dim: Dim, wide: bool = False) -> str:
        # Terms along one axis are added up first, so that little arithmetic is done on whole blocks.
        groups: dict[tuple[Atom, ...], list[str]] = {}
        for monomial, coefficient in dims.terms(dim).items():
            factors = [self._atom(atom, wide) for atom in monomial] + [str(coefficient)] * (coefficient != 1)
            along = tuple(sorted(a for atom in monomial for a in atom.free if isinstance(a, Axis)))
            groups.setdefault(along, []).append(" * ".join(factors) or "1")
        return "(" + (" + ".join(f"({' + '.join(terms)})" for terms in groups.values()) or "0") + ")"

    def _atom(self, atom: Atom, wide: bool = False) -> str:
        if wide:
            return (
                self._call(atom, wide) if isinstance(atom, Call) else f"tl.cast({self._atom(atom)}, tl.int64)"
            )
        if isinstance(atom, Axis):
            return self.points[atom]
        if isinstance(atom, dims.Symbol):
            return f"args[{len(self.stage.buffers) + self.stage.symbols.index(atom)}]"
        assert isinstance(atom, Lookup | Call)
        if atom not in self._atoms:
            self._atoms[atom] = (
                self(atom.expr.cast(I32)) if isinstance(atom, Lookup) else self._call(atom, wide)
            )
        return self._atoms[atom]

    def _call(self, call: Call, wide: bool) -> str:
        # A size can be the minimum of products that are far too large for 32 bits.
        widen = (
            not wide
            and call.fn in ("min", "max")
            and any(len(m) > 1 for d in (call.a, call.b) for m in dims.terms(d))
        )
        if widen:
            return self.hook.let(f"{self._call(call, True)}.to(tl.int32)")
        a, b = self.position(call.a, wide), self.position(call.b, wide)
        if call.fn in ("min", "max"):
            return self.hook.let(f"tl.{call.fn}imum({a}, {b})")
        b = b if dims.at_most(1, call.b) else f"tl.maximum({b}, 1)"
        if dims.at_most(0, call.a):
            return self.hook.let(f"{a} {'//' if call.fn == 'div' else '%'} {b}")
        return self.hook.let(
            f"floor_divide({a}, {b})" if call.fn == "div" else f"{a} - floor_divide({a}, {b}) * {b}"
        )

    def in_range(self, axes: Iterable[Atom]) -> list[str]:
        ragged = sorted(self.ragged.intersection(axes))
        return [f"({self.points[axis]} < {self.position(axis.extent)})" for axis in ragged]

    def holds(self, guards: Iterable[Dim]) -> list[str]:
        """A constant stays on its own side of the comparison, where Triton can see that masks are aligned."""
        conditions = []
        for guard in guards:
            constant = dims.terms(guard).get((), 0)
            if all(coefficient < 0 for coefficient in dims.terms(guard - constant).values()):
                conditions.append(f"({self.position(constant - guard)} < {constant + 1})")
            else:
                conditions.append(f"({self.position(guard - constant)} >= {-constant})")
        return conditions

    def _access(
        self, buffer: Buffer, offset: Dim, guards: Sequence[Dim], spanning: Iterable[Atom]
    ) -> tuple[str, str]:
        """The addresses, as a block over all the axes in `spanning`, and the mask for them."""
        missing = sorted(axis for axis in self.points if axis in spanning and axis not in dims.free(offset))
        terms = [self.position(offset), *(f"0 * {self.points[axis]}" for axis in missing)]
        mask = " & ".join([*self.in_range(spanning), *self.holds(guards)])
        return f"args[{self.stage.buffers.index(buffer)}] + ({' + '.join(terms)})", mask

    # Leaves

    def const(self, node: Expr) -> str:
        number = node.data if math.isfinite(node.data) else f'float("{node.data}")'
        if node.dtype in (BF16, FP8):
            return self(expr.const(node.data, F32).cast(node.dtype))
        return self.hook.let(f"tl.full((), {number}, {triton_type(node.dtype)})")

    def index(self, node: Expr) -> str:
        return self.hook.let(f"tl.cast({self.position(node.indices[0], wide=True)}, tl.int64)")

    def within(self, node: Expr) -> str:
        return self.hook.let(" & ".join(self.holds(node.indices)))

    def locate(self, load: Expr) -> dict[Expr, str]:
        """Works out a load's addresses and mask now. Gives what a scope must know in order to use them."""
        parts = self._access(load.data, load.indices[0], load.indices[1:], load.free)
        return {_place_of(load): " ".join(self.hook.let(part) for part in parts if part)}

    def load(self, node: Expr, spanning: Iterable[Axis] = ()) -> str:
        if place := self.known.get(_place_of(node)):
            address, _, mask = place.partition(" ")
        else:
            address, mask = self._access(
                node.data, node.indices[0], node.indices[1:], node.free.union(spanning)
            )
        loaded = (
            f"tl.load({address}, {mask}, {0.0 if node.dtype == FP8 else 0})"
            if mask
            else f"tl.load({address})"
        )
        return self.hook.let(f"{loaded} != 0" if node.dtype == BOOL else loaded)

    def copy(self, node: Expr, destination: str) -> None:
        """Starts a load into shared memory, of a whole block with zeros past the extents."""
        address, mask = self._access(node.data, node.indices[0], node.indices[1:], self.points)
        self.hook.write(f"async_copy_global_to_shared({destination}, {address}, {mask or None})")

    def prefetch(self, node: Expr) -> None:
        address, mask = self._access(node.data, node.indices[0], node.indices[1:], node.free)
        first = f"args[{self.stage.buffers.index(node.data)}]"
        self.hook.write(f"prefetch({f'tl.where({mask}, {address}, {first})' if mask else address})")

    def operand(self, value: Expr) -> str:
        """`value` as a whole block over this scope's axes, with zeros past their extents."""
        if value.op == "load":
            return self.load(value, self.points)
        everywhere = " & ".join(
            [*(f"({point} >= 0)" for point in self.points.values()), *self.in_range(self.points)]
        )
        return self.hook.let(f"tl.where({everywhere}, {self(value)}, {self(expr.const(0, value.dtype))})")

    def _flag(self, store: Store, spanning: Iterable[Axis]) -> None:
        # An anchor's result varies along every axis, and past their ends it may be anything.
        axes = store.value.free.union(() if isinstance(self.stage, Loops) else spanning)
        values, inside = self(store.value.cast(F32)), self.in_range(axes)
        values = f"tl.where({' & '.join(inside)}, {values}, 0.0)" if inside else values
        flag = f"args[{self.stage.buffers.index(store.buffer)}]"
        self.hook.write(f"raise_flag({flag}, {values}, {min(store.limit, 3.4e38)}, {store.nan}, WARPS)")

    def store(self, store: Store, spanning: Iterable[Axis]) -> None:
        if store.role == "flag":
            self._flag(store, spanning)
            return
        value = self(store.combined.cast(I8) if store.buffer.dtype == BOOL else store.combined)
        address, mask = self._access(store.buffer, store.offset, (), set(spanning))
        self.hook.write(f"tl.store({address}, {value}, {mask or None})")
        if store.combine:
            # The next update may be read by another thread of the block.
            self.hook.write("tl.debug_barrier()")
