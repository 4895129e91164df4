"""The Gluon kernels: each kind of tile compiles, and on an H100 gives the right answer at ragged and dynamic sizes."""

import re
from dataclasses import dataclass, replace

import numpy as np
import pytest
import triton
from cases import CASES
from support import compiled, error_of, graph_of, model, random_feeds
from triton.tools.disasm import get_sass

import tensorkiln as tk
from tensorkiln.building import Build
from tensorkiln.config import BuildConfig
from tensorkiln.ir.stage import Attention, Contraction
from tensorkiln.runtime.plan import Code
from tensorkiln.targets.base import Launch
from tensorkiln.targets.cuda.attention import Spread
from tensorkiln.targets.cuda.contraction import Tiles
from tensorkiln.targets.cuda.hardware import Hardware
from tensorkiln.targets.cuda.streaming import Streamed
from tensorkiln.targets.cuda.target import Cuda

# Every size is ragged, and the result is read twice, by a product and by a sum.
MLP = model(
    """(float[n,r,80] x) => (float[n,r,200] y) {
    a = MatMul(x, u) b = Add(a, c) h = Relu(b) d = MatMul(h, v) y = Add(d, h) }""",
    u=(80, 200),
    c=(200,),
    v=(200, 200),
)
CNN = model(
    """(float[n,3,r,r] x) => (float[n,40,h,w] y) {
    a = Conv<pads=[3,3,3,3], strides=[2,2]>(x, u, c) b = Relu(a) d = Conv<pads=[1,1,1,1]>(b, v, c) y = Add(d, b) }""",
    u=(40, 3, 7, 7),
    c=(40,),
    v=(40, 40, 3, 3),
)
#: Rows, columns, warps, stages of each operand (None for all), and blocks.
TILES = {
    "transposed": (16, 64, 4, 3, None, 0),
    "narrow": (64, 16, 4, 4, 4, 0),
    "two panels": (64, 48, 4, 3, 3, 0),
    "all in flight": (64, 96, 4, None, None, 0),
    "large": (128, 192, 8, 3, 3, 0),
    "persistent": (128, 160, 8, 3, 3, 5),
    "persistent and transposed": (32, 64, 4, 4, 4, 3),
    "persistent with its weights": (128, 64, 4, 3, None, 4),
}


