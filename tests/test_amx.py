"""The AMX tactic: on the real instructions where the CPU has them, and elsewhere on an emulator of them."""

import ctypes
import mmap

import numpy as np
import pytest
from amx_emulator import emulated
from support import assert_close, model, python, witness

import tensorkiln as tk
from tensorkiln.runtime import cpu, host
from tensorkiln.targets.cpu.amx import Amx

both_types = pytest.mark.parametrize("precision", ["bf16", "int8"])
has_amx = pytest.mark.skipif(bool(host.missing_features("amx")), reason="this CPU has no amx")


def pretend_amx(monkeypatch, permitted):
    if host.missing_features("avx512bf16"):
        pytest.skip("this CPU has no avx512bf16")
    features = host._features() | {"amx-tile", "amx-int8", "amx-bf16"}
    monkeypatch.setattr(host, "_features", lambda: features)
    monkeypatch.setattr(host, "_may_use_tiles", lambda: permitted)


@pytest.fixture
def amx(monkeypatch):
    """Memory starts as NaN, so that what is not padded shows."""
    allocate = cpu._Memory.__init__

    def soiled(self, nbytes):
        allocate(self, nbytes)
        self._array[:] = 255

    monkeypatch.setattr(cpu._Memory, "__init__", soiled)
    monkeypatch.setenv("TENSORKILN_THREADS", "3")
    if not host.missing_features("amx"):
        yield
    elif "amx-tile" in host._features():
        pytest.skip("AMX is not permitted")
    else:
        pretend_amx(monkeypatch, True)
        with emulated():
            yield


def forced(proto, precision, band=2, width=2, gathered=False, **options):
    """An engine whose products all take AMX, in this form."""
    offered = Amx.candidates

    def candidates(*args):
        first = next(offered(*args))
        return [Amx(band, width, first.in_place and not gathered, first.dot)]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Amx, "candidates", candidates)
        precision = "fp32" if precision == "int8" else precision
        engine = tk.build(proto, "cpu:amx", precision, optimization_level=0, **options)
    assert tactics(engine)
    return engine


def tactics(engine):
    return [step.tactic for step in engine.program.plan.steps if step.tactic.startswith("Amx")]


def numbers(shape, precision, signed=False):
    """Bytes, or small whole numbers, which bfloat16 holds and float32 sums exactly."""
    rng = np.random.default_rng(len(shape) + signed)
    if precision == "int8":
        return rng.integers(0, 256, shape).astype(np.int8 if signed else np.uint8)
    return rng.integers(-8, 9, shape).astype(np.float32)


def layer(precision, op, x, w, attributes=""):
    kind, suffix = ("uint8", "Integer") if precision == "int8" else ("float", "")
    return model(
        f"({kind}[{', '.join(map(str, x))}] x) => (y) {{ y = {op}{suffix} {attributes} (x, w) }}",
        w=numbers(w, precision, signed=True),
    )


def check(engine, proto, x):
    # ONNX Runtime's sums of bytes saturate on some CPUs.
    if (node := proto.graph.node[0]).op_type == "MatMulInteger":
        w = proto.graph.initializer[0]
        expected = x.astype(np.int32) @ np.frombuffer(w.raw_data, np.int8).reshape(w.dims).astype(np.int32)
    else:
        expected = witness(proto, {"x": x})["y"]
    np.testing.assert_array_equal(engine.run({"x": x})["y"], expected, node.op_type)


#: The operator, its input, its weights and attributes, and whether the input is read in place.
LAYERS = {
    "whole": ("MatMul", (64, 128), (128, 64), "", True),
    "ragged rows and columns": ("MatMul", (101, 64), (64, 75), "", True),
    "ragged sum": ("MatMul", (83, 72), (72, 130), "", False),
    "ragged word": ("MatMul", (37, 71), (71, 20), "", False),
    "few rows": ("MatMul", (5, 64), (64, 40), "", True),
    "batched": ("MatMul", (3, 50, 64), (3, 64, 70), "", True),
    "padded": ("Conv", (2, 64, 6, 7), (40, 64, 3, 3), "<pads = [1, 1, 1, 1]>", False),
    "strided": ("Conv", (1, 24, 17, 19), (70, 24, 3, 3), "<pads = [2, 0, 1, 1], strides = [2, 2]>", False),
    "stem": ("Conv", (1, 3, 20, 20), (32, 3, 7, 7), "<pads = [3, 3, 3, 3], strides = [2, 2]>", False),
    "grouped": ("Conv", (1, 40, 9, 9), (72, 20, 3, 3), "<group = 2, dilations = [1, 2]>", False),
    "grouped points": ("Conv", (1, 128, 7, 7), (96, 64, 1, 1), "<group = 2>", True),
}


@both_types
@pytest.mark.parametrize("name", LAYERS)
def test_sums_are_exact(amx, name, precision):
    op, x, w, attributes, in_place = LAYERS[name]
    proto = layer(precision, op, x, w, attributes)
    engine = forced(proto, precision)
    assert f"in_place={in_place}" in tactics(engine)[0]
    check(engine, proto, numbers(x, precision))


