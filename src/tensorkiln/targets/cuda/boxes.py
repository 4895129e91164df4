"""Loads that Hopper's copy engine (TMA) can make: a box of a tensor, with zeros wherever it reaches outside."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tensorkiln.ir import dims
from tensorkiln.ir.dims import Atom, Axis, Call, Dim
from tensorkiln.ir.expr import Expr
from tensorkiln.ir.stage import Stage
from tensorkiln.runtime.plan import TensorMap

#: The limits of cuTensorMapEncodeTiled.
_MOST_SIDES, _LONGEST_SIDE, _LONGEST_STEP, _ALIGNMENT = 5, 256, 8, 16
#: In bytes, the widest swizzle. A longer row is copied in pieces.
LONGEST_ROW = 128


class Box(NamedTuple):
    """`corner` has a coordinate for each side of the map, given where the box starts along its axes."""

    map: TensorMap
    corner: tuple[Dim, ...]


class _Side(NamedTuple):
    stride: Dim
    extent: Dim
    coordinate: Dim


class _Irregular(Exception):
    pass


def _require(holds: object) -> None:
    if not holds:
        raise _Irregular


def _linear(dim: Dim) -> tuple[dict[Atom, Dim], Dim]:
    """The factor of each atom that varies within a launch, and the rest."""
    factors: dict[Atom, Dim] = {}
    rest: Dim = 0
    for monomial, coefficient in dims.terms(dim).items():
        varying = [atom for atom in monomial if any(isinstance(each, Axis) for each in atom.free)]
        factor = dims.from_terms([(tuple(atom for atom in monomial if atom not in varying), coefficient)])
        _require(len(varying) <= 1)
        if varying:
            factors[varying[0]] = factors.get(varying[0], 0) + factor
        else:
            rest += factor
    return factors, rest


def _highest(dim: Dim) -> Dim:
    def of(atom: Atom) -> Dim:
        if isinstance(atom, Axis):
            return atom.extent - 1
        _require(isinstance(atom, Call) and atom.fn in ("div", "mod") and atom.low == 0)
        assert isinstance(atom, Call)
        _require(not _linear(atom.b)[0])
        return atom.b - 1 if atom.fn == "mod" else _highest(atom.a) // atom.b

    factors, rest = _linear(dim)
    _require(all(dims.at_most(0, factor) for factor in factors.values()))
    return sum((factor * of(atom) for atom, factor in factors.items()), rest)


def _sides(offset: Dim, guards: Sequence[Dim]) -> tuple[list[_Side], Dim]:
    """What guards bound is one side, such as a pixel plus a tap. Each other atom has its own. Also, their origin."""
    lows: dict[Dim, Dim] = {}
    highs: dict[Dim, Dim] = {}
    for guard in guards:
        factors, rest = _linear(guard)
        if all(dims.at_most(0, factor) for factor in factors.values()):
            _require(factors and lows.setdefault(guard - rest, -rest) == -rest)
        else:
            _require(highs.setdefault(rest - guard, rest) == rest)
    sides = []
    for position in lows | highs:
        atom, factor = next(iter(_linear(position)[0].items()))
        stride, low = dims.split(_linear(offset)[0].get(atom, 0), factor)[0], lows.get(position, 0)
        highest = _highest(position)
        sides.append(_Side(stride, highs.get(position, highest) - low + 1, position - low))
        offset -= stride * (position - low)
    strides, origin = _linear(offset)
    return sides + [_Side(stride, _highest(x.dim) + 1, x.dim) for x, stride in strides.items()], origin


def _nested(sides: Sequence[_Side]) -> list[_Side]:
    """From the one of single elements outwards, such that each lies within one step of the next."""
    _require(len(sides) <= _MOST_SIDES)
    fits = functools.cache(lambda a, b: dims.at_most(a.stride * a.extent, b.stride))
    for order in itertools.permutations(sides):
        if order and order[0].stride == 1 and all(map(fits, order, order[1:])):
            return list(order)
    raise _Irregular


def _box(stage: Stage, load: Expr, lengths: Mapping[Axis, int]) -> Box:
    _require(load.op == "load" and not load.args)
    unordered, origin = _sides(load.indices[0], load.indices[1:])
    sides, itemsize = _nested(unordered), load.dtype.itemsize
    box, steps, places = [1] * len(sides), [1] * len(sides), []
    for axis, length in lengths.items():
        moved = [number for number, side in enumerate(sides) if axis in dims.free(side.coordinate)]
        if length > 1:
            _require(len(moved) == 1)
            step, rest = dims.split(sides[moved[0]].coordinate, axis.dim)
            _require(isinstance(step, int) and 0 < step <= _LONGEST_STEP and axis not in dims.free(rest))
            box[moved[0]], steps[moved[0]] = length * dims.resolve(step), dims.resolve(step)
            places += moved
    _require(places[-1:] == [0] and steps[0] == 1)
    _require(all(outer > inner for outer, inner in itertools.pairwise(places)))
    if len(sides) == 1:
        sides.append(_Side(dims.ceildiv(sides[0].extent, _ALIGNMENT) * _ALIGNMENT, 1, 0))
        box, steps = [*box, 1], [*steps, 1]
    box[0] = min(box[0], LONGEST_ROW // itemsize)
    strides, extents, corner = zip(*sides)
    aligned = (origin, *strides[1:], corner[0] - list(lengths)[-1].dim)
    _require(all(dims.mod(each * itemsize, _ALIGNMENT) == 0 for each in aligned))
    _require(max(box) <= _LONGEST_SIDE)
    in_bytes = tuple(stride * itemsize for stride in strides)
    read = stage.reads.index(load.data)
    return Box(TensorMap(read, origin * itemsize, extents, in_bytes, tuple(box), tuple(steps)), corner)


def box_of(stage: Stage, load: Expr, lengths: Mapping[Axis, int]) -> Box | None:
    """For a copy of so many elements along each of these axes, in row-major order; None if there can be none."""
    try:
        return _box(stage, load, lengths)
    except _Irregular:
        return None