@dataclass(frozen=True)
class OneTile(Cuda):
    tile: tuple = ()

    def candidates(self, stage, sizes, wide=False):
        if not isinstance(stage, Contraction):
            return super().candidates(stage, sizes, wide)[:1]
        (m, n, warps, *stages, blocks), k = self.tile, 64 // stage.a.dtype.itemsize
        steps = stage.tap.extent * -(-stage.k.extent // k)
        rings = [each if blocks and each else min(each or steps, steps) for each in stages]
        tile = Streamed(m, n, k, 1, warps, *rings, blocks, self.patch(stage, m))
        return self._products(stage, tile if tile.can_copy(stage) else replace(tile, patch=()), sizes)[:1]

    def patch(self, stage, rows):
        return (2, rows // 16, 7) if stage.tap.extent > 1 else (rows,)


def built(proto, tile, precision, device=None):
    target = OneTile(Hardware(90, 227 * 1024, 132), device, TILES[tile])
    data = [random_feeds(proto, seed, n=2, r=45) for seed in range(3)] if precision == "int8" else None
    return Build(
        graph_of(proto), target, BuildConfig.parse(None, precision, None, max_error=1.0), data
    ).engine


@dataclass(frozen=True)
class OneAttention(Cuda):
    tactic: Spread = None

    def candidates(self, stage, sizes, wide=False):
        if isinstance(stage, Attention):
            return [(Launch(stage, self.tactic),)]
        return super().candidates(stage, sizes, wide)[:1]


def attending(tactic, depth, precision, device=None):
    proto = model(
        f"""(float[n,3,r,{depth}] q, float[n,3,s,{depth}] k, float[n,3,s,{depth}] v, float[n,1,1,s] mask)
        => (float[n,3,r,{depth}] y) {{
        t = Transpose<perm=[0,1,3,2]>(k) a = MatMul(q, t) b = Add(a, mask) p = Softmax(b) y = MatMul(p, v) }}"""
    )
    target = OneAttention(Hardware(90, 227 * 1024, 132), device, tactic)
    return proto, Build(graph_of(proto), target, BuildConfig.parse(None, precision, None)).engine


attentions = pytest.mark.parametrize(
    ("tactic", "depth", "precision"),
    [
        (Spread(16, 128, 4), 64, "fp16"),
        (Spread(32, 256, 4), 24, "fp16"),
        (Spread(16, 32, 2), 16, "fp16"),
        (Spread(64, 64, 2), 128, "bf16"),
        (Spread(16, 128, 8), 80, "fp16"),
    ],
)


@pytest.fixture
def hopper():
    if (present := Cuda.named(None)).gpu.capability != 90:
        pytest.skip("needs Hopper")
    return present.device


@pytest.mark.slow
def test_barriers_have_memory_of_their_own(monkeypatch, tmp_path):
    monkeypatch.setenv("TENSORKILN_CACHE", str(tmp_path))
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
    texts, compile_kernel = [], triton.compile

    def recorded(*args):
        texts.append((kernel := compile_kernel(*args)).asm["ttgir"])
        return kernel

    monkeypatch.setattr(triton, "compile", recorded)
    built(MLP, "transposed", "fp16"), built(MLP, "persistent and transposed", "fp16")
    attending(Spread(16, 32, 2), 16, "fp16")
    texts = [text for text in texts if "init_barrier" in text]
    assert len(texts) == 5
    for text in texts:
        made, kept = (re.findall(rf"local_{kind} .*xi64", text) for kind in ("alloc", "dealloc"))
        assert len(made) == len(kept) and "tt.store" not in text.partition("local_dealloc")[2]


@pytest.mark.slow
def test_no_indices_are_added_in_pairs():
    """In this kernel, ptxas would lose the check for a row of padding."""

    class Tall(Cuda):
        def candidates(self, stage, sizes, wide=False):
            if isinstance(stage, Contraction):
                return self._products(stage, Tiles(128, 16, 16, 1, 4, 6), sizes)[:1]
            return super().candidates(stage, sizes, wide)[:1]

    program = compiled(CASES["conv_3d"].proto, Tall.named("sm_90"), "tf32").program
    (product,) = (step for step in program.plan.steps if step.tactic.startswith("Tiles"))
    assembly = get_sass(program.code[product.code].binary)
    assert "LDGSTS" in assembly and "16x2" not in assembly


def test_rows_that_a_patch_leaves_unwritten_raise_no_flag():
    target, sources = Cuda.named("sm_90"), []

    class Watched(Cuda):
        def compile(self, launches):
            sources.extend(target.source(x) for x in launches if isinstance(x.tactic, Streamed))
            return (Code(launch.digest, b"") for launch in launches)

        toolchain = "never compiled"

    proto = model("(float[49,64] x) => (float[49,64] y) { a = MatMul(x, u) y = MatMul(a, u) }", u=(64, 64))
    compiled(proto, Watched(target.gpu, None), "fp16")
    (line,) = (line for source in sources for line in source.text.splitlines() if "raise_flag(" in line)
    assert "(p2 < ((49)))" in line


@pytest.mark.slow
@attentions
def test_attention_compiles(tactic, depth, precision):
    assert attending(tactic, depth, precision)[1].program.plan.steps[-1].tactic == repr(tactic)


@pytest.mark.device
@attentions
def test_attention_is_right_at_any_length(tactic, depth, precision, hopper):
    proto, engine = attending(tactic, depth, precision, hopper)
    for n, r, s in ((1, 1, 1), (2, 45, 128), (3, 17, 300), (1, 70, 700)):
        feeds = random_feeds(proto, n=n, r=r, s=s)
        feeds["mask"][..., : s // 2] = -np.inf
        assert error_of(engine, proto, feeds) < {"fp16": 5e-3, "bf16": 3e-2}[precision]


@pytest.mark.slow
@pytest.mark.parametrize("tile", TILES)
def test_each_kind_of_tile_compiles(tile):
    steps = built(CNN if "persistent" in tile else MLP, tile, "fp16").program.plan.steps
    assert sum(step.tactic.startswith("Streamed") for step in steps) == 2


@pytest.mark.device
@pytest.mark.parametrize("tile", TILES)
@pytest.mark.parametrize(
    ("proto", "precision", "limit"),
    [(MLP, "fp16", 2e-3), (CNN, "bf16", 1e-2), (MLP, "int8", 4e-2)],
    ids=["fp16", "bf16", "int8"],
)
def test_each_kind_of_tile_is_right_whatever_its_memory_held(proto, precision, limit, tile, hopper):
    """Threads copy the activations of the first convolution, and of rows of 200 bytes. The rest are boxes."""
    engine = built(proto, tile, precision, hopper)
    assert any(
        step.tactic.startswith("Streamed") and step.precision.startswith(precision)
        for step in engine.program.plan.steps
    )
    for sizes in ({"n": 1, "r": 1}, {"n": 2, "r": 45}, {"n": 9, "r": 131}):
        feeds = random_feeds(proto, **sizes)
        assert error_of(engine, proto, feeds) < limit
        first, ((number, _, bound),) = engine.run(feeds)["y"], engine.trace(feeds)
        for byte in (0xFF, 0x7B):
            engine.context.fill(number, bound, byte)
            np.testing.assert_array_equal(engine.run(feeds)["y"], first)


@pytest.mark.device
@pytest.mark.parametrize(
    "nodes",
    [
        "y = InstanceNormalization(x, c, c)",
        "a = Conv<group=8, pads=[3,3,3,3]>(x, w) m = GlobalAveragePool(a) y = Mul(a, m)",
    ],
)
def test_long_rows_and_wide_windows_on_the_device(nodes):
    proto = model(f"(float[1,8,120,101] x) => (float[1,8,120,101] y) {{ {nodes} }}", c=(8,), w=(8, 1, 7, 7))
    assert error_of(tk.build(proto, "cuda"), proto, random_feeds(proto)) < 1e-5
