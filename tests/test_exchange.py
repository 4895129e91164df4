"""Arrays of other libraries, the caller's buffers and streams, and the end of an engine's life."""

import gc
import weakref

import numpy as np
import pytest
from support import assert_close, model, random_feeds, witness

import tensorkiln as tk

PROTO = model("(float[N, 64] x) => (float[N, 64] y) { m = MatMul(x, w) y = Relu(m) }", w=(64, 64))
FEEDS = random_feeds(PROTO, N=3)
EXPECTED = witness(PROTO, FEEDS)


class Foreign:
    """An array that is known only through DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.device)])
def engine(request):
    return tk.build(PROTO, request.param)


def test_dlpack_arrays_are_read_and_written(engine):
    y = np.empty((3, 64), np.float32)
    buffer = Foreign(y)
    assert engine.run({"x": Foreign(FEEDS["x"])}, {"y": buffer})["y"] is buffer
    assert_close({"y": y}, EXPECTED)


def test_a_buffer_may_be_strided_or_be_the_input(engine):
    x = FEEDS["x"].copy()
    for y in (np.empty((64, 3), np.float32).T, x):
        engine.run({"x": x}, {"y": y})
        assert_close({"y": y}, EXPECTED)


def test_a_buffer_of_the_wrong_shape_is_left_alone(engine):
    y = np.zeros((2, 64), np.float32)
    with pytest.raises(tk.Error, match=r"is float32\[2, ?64\]"):
        engine.run(FEEDS, {"y": y})
    assert not y.any()


def test_closing_frees_the_engine(engine, tmp_path):
    engine.save(tmp_path / "e")
    with tk.load(tmp_path / "e", threads=1) as loaded:
        assert_close(loaded.run(FEEDS), EXPECTED)
        parts = weakref.ref(loaded.context), weakref.ref(loaded.version.executor)
        gc.disable()
    alive = [part() for part in parts]
    gc.enable()
    assert alive == [None, None]
    with pytest.raises(tk.Error, match="closed"):
        loaded.run(FEEDS)


@pytest.mark.device
def test_pytorchs_tensors_stay_on_the_gpu_and_on_their_stream():
    torch = pytest.importorskip("torch")
    engine, stream = tk.build(PROTO, "cuda", refittable=True), torch.cuda.Stream()
    x, earlier = torch.from_numpy(FEEDS["x"]).cuda(), []
    torch.cuda.synchronize()
    for given in (None, stream):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**8)
            doubled, y = 2 * x, torch.empty_like(x)
            earlier.append(torch.from_dlpack(engine.run({"x": doubled}, stream=given)["y"]))
            engine.run({"x": x}, {"y": y}, given)
        assert_close({"y": y.cpu().numpy()}, EXPECTED)
    for result in earlier:
        assert result.is_cuda
        assert_close({"y": result.cpu().numpy() / 2}, EXPECTED)
    weight = torch.eye(64, device="cuda")
    engine.refit({"w": weight})
    weight.zero_()
    np.testing.assert_array_equal(engine.run(FEEDS)["y"], np.maximum(FEEDS["x"], 0))


@pytest.mark.device
def test_a_repeated_call_sees_new_contents_weights_and_bad_indices():
    torch = pytest.importorskip("torch")
    proto = model("(int64[3] ids) => (float[3,4] y) { y = Gather(table, ids) }", table=(5, 4))
    engine, table = tk.build(proto, "cuda", refittable=True), np.arange(20, dtype=np.float32).reshape(5, 4)
    ids, y = torch.zeros(3, dtype=torch.int64, device="cuda"), torch.empty(3, 4, device="cuda")
    engine.run({"ids": ids}, {"y": y})
    engine.refit({"table": table})
    for row in (1, 4, 2):
        assert engine.run({"ids": ids.fill_(row)}, {"y": y})["y"] is y
        np.testing.assert_array_equal(y.cpu(), table[[row] * 3])
    fresh = [engine.run({"ids": ids.fill_(row)})["y"] for row in (1, 4, 2, 0, 3)]
    assert [np.asarray(each)[0, 0] for each in fresh] == [4, 16, 8, 0, 12]
    with pytest.raises(tk.Error, match="index 5 is out of range"):
        engine.run({"ids": ids.fill_(5)}, {"y": y})
    with pytest.raises(tk.Error, match="float32"):
        engine.run({"ids": ids.fill_(0)}, {"y": y.view(torch.int32)})


@pytest.mark.device
def test_large_inputs_are_sent_in_pieces():
    proto = model("(float[n] a, float[1] b, float[n] c) => (float[n] y) { s = Add(a, b) y = Sub(s, c) }")
    engine = tk.build(proto, "cuda")
    for size in (2**17 - 1, 2**17, 2**20 + 3):
        feeds = random_feeds(proto, n=size)
        np.testing.assert_array_equal(engine.run(feeds)["y"], feeds["a"] + feeds["b"] - feeds["c"])
