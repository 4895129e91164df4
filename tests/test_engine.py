"""Running, saving and loading engines."""

import gc
import os
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from cases import CASES
from support import assert_close, model, python, random_feeds, witness

import tensorkiln as tk

TARGETS = ["cpu", pytest.param("cuda", marks=pytest.mark.device)]
CASE = CASES["attention_lowest_mask"]


@pytest.fixture(scope="module", params=TARGETS)
def engine(request):
    return tk.build(CASE.proto, request.param)


def test_a_model_may_be_a_path_bytes_or_a_proto(tmp_path):
    proto, path = CASES["matmul_gelu"].proto, tmp_path / "a model.onnx"
    onnx.save(proto, path)
    feeds = random_feeds(proto, N=3)
    for source in (path, str(path), path.read_bytes(), proto):
        assert_close(tk.build(source, "cpu").run(feeds), witness(proto, feeds))


def test_a_loaded_engine_gives_the_same_bits(engine, tmp_path):
    engine.save(tmp_path / "model.plan")
    loaded = tk.load(tmp_path / "model.plan")
    assert loaded.program.plan == engine.program.plan
    for feeds in CASE.feeds():
        np.testing.assert_array_equal(loaded.run(feeds)["y"], engine.run(feeds)["y"])


def test_an_engine_survives_its_file_being_replaced(engine, tmp_path):
    engine.save(tmp_path / "e")
    loaded, feeds = tk.load(tmp_path / "e"), CASE.feeds()[0]
    tk.build(CASES["conv3x3"].proto, "cpu").save(tmp_path / "e")
    np.testing.assert_array_equal(loaded.run(feeds)["y"], engine.run(feeds)["y"])


def test_original_weights_are_left_in_the_file(tmp_path):
    proto = model("(float[2, 1100] x) => (y) { p = MatMul(x, w) y = Add(p, b) }", w=(1100, 2000), b=(2000,))
    built, feeds, path = tk.build(proto, "cpu"), random_feeds(proto), tmp_path / "e"
    built.save(path)
    tracemalloc.start()
    loaded, open_files = tk.load(path), len(os.listdir("/proc/self/fd"))
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 1.25 * path.stat().st_size

    with path.open("r+b") as original:
        path.unlink()
        assert loaded.serialize() == built.serialize()
        original.truncate(100)
    with pytest.raises(tk.Error, match="written over"):
        loaded.save(path)
    assert not path.exists()
    np.testing.assert_array_equal(loaded.run(feeds)["y"], built.run(feeds)["y"])
    loaded.close()
    gc.collect()
    assert len(os.listdir("/proc/self/fd")) == open_files - 1


def test_threads_that_must_share_cores_give_the_same_bits():
    layers = " ".join(f"m{n} = MatMul(x{n}, w) x{n + 1} = Tanh(m{n})" for n in range(8))
    proto = model(f"(float[256, 256] x0) => (x8) {{ {layers} }}", w=(256, 256))
    engine, cores = tk.build(proto, "cpu"), os.sched_getaffinity(0)
    crowded = tk.load(engine.serialize(), threads=2 * len(cores) + 1)
    feeds = [random_feeds(proto, seed) for seed in range(3)]
    expected = [engine.run(each)["x8"] for each in feeds]
    for number in range(300):
        np.testing.assert_array_equal(crowded.run(feeds[number % 3])["x8"], expected[number % 3])
    time.sleep(0.1)
    assert all(os.sched_getaffinity(int(thread)) == cores for thread in os.listdir("/proc/self/task"))


def test_loading_imports_no_compiler(engine, tmp_path):
    engine.save(tmp_path / "e")
    np.savez(tmp_path / "x.npz", **CASE.feeds()[0])
    code = """if True:
        import sys, numpy, tensorkiln
        tensorkiln.load(sys.argv[1]).run(numpy.load(sys.argv[2]))
        print(*sys.modules)"""
    imported = set(python(code, tmp_path / "e", tmp_path / "x.npz").split())
    assert "tensorkiln.runtime.file" in imported
    assert not imported & {
        "onnx",
        "onnx_ir",
        "onnxruntime",
        "triton",
        "torch",
        "scipy",
        "ml_dtypes",
        "tensorkiln.compiler",
    }


def test_awkward_arrays_just_work(engine):
    feeds = CASE.feeds()[0]
    x, expected = feeds["x"], engine.run(feeds)["y"]
    read_only = x.copy()
    read_only.flags.writeable = False
    unaligned = np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)
    for variant in (np.asfortranarray(x), x.repeat(2, 2)[..., ::2], read_only, unaligned, x.astype(">f4")):
        np.testing.assert_array_equal(engine.run(feeds | {"x": variant})["y"], expected)


def test_results_are_never_overwritten(engine):
    first = engine.run(CASE.feeds()[0])["y"]
    kept = first.copy()
    engine.run(random_feeds(CASE.proto, seed=9, B=2, S=19))
    np.testing.assert_array_equal(first, kept)


def test_an_input_that_is_changed_in_place_is_read_again(engine):
    feeds = CASE.feeds()[0]
    engine.run(feeds)
    feeds["x"] += 1
    assert_close(engine.run(feeds), witness(CASE.proto, feeds))


