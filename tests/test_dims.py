"""Symbolic integers against plain ones, on seeded random expressions."""

import itertools
import operator
import random

import numpy as np
import pytest

from tensorkiln.ir import dims
from tensorkiln.ir.dims import Axis, Symbol

S = Symbol("s", 1, 5)
ROW, COLUMN = Axis("row", S.dim), Axis("column", 12)
POINTS = [{S: s, ROW: r, COLUMN: c} for s in (1, 2, 5) for r in range(s) for c in (0, 3, 4, 7, 11)]


def at(dim, point):
    return dims.fold(dim, point.__getitem__, dims.INTEGER_CALLS)


def random_expression(rng, depth):
    """A symbolic expression, and its plain value at each of POINTS."""
    if depth == 0:
        leaf = rng.choice([S.dim, ROW.dim, COLUMN.dim, COLUMN.dim, rng.randint(-8, 12)])
        return leaf, [at(leaf, point) for point in POINTS]
    a, a_values = random_expression(rng, depth - 1)
    symbolic, plain = rng.choice(
        [(f, f) for f in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)]
        + [(dims.minimum, min), (dims.maximum, max)]
    )
    if plain in (operator.floordiv, operator.mod, operator.mul):
        b = rng.choice([2, 3, 4, 6, 12, S.dim, 4 * S.dim, S.dim + 1])
        b_values = [at(b, point) for point in POINTS]
    else:
        b, b_values = random_expression(rng, depth - 1)
    return symbolic(a, b), list(map(plain, a_values, b_values))


@pytest.mark.parametrize("seed", range(8))
def test_simplifying_keeps_values_and_bounds(seed):
    rng = random.Random(seed)
    for _ in range(150):
        dim, values = random_expression(rng, rng.randint(1, 5))
        assert [at(dims.recombine(dim), point) for point in POINTS] == values, dim
        assert dims.bounds(dim)[0] <= min(values) <= max(values) <= dims.bounds(dim)[1], dim
        assert not dims.at_most(0, dim) or min(values) >= 0, dim


@pytest.mark.parametrize("shape", [(2, 3, 4), (S.dim, 12, 64), (3, S.dim, 1, 8), (S.dim, S.dim + 1, 2)])
def test_splitting_an_index_and_joining_it_again_cancels(shape):
    position = Axis("position", dims.product(shape)).dim
    assert dims.flatten(dims.unflatten(position, shape), shape) == position


def test_reindex_agrees_with_numpy():
    shapes = [(24,), (2, 12), (1, 4, 6), (2, 3, 1, 4), (6, 4, 1), (3, 8), (1, 1, 24)]
    for old, new in itertools.product(shapes, shapes):
        for position in range(24):
            index = tuple(map(int, np.unravel_index(position, old)))
            assert dims.reindex(index, old, new) == np.unravel_index(position, new)


def test_sizes_cancel():
    batch, length = Symbol("batch").dim, Symbol("length").dim
    assert (batch * length * 768) // (batch * 12 * 64) == length
    assert ((length + 1) // 2 + 1) // 2 == (length + 3) // 4
    assert dims.minimum(dims.minimum(length, 512), length) == dims.minimum(length, 512)