@both_types
@pytest.mark.parametrize(("band", "width", "gathered"), [(1, 1, False), (3, 2, False), (3, 1, True)])
def test_any_number_of_rows(amx, precision, band, width, gathered):
    proto = layer(precision, "MatMul", ("m", 64), (64, 70))
    engine = forced(proto, precision, band, width, gathered, shapes={"x": ((0, 64), (40, 64), (300, 64))})
    for m in (0, 1, 15, 16, 17, 32, 33, 49, 197):
        check(engine, proto, numbers((m, 64), precision))


@both_types
def test_any_size_of_image(amx, precision):
    proto = layer(precision, "Conv", ("n", 12, "h", "w"), (24, 12, 3, 3), "<pads = [1, 1, 1, 1]>")
    engine = forced(proto, precision, shapes={"x": ((1, 12, 1, 1), (1, 12, 8, 8), (2, 12, 20, 20))})
    for n, h, w in [(1, 1, 1), (2, 5, 2), (2, 11, 9)]:
        check(engine, proto, numbers((n, 12, h, w), precision))


def test_two_activations_of_any_size(amx):
    proto = model("(float[2, m, k] x, float[2, k, n] z) => (y) { y = MatMul(x, z) }")
    shapes = {"x": ((2, 1, 1), (2, 40, 40), (2, 99, 99)), "z": ((2, 1, 1), (2, 40, 40), (2, 99, 99))}
    engine = forced(proto, "bf16", shapes=shapes)
    for m, k, n in [(1, 1, 1), (70, 99, 33), (20, 32, 65), (33, 35, 5)]:
        x, z = numbers((2, m, k), "bf16"), numbers((2, k, n), "bf16", signed=True)
        np.testing.assert_array_equal(engine.run({"x": x, "z": z})["y"], x @ z)


@pytest.mark.parametrize("k", [64, 40])
def test_nothing_is_read_beyond_the_input(amx, k):
    """It lies against pages that cannot be read."""
    page, proto = mmap.PAGESIZE, layer("int8", "MatMul", ("m", k), (k, 32))
    memory = np.frombuffer(mmap.mmap(-1, 3 * page), np.uint8)
    for start in (0, 2 * page):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + start), page, 0) == 0
    engine = forced(proto, "int8", shapes={"x": ((1, k), (40, k), (64, k))})
    for m in (1, 15, 17, 33, 63):
        for start in (page, 2 * page - m * k):
            x = memory[start : start + m * k].reshape(m, k)
            x[:] = numbers((m, k), "int8")
            check(engine, proto, x)


def test_an_infinity_stays_in_its_row(amx):
    proto, x = layer("bf16", "MatMul", (40, 40), (40, 32)), numbers((40, 40), "bf16")
    x[7, 0], x[20, 39] = np.inf, np.nan
    check(forced(proto, "bf16"), proto, x)


def test_the_contest_with_an_epilogue_and_the_file(amx):
    proto = model(
        "(float[40, 64] x) => (y) { p = MatMul(x, w) s = Add(p, b) r = Relu(s) y = Add(r, x) }",
        w=(64, 64),
        b=(64,),
    )
    feeds = {"x": numbers((40, 64), "bf16")}
    for engine in (tk.build(proto, "cpu", "bf16"), tk.load(forced(proto, "bf16").serialize())):
        assert engine.program.plan.target == "cpu:amx"
        assert_close(engine.run(feeds), witness(proto, feeds), 2e-2)


def test_without_permission_an_engine_is_rebuilt(monkeypatch):
    pretend_amx(monkeypatch, False)
    proto = layer("int8", "MatMul", (40, 64), (64, 64))
    assert host.best_isa() == "avx512bf16"
    engine = tk.load(forced(proto, "int8").serialize())
    assert engine.program.plan.target == "cpu:avx512bf16"
    check(engine, proto, numbers((40, 64), "int8"))


@pytest.mark.parametrize(("precision", "instruction"), [("bf16", "c4e24a5cc4"), ("int8", "c4e2495ec4")])
def test_it_is_the_first_choice_and_compiles_anywhere(precision, instruction):
    proto = layer(precision, "MatMul", (64, 128), (128, 64))
    engine = tk.build(proto, "cpu:amx", precision.replace("int8", "fp32"), optimization_level=0)
    assert any(bytes.fromhex(instruction) in code.binary for code in engine.program.code)


@has_amx
def test_a_process_that_only_loads_an_engine_asks_for_the_tiles(tmp_path):
    forced(layer("int8", "MatMul", (64, 64), (64, 64)), "int8").save(tmp_path / "amx.engine")
    code = """if True:
        import sys, numpy as np, tensorkiln as tk
        engine = tk.load(sys.argv[1])
        print(engine.program.plan.target, engine.run({"x": np.ones((64, 64), np.uint8)})["y"].sum())"""
    total = 64 * numbers((64, 64), "int8", signed=True).sum()
    assert python(code, tmp_path / "amx.engine").split() == ["cpu:amx", str(total)]
