"""New weights for a built engine, and engines that are stripped of theirs."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import safetensors.numpy
from cases import CASES
from support import assert_close, error_of, model, random_feeds, witness

import tensorkiln as tk
from tensorkiln.cli.main import main
from tensorkiln.runtime.recipes import to_replay

TARGETS = ["cpu", pytest.param("cuda", marks=pytest.mark.device)]
NET = """(float[N, 16, 8, 8] x) => (float[N, 32] y) {
    a = Conv<pads = [1, 1, 1, 1]>(x, w, b)
    n = BatchNormalization(a, scale, shift, mean, variance)
    r = Relu(n)
    f = Reshape(r, rows)
    m = MatMul(f, dense)
    s = Mul(m, gain)
    y = Add(s, bias)
}"""
#: Zeros, ones and equal weights, which a plain build may fold away or merge.
OLD = {
    "w": (16, 16, 3, 3),
    "dense": (1024, 32),
    "rows": np.array([-1, 1024]),
    "gain": 1.0,
    "bias": np.zeros(32, np.float32),
    **dict.fromkeys(("b", "shift", "mean"), np.zeros(16, np.float32)),
    **dict.fromkeys(("scale", "variance"), np.ones(16, np.float32)),
}
CHANGEABLE = [name for name in OLD if name != "rows"]
PROTO = model(NET, **OLD)
FEEDS = random_feeds(PROTO, N=2)
DATA = [random_feeds(PROTO, seed, N=2) for seed in range(6)]


def weights_of(proto):
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in proto.graph.initializer}


def changed(*names):
    """(new values of these weights, the model that has them)."""
    rng, old = np.random.default_rng(1), weights_of(PROTO)
    factors = {name: rng.uniform(0.5, 0.9, old[name].shape) for name in names}
    new = {
        name: np.asarray(old[name] * by if old[name].any() else by - 0.7, np.float32)
        for name, by in factors.items()
    }
    return new, model(NET, **old | new)


@pytest.fixture(scope="module", params=TARGETS)
def saved(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("refit") / "net.engine"
    tk.build(PROTO, request.param, refittable=True).save(path)
    return path


@pytest.fixture
def engine(saved):
    return tk.load(saved)


def test_weights_are_listed_by_the_models_names(engine):
    assert {name: spec.shape for name, spec in engine.weights.items()} == {
        name: x.shape for name, x in weights_of(PROTO).items() if name != "rows"
    }


@pytest.mark.parametrize("names", [*([name] for name in CHANGEABLE), CHANGEABLE], ids="+".join)
def test_any_subset_is_taken_and_saved(engine, names, tmp_path):
    new, edited = changed(*names)
    engine.run(FEEDS)
    engine.refit(new)
    for array in new.values():
        array[...] = np.nan
    assert_close(engine.run(FEEDS), witness(edited, FEEDS))
    engine.save(tmp_path / "e")
    assert_close(tk.load(tmp_path / "e").run(FEEDS), witness(edited, FEEDS))


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_no_rewrite_keeps_an_old_weight(name):
    case, rng = CASES[name], np.random.default_rng(0)
    engine, edited = tk.build(case.proto, "cpu", refittable=True), copy.deepcopy(case.proto)
    for tensor in edited.graph.initializer:
        if tensor.name in engine.weights and (x := onnx.numpy_helper.to_array(tensor)).dtype.kind == "f":
            new = np.asarray(x * rng.uniform(0.8, 0.95, x.shape) + 0.01, x.dtype)
            tensor.CopyFrom(onnx.numpy_helper.from_array(new, tensor.name))
    engine.refit(edited)
    feeds = case.feeds()[0]
    assert_close(engine.run(feeds), witness(edited, feeds), 1e-4)


def test_refits_add_up(engine):
    new, edited = changed(*CHANGEABLE)
    for name, array in new.items():
        engine.refit({name: array})
        engine.run(FEEDS)
    assert_close(engine.run(FEEDS), witness(edited, FEEDS))


def test_only_the_recipes_that_depend_on_a_weight_run_again(engine):
    plan, names = engine.program.plan, [name for name, _ in engine.program.weights]
    block = {names[plan.blocks[n].number]: n for n in plan.numbers("weight")}
    kept = engine.version.executor.addresses
    read = {n for step in to_replay(plan, {block["scale"]}, kept) for n in step.reads}
    assert block["scale"] in read
    assert block["dense"] not in read


@pytest.mark.parametrize("form", ["new.onnx", "new.npz", "new.safetensors", "folder"])
def test_every_kind_of_file_is_taken(saved, form, tmp_path):
    (new, edited), path = changed("w", "bias"), tmp_path / form
    onnx.save(edited, tmp_path / "new.onnx")
    np.savez(tmp_path / "new.npz", **new)
    safetensors.numpy.save_file(new, tmp_path / "new.safetensors")
    (tmp_path / "folder").mkdir()
    for name, array in new.items():
        np.save(tmp_path / "folder" / name, array)
    assert main(["refit", str(saved), str(path), "-o", str(tmp_path / "e")]) == 0
    assert_close(tk.load(tmp_path / "e").run(FEEDS), witness(edited, FEEDS))


@pytest.mark.parametrize("target", TARGETS)
def test_weights_in_constant_nodes_and_subgraphs_count(target):
    text = """(float[3] x, bool c) => (float[3] y) {
        k = Constant<value = float[3] {1, 1, 1}>()
        y = If(c) <
            then_branch = a () => (float[3] p) <float[3] inner = {0, 0, 0}> { p = Add(x, inner) },
            else_branch = b () => (float[3] q) { q = Mul(x, k) }>
    }"""
    engine, x = tk.build(model(text), target, refittable=True), np.float32([1, 2, 3])
    engine.refit({"k": 2 * x, "inner": 3 * x})
    np.testing.assert_array_equal(engine.run({"x": x, "c": np.array(True)})["y"], 4 * x)
    np.testing.assert_array_equal(engine.run({"x": x, "c": np.array(False)})["y"], 2 * x * x)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"scales": np.ones(16, np.float32)}, "no weight named 'scales'\nThe nearest are 'scale'"),
        ({"scale": np.ones(15, np.float32)}, r"'scale' is float32\[15\], and the model has float32\[16\]"),
        ({"scale": np.ones(16)}, "'scale' is float64"),
        ({"rows": np.array([-1, 512])}, "structure depends on 'rows'"),
    ],
)
def test_a_bad_weight_changes_nothing(engine, bad, message):
    before = engine.run(FEEDS)["y"]
    with pytest.raises(tk.Error, match=message):
        engine.refit(changed("w")[0] | bad)
    np.testing.assert_array_equal(engine.run(FEEDS)["y"], before)


def test_a_model_of_another_structure_is_refused(engine):
    with pytest.raises(tk.Error, match="another structure"):
        engine.refit(model(NET.replace("Relu", "Tanh"), **OLD))


def test_a_plain_engine_is_not_refitted():
    with pytest.raises(tk.Error, match="not refittable"):
        tk.build(PROTO, "cpu").refit(changed("w")[0])


@pytest.mark.parametrize("target", TARGETS)
def test_weights_that_do_not_fit_fp16_change_nothing(target):
    engine, (new, edited) = tk.build(PROTO, target, "fp16", refittable=True), changed("w", "dense")
    before = engine.run(FEEDS)["y"]
    for factor in (1e8, 1e-8):
        with pytest.raises(tk.Error, match="keeps its old weights"):
            engine.refit(new | {"dense": new["dense"] * np.float32(factor)})
        np.testing.assert_array_equal(engine.run(FEEDS)["y"], before)
    engine.refit(new)
    assert error_of(engine, edited, FEEDS) < 2e-3


@pytest.mark.parametrize("target", TARGETS)
def test_an_int8_engine_needs_a_word_on_its_ranges(target):
    engine = tk.build(PROTO, target, "int8", data=DATA, layer_precisions={"*": "int8"}, refittable=True)
    new, edited = changed("w", "dense")
    with pytest.raises(tk.Error, match="keep_ranges"):
        engine.refit(new)
    engine.refit(new, keep_ranges=True)
    assert error_of(engine, edited, FEEDS) < 0.05
    larger = {"w": 50 * new["w"]}
    engine.refit(larger, data=DATA)
    assert error_of(engine, model(NET, **weights_of(edited) | larger), FEEDS) < 0.05
    assert "int8" in {setting.precision for setting in engine.precision_plan.layers.values()}


def test_a_run_sees_the_old_weights_or_the_new(engine):
    new, feeds = changed("w", "dense", "bias")[0], [random_feeds(PROTO, N=n) for n in (1, 2, 5)]
    versions, allowed = [new, {name: weights_of(PROTO)[name] for name in new}], [set() for _ in feeds]
    for weights in versions:
        engine.refit(weights)
        for results, each in zip(allowed, feeds):
            results.add(engine.run(each)["y"].tobytes())
    done = threading.Event()

    def refit():
        while not done.is_set():
            for weights in versions:
                engine.refit(weights)

    def run(number):
        return engine.run(feeds[number % 3])["y"].tobytes() in allowed[number % 3]

    with ThreadPoolExecutor(9) as pool:
        refitting = pool.submit(refit)
        try:
            assert all(pool.map(run, range(10_000)))
        finally:
            done.set()
        refitting.result()


def test_a_stripped_engine_takes_its_weights_from_the_model(engine, saved, tmp_path):
    engine.save(path := tmp_path / "e", strip=True)
    assert saved.stat().st_size - path.stat().st_size > weights_of(PROTO)["dense"].nbytes
    np.testing.assert_array_equal(tk.load(path, PROTO).run(FEEDS)["y"], engine.run(FEEDS)["y"])
    edited = changed(*CHANGEABLE)[1]
    assert_close(tk.load(path, edited).run(FEEDS), witness(edited, FEEDS))
    with pytest.raises(tk.Error, match="stripped"):
        tk.load(path)


def test_a_plain_stripped_engine_takes_only_its_own_weights(tmp_path):
    tk.build(PROTO, "cpu").save(path := tmp_path / "e", strip=True)
    assert_close(tk.load(path, PROTO).run(FEEDS), witness(PROTO, FEEDS))
    for name in ("w", "gain"):
        with pytest.raises(tk.Error, match=f"'{name}' is not what"):
            tk.load(path, changed(name)[1])


@pytest.mark.parametrize("file", ["new.npz", "new"])
def test_bfloat16_weights_from_numpys_files(file, tmp_path):
    new = np.array([3, -4, 5]).astype("bfloat16")
    proto = model("(bfloat16[3] x) => (y) { y = Mul(x, w) }", w=np.ones_like(new))
    np.savez(tmp_path / "new.npz", w=new)
    (tmp_path / "new").mkdir()
    np.save(tmp_path / "new" / "w.npy", new)
    engine = tk.build(proto, "cpu", refittable=True)
    engine.refit(tmp_path / file)
    assert engine.run({"x": np.ones_like(new)})["y"].tolist() == [3, -4, 5]
