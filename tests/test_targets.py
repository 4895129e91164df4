"""Every case, through the passes and on each target, against ONNX Runtime."""

import pytest
from cases import CASES, STRAIGHT
from interpreter import InterpretedCuda, interpreted
from support import assert_close, compiled, graph_of, witness

import tensorkiln as tk
from tensorkiln.ir.reference import evaluate
from tensorkiln.passes.pipeline import optimise, specialise
from tensorkiln.runtime import host
from tensorkiln.targets.choice import choose_target
from tensorkiln.targets.cpu.target import Cpu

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
