"""Every case, through the passes and on each target, against ONNX Runtime."""

import numpy as np
import pytest
from cases import CASES, STRAIGHT
from interpreter import InterpretedCuda, in_the_interpreter, interpreted
from support import assert_close, compiled, graph_of, model, random_feeds, witness

import tensorkiln as tk
from tensorkiln.building import Build
from tensorkiln.config import BuildConfig
from tensorkiln.ir.reference import evaluate
from tensorkiln.ir.stage import Loops
from tensorkiln.passes.pipeline import optimise, specialise
from tensorkiln.runtime import host
from tensorkiln.targets.base import Launch
from tensorkiln.targets.choice import choose_target
from tensorkiln.targets.cpu.target import Cpu
from tensorkiln.targets.cuda.long_rows import in_parts
from tensorkiln.targets.cuda.loops import Rows
from tensorkiln.targets.cuda.windows import stacked_windows

every_case = pytest.mark.parametrize("name", CASES)
products = pytest.mark.parametrize(
    "name", [n for n in CASES if n.startswith(("conv", "matmul", "att", "res"))]
)
TOLERANCE = {"fp32": 2e-5, "tf32": 1e-2, "fp16": 1e-2, "bf16": 6e-2}


def check(run, name, precision="fp32"):
    case = CASES[name]
    for feeds in case.feeds():
        assert_close(run(feeds), witness(case.proto, feeds), TOLERANCE[precision])


class LastChoiceCpu(Cpu):
    """Offers only its last candidate for each kernel, so that losers are tested too."""

    toolchain = "last choice"

    def candidates(self, stage, sizes, wide=False):
        return super().candidates(stage, sizes, wide)[-1:]


@every_case
def test_evaluator(name):
    graph = graph_of(CASES[name].proto)
    check(lambda feeds: evaluate(graph, feeds), name)


@pytest.mark.parametrize("name", STRAIGHT)
def test_passes_keep_the_meaning(name):
    graph = specialise(optimise(graph_of(CASES[name].proto)), InterpretedCuda().abilities)
    check(lambda feeds: evaluate(graph, feeds), name)


@every_case
@pytest.mark.parametrize("isa", ["avx512", "avx2", "neon"])
def test_cpu(name, isa):
    if host.missing_features(isa):
        pytest.skip(f"this CPU has no {isa}")
    check(tk.build(CASES[name].proto, f"cpu:{isa}").run, name)


@every_case
def test_cpu_with_the_least_likely_tactics(name):
    check(compiled(CASES[name].proto, LastChoiceCpu.named(None)).run, name)


@products
@pytest.mark.parametrize(("isa", "precision"), [("avx512bf16", "bf16"), ("avx2", "bf16"), ("avx2", "fp16")])
def test_cpu_in_16_bits(name, isa, precision):
    if host.missing_features(isa):
        pytest.skip(f"this CPU has no {isa}")
    check(tk.build(CASES[name].proto, f"cpu:{isa}", precision).run, name, precision)


@every_case
def test_cuda_in_the_interpreter(name):
    check(interpreted(CASES[name].proto).run, name)


@products
def test_cuda_fp16_in_the_interpreter(name):
    check(interpreted(CASES[name].proto, "fp16", 3).run, name, "fp16")


@pytest.mark.slow
@every_case
def test_cuda_compiles_without_a_gpu(name):
    engine = tk.build(CASES[name].proto, "cuda:sm_90", "fp16")
    assert all(code.binary.startswith(b"\x7fELF") for code in engine.program.code)


@pytest.mark.device
@products
@pytest.mark.parametrize("precision", ["tf32", "bf16"])
def test_other_types_on_the_device(name, precision):
    check(compiled(CASES[name].proto, choose_target("cuda"), precision).run, name, precision)


@pytest.mark.device
@every_case
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_cuda_on_the_device(name, precision):
    check(compiled(CASES[name].proto, choose_target("cuda"), precision).run, name, precision)


class StackedCuda(InterpretedCuda):
    def candidates(self, stage, sizes, wide=False):
        stacked = (
            list(stacked_windows(stage, dict.fromkeys(sizes, 10**6))) if isinstance(stage, Loops) else []
        )
        return (
            [(Launch(stacked[-1][0], Rows(64, 1, 1)),)] if stacked else super().candidates(stage, sizes, wide)
        )


class SplitCuda(InterpretedCuda):
    def candidates(self, stage, sizes, wide=False):
        if not (isinstance(stage, Loops) and stage.inner):
            return super().candidates(stage, sizes, wide)
        return [
            tuple(
                Launch(each, next(Rows.candidates(each.untapped, self.gpu, sizes)))
                for each in in_parts(stage, 4)
            )
        ]


@pytest.mark.parametrize(
    "nodes",
    [
        "y = GlobalAveragePool(x)",
        "a = Abs(x) b = Neg(a) y = GlobalMaxPool(b)",
        "y = InstanceNormalization(x, w, w)",
        "y = Softmax(x)",
        "m = GlobalAveragePool(x) d = Sub(x, m) s = Mul(d, d) y = GlobalAveragePool(s)",
    ],
)
def test_cuda_long_rows_in_parts(nodes):
    proto, target = model(f"(float[2,3,5,n] x) => (float[2,3,a,b] y) {{ {nodes} }}", w=(3,)), SplitCuda()
    build = Build(graph_of(proto), target, BuildConfig())
    engine, tapped = (
        in_the_interpreter(each, target)
        for each in (build.engine, build.tapped(build.graph.outline.select("*")))
    )
    assert len(engine.program.plan.steps) >= 2
    for feeds in (random_feeds(proto, n=n) for n in (1, 9, 64)):
        assert_close(engine.run(feeds), witness(proto, feeds))
        np.testing.assert_array_equal(tapped.run(feeds)["y"], engine.run(feeds)["y"])


@pytest.mark.parametrize(
    "node",
    [
        "Conv<group=8, pads=[1,1,1,1]>(x, w)",
        "Conv<group=8, pads=[0,2,1,1], strides=[2,1], dilations=[1,2]>(x, w)",
        "MaxPool<kernel_shape=[3,3], pads=[1,1,1,1], strides=[2,2]>(x)",
        "AveragePool<kernel_shape=[2,3], pads=[1,1,0,1]>(x)",
    ],
)
def test_cuda_windows_with_several_results_to_a_thread(node):
    proto = model(f"(float[n,8,12,7] x) => (float[n,8,a,b] y) {{ p = {node} y = Tanh(p) }}", w=(8, 1, 3, 3))
    target, feeds = StackedCuda(), random_feeds(proto, n=3)
    engine = in_the_interpreter(compiled(proto, target), target)
    assert any(step.tactic == repr(Rows(64, 1, 1)) for step in engine.program.plan.steps)
    assert_close(engine.run(feeds), witness(proto, feeds))