def test_threads_share_an_engine(engine):
    feeds = [random_feeds(CASE.proto, seed, B=1 + seed % 3, S=20 + seed) for seed in range(80)]
    expected = [engine.run(each)["y"] for each in feeds]
    with ThreadPoolExecutor(6) as threads:
        for found, want in zip(threads.map(engine.run, feeds * 5), expected * 5):
            np.testing.assert_array_equal(found["y"], want)


def test_other_threads_run_during_an_inference():
    engine = tk.build(model("(float[N,1024] x) => (y) { y = MatMul(x, w) }", w=(1024, 1024)), "cpu")
    (run,), marks = engine.trace({"x": np.ones((8192, 1024), np.float32)}), []
    context, interval = engine.context, sys.getswitchinterval()
    worker = threading.Thread(target=lambda: (context.time(*run, 1), marks.append("inference")))
    sys.setswitchinterval(60)  # Then this thread runs again only if the other gives up the GIL.
    try:
        worker.start()
        marks.append("other")
        worker.join()
    finally:
        sys.setswitchinterval(interval)
    assert marks == ["other", "inference"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_pool_keeps_to_the_allowance_sleeps_and_survives_fork(tmp_path):
    tk.build(model("(float[256,256] x) => (y) { y = MatMul(x, w) }", w=(256, 256)), "cpu").save(
        tmp_path / "e"
    )
    code = """if True:
        import os, sys, time, zlib, numpy, tensorkiln
        if sys.argv[2] == "pinned":
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        engine, threads = tensorkiln.load(sys.argv[1]), lambda: len(os.listdir("/proc/self/task"))
        run = lambda: zlib.crc32(engine.run({"x": numpy.eye(256, dtype="float32") + 1})["y"])
        first = run()
        time.sleep(0.2)
        start = time.process_time()
        time.sleep(0.3)
        assert time.process_time() - start < 0.1
        print(threads(), first, flush=True)
        if os.fork() == 0:
            os._exit(run() != first)
        assert os.wait()[1] == 0"""
    quiet = {"OPENBLAS_NUM_THREADS": "1"}
    pinned = python(code, tmp_path / "e", "pinned", **quiet).split()
    five = python(code, tmp_path / "e", "free", TENSORKILN_THREADS="5", **quiet).split()
    assert (pinned[0], five[0]) == ("1", "5")
    assert pinned[1] == five[1]


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_one_minilm_engine_serves_every_size(target, monkeypatch):
    from huggingface_hub import hf_hub_download

    names = ("input_ids", "attention_mask", "token_type_ids")
    shapes = dict.fromkeys(names, ((1, 1), (1, 128), (8, 256)))
    engine = tk.build("hf:Xenova/all-MiniLM-L6-v2/onnx/model.onnx", target, shapes=shapes)
    proto = onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    monkeypatch.setattr("tensorkiln.tuning.contest.Tuner.choose", None)  # Nothing may compile from here on.
    rng = np.random.default_rng(0)
    for shape in zip(range(1, 9), (1, 256, 37, 2, 129, 64, 100, 256)):
        mask = np.arange(shape[1]) < rng.integers(1, shape[1] + 1, (shape[0], 1))
        feeds = dict(
            zip(names, (rng.integers(0, 30522, shape), mask.astype(np.int64), np.zeros(shape, np.int64)))
        )
        assert_close(engine.run(feeds), witness(proto, feeds), 1e-4)


def test_a_new_process_loads_an_engine_with_narrow_types(tmp_path):
    tk.build(model("(float[2] x) => (y) { y = Cast<to=16>(x) }"), "cpu").save(tmp_path / "e")
    code = """if True:
        import sys, numpy, tensorkiln
        y = tensorkiln.load(sys.argv[1]).run({"x": numpy.float32([1.001, -3])})["y"]
        print(y.dtype, y.astype(float).tolist())"""
    assert python(code, tmp_path / "e") == "bfloat16 [1.0, -3.0]\n"


def test_ctrl_c_and_a_lack_of_memory_leave_the_engine_usable(tmp_path):
    proto = model("(float[N,256] x) => (y) { m = MatMul(x, w) y = MatMul(m, w) }", w=(256, 256))
    tk.build(proto, "cpu").save(tmp_path / "e")
    code = """if True:
        import resource, signal, sys, numpy, tensorkiln
        engine, x = tensorkiln.load(sys.argv[1]), numpy.ones((64, 256), "float32")
        first = engine.run({"x": x})["y"]
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for delay in range(1, 200):
            try:
                signal.setitimer(signal.ITIMER_REAL, delay * 7e-6)
                while True:
                    engine.run({"x": x})
            except KeyboardInterrupt:
                assert (engine.run({"x": x})["y"] == first).all()
        large = numpy.empty((2**20, 256), "float32")
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**28, resource.RLIM_INFINITY))
        try:
            engine.run({"x": large})
        except tensorkiln.Error as error:
            print(error)
        assert (engine.run({"x": x})["y"] == first).all()"""
    assert "out of memory" in python(code, tmp_path / "e")
