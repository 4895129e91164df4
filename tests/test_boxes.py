"""What the copy engine is told to fetch, played out in NumPy, is what the product's loads mean."""

import itertools

import numpy as np
import pytest
from support import graph_of, model

from tensorkiln.ir import dims
from tensorkiln.ir.numeric import NumpySpeller
from tensorkiln.ir.stage import Contraction
from tensorkiln.passes.pipeline import optimise, specialise
from tensorkiln.schedule.kernels import schedule
from tensorkiln.targets.cuda.packing import Packing
from tensorkiln.targets.cuda.patches import Patches, fewest
from tensorkiln.targets.cuda.target import Cuda

SIZES = {"n": 3, "h": 9, "w": 7}


def product(attributes, weights, shape="3,16,9,7"):
    proto = model(f"(float[{shape}] x) => (y) {{ a = Abs(x) y = Conv<{attributes}>(a, u) }}", u=weights)
    graph = specialise(optimise(graph_of(proto)), Cuda.named("sm_90").abilities)
    return next(k.stage for k in schedule(graph)[1] if isinstance(k.stage, Contraction))


def fetched(box, memory, points):
    """As cuTensorMapEncodeTiled describes it."""
    given = box.map
    extents, strides = (np.array(dims.resolve_shape(x, SIZES)) for x in (given.extents, given.strides))
    corner = [dims.resolve(dims.substitute(x, points), SIZES) for x in box.corner]
    ranges = [range(at, at + length, step) for at, length, step in zip(corner, given.box, given.steps)]
    places = np.array(list(itertools.product(*reversed(ranges))))[:, ::-1]
    is_inside = ((places >= 0) & (places < extents)).all(1)
    offsets = (dims.resolve(given.offset, SIZES) + places @ strides) // strides[0]
    return np.where(is_inside, memory[offsets * is_inside], 0)


@pytest.mark.parametrize("shape", ["3,16,9,7", "n,16,h,w"])
@pytest.mark.parametrize(
    ("attributes", "weights"),
    [
        ("pads=[1,1,1,1]", (8, 16, 3, 3)),
        ("pads=[2,1,0,2], strides=[2,3]", (8, 16, 3, 4)),
        ("pads=[2,3,2,3], dilations=[2,3], group=2", (8, 8, 3, 3)),
        ("pads=[0,1,0,1]", (8, 16, 1, 3)),
    ],
)
def test_a_patch_has_each_pixels_activations_and_zeros_for_padding(attributes, weights, shape):
    stage, lengths, depth = product(attributes, weights, shape), (2, 3, 2), 32
    patches, (batch, m, _) = Patches(stage, lengths), stage.axes
    box, sides = patches.box(depth), dims.resolve_shape(stage.images, SIZES)
    memory = 1 + np.arange(dims.resolve(stage.a.data.size, SIZES), dtype=np.float32)
    corners = itertools.product(*(range(0, side, length) for side, length in zip(sides, lengths)))
    for (number, corner), group, tap in itertools.product(
        enumerate(corners), range(batch.extent), range(stage.tap.extent)
    ):
        points = {batch: group, stage.tap: tap}
        found = fetched(box, memory, points | {patches.axis: number, stage.k: 0}).reshape(-1, depth)
        pixels = np.array(list(np.ndindex(lengths))) + corner
        exists = (pixels < sides).all(1)
        points |= {
            m: np.ravel_multi_index(pixels[exists].T, sides)[:, None],
            stage.k: np.arange(stage.k.extent),
        }
        speller = NumpySpeller(points=points, memory={stage.a.data.slot: memory}, sizes=SIZES)
        assert (found[exists, : stage.k.extent] == speller(stage.a)).all()
        assert not found[:, stage.k.extent :].any()


@pytest.mark.parametrize(
    ("attributes", "weights", "shape"),
    [
        ("pads=[0,0,0,0]", (8, 16, 3, 3), "3,16,9,7"),
        ("pads=[1,1,1,1], strides=[9,9]", (8, 16, 3, 3), "3,16,40,40"),
        ("pads=[1,1,1,1]", (8, 18, 3, 3), "3,18,9,7"),
    ],
    ids=["windows that overlap", "too long a step", "rows that are not aligned"],
)
def test_what_the_copy_engine_cannot_do_has_no_box(attributes, weights, shape):
    assert Patches(product(attributes, weights, shape), (1, 2, 2)).box(32) is None


@pytest.mark.parametrize("pairs", [1, 2, 4])
def test_packed_weights_read_back_as_they_were(pairs):
    stage = product("pads=[1,1,1,1], group=2", (42, 8, 3, 3))
    recipe, reader = Packing(16, pairs).pack(stage)
    (store,), source = recipe.stores, stage.b.data

    def everywhere(axes, memory):
        return NumpySpeller(points=dict(zip(axes, np.ix_(*(range(x.extent) for x in axes)))), memory=memory)

    memory = {source.slot: 1 + np.arange(source.size, dtype=np.float32)}
    memory[store.buffer.slot] = everywhere(recipe.axes, memory)(store.value).reshape(-1)
    speller = everywhere([stage.axes[0], stage.axes[2], stage.tap, stage.k], memory)
    np.testing.assert_array_equal(speller(reader.b), speller(stage.b))
    assert np.count_nonzero(memory[store.buffer.slot]) == source.size


def test_patches_cover_images_with_little_waste():
    assert fewest((1, 56, 56), 64) == (49, (1, 8, 8))
    assert fewest((1, 14, 14), 64) == (4, (1, 4, 14))
    assert fewest((32, 14, 14), 128) == (49, (32, 2, 2))
