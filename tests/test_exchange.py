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
