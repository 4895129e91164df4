"""Scripts as they are written for TensorRT 8.6 and 10. Only the import and, on a CPU, the buffers differ."""

import gc
import json

import numpy as np
import onnx
import pytest
from support import assert_close, model, random_feeds, witness

import tensorkiln as tk
import tensorkiln.trt as trt
from tensorkiln.accuracy.measure import relative_error

EXPLICIT_BATCH = 1 << int(trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH)
CNN = """(float[n,8,12,12] x) => (float[n,10] y) {
    a = Conv<pads=[1,1,1,1]>(x, w1, b1) c = BatchNormalization(a, scale, shift, mean, variance) r = Relu(c)
    d = Conv(r, w2) p = GlobalAveragePool(d) f = Flatten(p) y = Gemm(f, w3) }"""
TEXT = """(int64[n,s] ids) => (float[n,s,8] y, int64[n,s] best) {
    e = Gather(table, ids) y = MatMul(e, w) best = ArgMax<axis=2, keepdims=0>(y) }"""


def cnn(**changed):
    norm = {"scale": (16,), "shift": (16,), "mean": (16,), "variance": np.full(16, 0.7, np.float32)}
    proto = model(CNN, w1=(16, 8, 3, 3), b1=(16,), **norm, w2=(32, 16, 3, 3), w3=(32, 10))
    for tensor in (tensor for tensor in proto.graph.initializer if tensor.name in changed):
        tensor.CopyFrom(onnx.numpy_helper.from_array(changed[tensor.name], tensor.name))
    return proto


def text_model():
    return model(TEXT, table=(50, 16), w=(16, 8))


class Host:
    stream, kept = 0, []

    def put(self, array):
        self.kept.append(copy := np.array(array))
        return copy.ctypes.data

    def get(self, address, shape, dtype):
        (held,) = (x for x in self.kept if x.ctypes.data == address)
        return (
            held.reshape(-1)
            .view(np.uint8)[: trt.volume(shape) * np.dtype(dtype).itemsize]
            .view(dtype)
            .reshape(shape)
            .copy()
        )


class Device:
    """With cuda-bindings, as in TensorRT's samples."""

    def __init__(self):
        from cuda.bindings import driver

        self.driver = driver
        driver.cuInit(0)
        driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(0)[1])
        self.stream = driver.cuStreamCreate(1)[1]

    def put(self, array):
        array, address = np.ascontiguousarray(array), self.driver.cuMemAlloc(max(array.nbytes, 1))[1]
        self.driver.cuMemcpyHtoD(address, array.ctypes.data, array.nbytes)
        self.driver.cuCtxSynchronize()
        return int(address)

    def get(self, address, shape, dtype):
        array = np.empty(shape, dtype)
        self.driver.cuMemcpyDtoHAsync(array.ctypes.data, address, array.nbytes, self.stream)
        self.driver.cuStreamSynchronize(self.stream)
        return array


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.device)])
def memory(request, monkeypatch):
    monkeypatch.setenv("TENSORKILN_TARGET", request.param)
    Host.kept.clear()
    return Host() if request.param == "cpu" else Device()


@pytest.fixture
def host(monkeypatch):
    monkeypatch.setenv("TENSORKILN_TARGET", "cpu")
    Host.kept.clear()
    return Host()


class Log(trt.ILogger):
    def __init__(self):
        trt.ILogger.__init__(self)
        self.text = ""

    def log(self, severity, msg):
        self.text += f"{severity.name}: {msg}\n"


def parsed(proto, *ranges, flags=()):
    log = Log()
    builder = trt.Builder(log)
    network, config = builder.create_network(EXPLICIT_BATCH), builder.create_builder_config()
    assert trt.OnnxParser(network, log).parse(proto.SerializeToString())
    for bounds in ranges:
        profile = builder.create_optimization_profile()
        profile.set_shape(network.get_input(0).name, *bounds)
        config.add_optimization_profile(profile)
    config.clear_flag(trt.BuilderFlag.TF32)
    for flag in flags:
        config.set_flag(flag)
    return builder, network, config, log


def loaded(builder, network, config, log):
    return trt.Runtime(log).deserialize_cuda_engine(builder.build_serialized_network(network, config))


def infer_10(context, memory, feeds):
    engine, outputs = context.engine, {}
    for name, x in feeds.items():
        assert context.set_input_shape(name, x.shape) and context.set_tensor_address(name, memory.put(x))
    assert context.infer_shapes() == []
    for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
        if engine.get_tensor_mode(name) == trt.TensorIOMode.OUTPUT:
            form = context.get_tensor_shape(name), trt.nptype(engine.get_tensor_dtype(name))
            outputs[name] = (memory.put(np.zeros(*form)), *form)
            context.set_tensor_address(name, outputs[name][0])
    assert context.execute_async_v3(stream_handle=memory.stream)
    return {name: memory.get(*place) for name, place in outputs.items()}


def infer_8(context, memory, feeds):
    engine, bindings, outputs = context.engine, [], {}
    for name, x in feeds.items():
        assert context.set_binding_shape(engine.get_binding_index(name), x.shape)
    for index, name in enumerate(engine):
        form = context.get_binding_shape(index), trt.nptype(engine.get_binding_dtype(name))
        is_input = engine.binding_is_input(name)
        bindings.append(memory.put(feeds[name].astype(form[1]) if is_input else np.zeros(*form)))
        outputs |= {} if is_input else {name: (bindings[-1], *form)}
    assert context.execute_async_v2(bindings=bindings, stream_handle=memory.stream)
    return {name: memory.get(*place) for name, place in outputs.items()}


class Calibrator(trt.IInt8EntropyCalibrator2):
    def __init__(self, memory, batches, path):
        trt.IInt8EntropyCalibrator2.__init__(self)
        self.memory, self.batches, self.path = memory, list(batches), path

    def get_batch_size(self):
        return 1

    def get_batch(self, names):
        return [self.memory.put(self.batches.pop())] if self.batches else None

    def read_calibration_cache(self):
        return self.path.read_bytes() if self.path.exists() else None

    def write_calibration_cache(self, cache):
        self.path.write_bytes(cache)


def test_a_script_for_8_6(memory, tmp_path):
    proto, logger = cnn(), trt.Logger(trt.Logger.WARNING)
    feeds, new = random_feeds(proto, n=4), np.full((32, 10), 0.25, np.float32)

    def build(batches):
        with trt.Builder(logger) as builder, builder.create_network(EXPLICIT_BATCH) as network:
            with builder.create_builder_config() as config, trt.OnnxParser(network, logger) as parser:
                config.max_workspace_size, builder.max_batch_size = 1 << 28, 1
                assert parser.parse(proto.SerializeToString()) and not network.has_implicit_batch_dimension
            network.get_input(0).shape = [4, 8, 12, 12]
            assert network.get_output(0).shape == (4, 10)
            if builder.platform_has_fast_fp16:
                config.set_flag(trt.BuilderFlag.FP16)
            config.flags |= 1 << int(trt.BuilderFlag.INT8) | 1 << int(trt.BuilderFlag.REFIT)
            config.int8_calibrator = Calibrator(memory, batches, tmp_path / "cache")
            return bytes(builder.build_engine(network, config).serialize())

    plan = build(random_feeds(proto, seed, n=4)["x"] for seed in range(1, 9))
    assert (tmp_path / "cache").read_text().startswith("TRT-") and "int8" in tk.load(
        plan
    ).precision_plan.shares
    with trt.Runtime(logger) as runtime, runtime.deserialize_cuda_engine(plan) as engine:
        context = engine.create_execution_context()
    first = infer_8(context, memory, feeds)["y"]
    assert relative_error(first, witness(proto, feeds)["y"]) < 0.05
    again = trt.Runtime(logger).deserialize_cuda_engine(build([])).create_execution_context()
    np.testing.assert_array_equal(infer_8(again, memory, feeds)["y"], first)

    refitter = trt.Refitter(engine, logger)
    assert ("gemm6", trt.WeightsRole.KERNEL) in zip(*refitter.get_all()) and refitter.get_missing() == (
        [],
        [],
    )
    assert refitter.set_weights("gemm6", trt.WeightsRole.KERNEL, new) and refitter.refit_cuda_engine()
    assert relative_error(infer_8(context, memory, feeds)["y"], witness(cnn(w3=new), feeds)["y"]) < 0.05


def test_a_script_for_10_that_refits(memory, tmp_path):
    proto, shapes = cnn(), [(n, 8, 12, 12) for n in (1, 2, 5)]
    builder, network, config, log = parsed(proto, shapes, flags=[trt.BuilderFlag.REFIT])
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, 1 << 30)
    (tmp_path / "plan").write_bytes(builder.build_serialized_network(network, config))
    runtime = trt.Runtime(log)
    engine = runtime.deserialize_cuda_engine((tmp_path / "plan").read_bytes())
    del runtime, builder, network, config
    gc.collect()
    assert (
        engine.get_tensor_shape("x") == (-1, 8, 12, 12) and engine.get_tensor_profile_shape("x", 0) == shapes
    )
    assert (
        engine.get_tensor_profile_shape("y", 0) == [(1, 10), (2, 10), (5, 10)]
        and engine.device_memory_size_v2 > 0
    )
    context, feeds = engine.create_execution_context(), random_feeds(proto, n=3)
    assert context.infer_shapes() == ["x"] and not context.set_input_shape("x", (6, 8, 12, 12))
    assert_close(infer_10(context, memory, feeds), witness(proto, feeds))

    rng, refitter = np.random.default_rng(1), trt.Refitter(engine, log)
    new = {
        name: rng.random(shape, np.float32) for name, shape in (("b1", 16), ("scale", 16), ("w3", (32, 10)))
    }
    assert refitter.set_named_weights("b1", trt.Weights(new["b1"]), trt.TensorLocation.HOST)
    assert refitter.set_named_weights("w3", new["w3"].ravel())
    on_device = trt.Weights(trt.float32, memory.put(new["scale"]), 16)
    assert refitter.set_named_weights("scale", on_device, trt.TensorLocation.DEVICE)
    for name in (f"tmp_weight_{n}" for n in range(4)):
        assert refitter.get_weights_prototype(name).size == -1
        assert (
            not refitter.set_named_weights(name, np.ones(1, np.float32))
            and f"no weight named '{name}'" in log.text
        )
    assert not refitter.set_named_weights("w3", new["w3"].T) and not refitter.set_named_weights(
        "b1", np.ones(16)
    )
    assert refitter.get_weights_prototype("w3").nbytes == 1280 and refitter.get_missing_weights() == []
    assert refitter.refit_cuda_engine_async(memory.stream)
    assert_close(infer_10(context, memory, feeds), witness(cnn(**new), feeds))

    onnx.save(cnn(w3=-new["w3"]), tmp_path / "tuned.onnx")
    parser = trt.OnnxParserRefitter(refitter, log)
    assert (
        not parser.refit_from_bytes(text_model().SerializeToString())
        and "structure" in parser.get_error(0).desc()
    )
    assert parser.refit_from_file(str(tmp_path / "tuned.onnx")) and refitter.set_named_weights(
        "b1", new["b1"]
    )
    assert refitter.refit_cuda_engine()
    del engine, refitter, parser
    assert_close(infer_10(context, memory, feeds), witness(cnn(w3=-new["w3"], b1=new["b1"]), feeds))


def test_a_script_for_10_that_calibrates(memory, tmp_path):
    builder, network, config, log = parsed(
        proto := cnn(), [(n, 8, 12, 12) for n in (1, 2, 5)], flags=[trt.BuilderFlag.INT8]
    )
    assert builder.build_serialized_network(network, config) is None and "need the ranges" in log.text
    config.set_calibration_profile(profile := builder.create_optimization_profile())
    profile.set_shape("x", *[(4, 8, 12, 12)] * 3)
    config.int8_calibrator = Calibrator(
        memory, (random_feeds(proto, s, n=4)["x"] for s in range(1, 9)), tmp_path / "c"
    )
    context, feeds = (
        loaded(builder, network, config, log).create_execution_context(),
        random_feeds(proto, n=5),
    )
    assert 1e-4 < relative_error(infer_10(context, memory, feeds)["y"], witness(proto, feeds)["y"]) < 0.05


def test_a_stripped_plan_runs_once_it_is_refitted(host):
    engine = loaded(*parsed(proto := cnn(), flags=[trt.BuilderFlag.STRIP_PLAN]))
    context, feeds = engine.create_execution_context(), random_feeds(proto, n=2)
    assert list(engine) == ["x", "y"] and not context.execute_async_v3(0)
    refitter = trt.Refitter(engine, Log())
    assert not refitter.refit_cuda_engine()
    assert (
        trt.OnnxParserRefitter(refitter, Log()).refit_from_bytes(proto.SerializeToString())
        and refitter.refit_cuda_engine()
    )
    assert_close(infer_10(context, host, feeds), witness(proto, feeds))


IDS = {"ids": np.array([[7, 0, 9, 49], [1, 2, 3, 4]])}


@pytest.mark.parametrize(("infer", "dtype"), [(infer_8, np.int32), (infer_10, np.int64)])
def test_int64_is_int32_in_the_binding_calls(memory, infer, dtype):
    context = loaded(*parsed(proto := text_model())).create_execution_context()
    expected = witness(proto, IDS)
    assert_close(infer(context, memory, IDS), expected | {"best": expected["best"].astype(dtype)})


@pytest.mark.parametrize(
    ("asks", "call", "dtype"),
    [
        (None, "execute_async_v2", np.int32),
        ("get_binding_dtype", "execute_v2", np.int32),
        ("get_tensor_dtype", "execute_v2", np.int64),
        ("get_tensor_dtype", "execute_async_v2", np.int64),
        ("get_tensor_dtype", "execute_async_v2", np.int32),
        (None, "execute_v2", None),
    ],
)
def test_buffers_are_read_in_the_type_that_the_script_has(host, asks, call, dtype):
    builder, network, config, log = parsed(proto := text_model())
    network.get_input(0).shape = (2, 4)
    engine = loaded(builder, network, config, log)
    for name in ("ids", "y", "best") if asks else ():
        getattr(engine, asks)(name)
    buffers = [host.put(x) for x in (IDS["ids"].astype(dtype), np.zeros(64, np.float32), np.zeros(8, dtype))]
    assert getattr(engine.create_execution_context(), call)(buffers, *[0] * ("async" in call)) == bool(dtype)
    if dtype:
        np.testing.assert_array_equal(host.get(buffers[2], (2, 4), dtype), witness(proto, IDS)["best"])
    else:
        assert "nothing shows which" in log.text


def test_a_number_too_large_for_a_binding_fails(host):
    parts = parsed(model("(int64[1] x) => (int64[1] y) { y = Mul(x, x) }"))
    buffers = [host.put(np.array([n], np.int32)) for n in (2**20, 0)]
    assert not loaded(*parts).create_execution_context().execute_async_v2(buffers, 0)
    assert "1099511627776, which does not fit" in parts[3].text


def test_each_profile_has_its_own_range(memory):
    ranges = [[(n, 8, 12, 12) for n in sizes] for sizes in ((1, 1, 2), (2, 4, 6))]
    engine = loaded(*parsed(proto := cnn(), *ranges))
    context, feeds = engine.create_execution_context(), random_feeds(proto, n=5)
    assert not context.set_input_shape("x", feeds["x"].shape) and context.set_optimization_profile_async(
        1, memory.stream
    )
    assert_close(infer_10(context, memory, feeds), witness(proto, feeds))
    assert engine.get_tensor_profile_shape("y", 1) == [(2, 10), (4, 10), (6, 10)]
    assert engine.num_bindings == 4 and engine.get_binding_index("y [profile 1]") == 3


def test_an_output_whose_size_depends_on_data(memory):
    class Allocator(trt.IOutputAllocator):
        def reallocate_output(self, tensor_name, address, size, alignment):
            self.address = memory.put(np.zeros(size, np.uint8))
            return self.address

        def notify_shape(self, tensor_name, shape):
            self.shape = shape

    parts = parsed(model("(float[5] x) => (int64[1,k] y) { y = NonZero(x) }"))
    context, allocator = loaded(*parts).create_execution_context(), Allocator()
    context.set_tensor_address("x", memory.put(np.array([0, 1, 0, 2, 3], np.float32)))
    context.set_tensor_address("y", room := memory.put(np.zeros(5, np.int64)))
    assert context.get_tensor_shape("y") == (1, -1)
    assert not context.execute_async_v3(memory.stream) and "may be too small" in parts[3].text
    assert context.get_max_output_size("y") == 40 and context.execute_async_v3(memory.stream)
    assert memory.get(room, context.get_tensor_shape("y"), np.int64).tolist() == [[1, 3, 4]]
    assert context.set_output_allocator("y", allocator) and context.execute_async_v3(memory.stream)
    assert memory.get(allocator.address, allocator.shape, np.int64).tolist() == [[1, 3, 4]]


def test_an_input_that_holds_a_shape(memory):
    engine = loaded(
        *parsed(proto := model("(float[1,3] x, int64[2] to) => (float[a,b] y) { y = Expand(x, to) }"))
    )
    assert engine.is_shape_inference_io("to") and not engine.is_shape_inference_io("x")
    context = engine.create_execution_context()
    for rows in (4, 2):
        feeds = {"x": np.ones((1, 3), np.float32), "to": np.array([rows, 3])}
        assert_close(infer_10(context, memory, feeds), witness(proto, feeds))


def test_precisions_and_ranges_fill_the_plan(host):
    flags = [trt.BuilderFlag.INT8, trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS]
    builder, network, config, _ = parsed(cnn(), flags=flags)
    convolutions = [layer for layer in network if layer.type == trt.LayerType.CONVOLUTION]
    for layer in network:
        layer.get_input(0).dynamic_range = (-5, 4)
        layer.precision = trt.int8
    convolutions[1].precision = trt.float16
    network[network.num_layers - 1].set_output_type(0, trt.float32)
    plan = tk.load(builder.build_serialized_network(network, config)).precision_plan
    assert [plan.layers[name].precision for name in ("conv0", "conv3", "gemm6")] == ["int8", "fp16", "fp32"]
    assert plan.calibration.layers["conv0"].clip == 5


def test_marked_outputs_types_the_inspector_and_the_profiler(memory):
    builder, network, config, log = parsed(proto := cnn())
    network.mark_output(network.get_layer(2).get_output(0))
    network.get_input(0).name, network.get_output(0).dtype = "image", trt.float16
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    engine, times = loaded(builder, network, config, log), {}
    context, feeds = engine.create_execution_context(), random_feeds(proto, n=1)
    context.profiler = type(
        "Recorder", (trt.IProfiler,), {"report_layer_time": lambda _, k, ms: times.update({k: ms})}
    )()
    found = infer_10(context, memory, {"image": feeds["x"]})
    assert found["r"].shape == (1, 16, 12, 12) and found["y"].dtype == np.float16
    assert relative_error(found["y"], witness(proto, feeds)["y"]) < 1e-3
    information = json.loads(
        engine.create_engine_inspector().get_engine_information(trt.LayerInformationFormat.JSON)
    )
    assert information["Bindings"] == ["image", "y", "r"] and len(information["Layers"]) == engine.num_layers
    assert {layer["Name"] for layer in information["Layers"]} == set(times) and min(times.values()) > 0


def test_timing_caches(host):
    builder, network, config, _ = parsed(cnn())
    assert config.set_timing_cache(config.create_timing_cache(b""), ignore_mismatch=False)
    builder.build_serialized_network(network, config)
    content = bytes(config.get_timing_cache().serialize())
    other = config.create_timing_cache(content.replace(b'"device": "', b'"device": "another '))
    assert json.loads(content)["contests"] and config.set_timing_cache(
        config.create_timing_cache(content), False
    )
    assert not config.get_timing_cache().combine(other, False)
    assert not config.set_timing_cache(other, False) and config.set_timing_cache(other, True)
    assert config.set_timing_cache(config.create_timing_cache(b"\x03\x00theirs"), False)
    builder.build_serialized_network(network, config)
    assert config.get_timing_cache().serialize() == b"\x03\x00theirs"


def test_mistakes_are_told_in_tensorrts_terms(host):
    builder, network, config, log = parsed(cnn(), flags=[trt.BuilderFlag.INT8])
    assert builder.build_serialized_network(network, config) is None and "config.int8_calibrator" in log.text
    config.clear_flag(trt.BuilderFlag.INT8)
    context, name = (
        loaded(builder, network, config, log).create_execution_context(),
        network.get_input(0).name,
    )
    assert context.get_max_output_size(name) == -1 and f"no output named '{name}'" in log.text
    with pytest.raises(tk.Error, match="Its inputs and outputs are"):
        context.get_tensor_shape("absent")


def test_what_is_not_supported_says_so(host):
    builder, network, config, log = parsed(cnn())
    for owner, name in (
        (config, "DLA_core"),
        (config, "algorithm_selector"),
        (builder, "fp16_mode"),
        (network[0], "kernel"),
    ):
        with pytest.raises(AttributeError, match=name):
            setattr(owner, name, 0)
    with pytest.raises(tk.Error, match="ONNX"):
        network.add_convolution_nd(network.get_input(0), 8, (3, 3), None)
    with pytest.raises(tk.Error, match="not supported"):
        config.set_flag(trt.BuilderFlag.SAFETY_SCOPE)
    parser = trt.OnnxParser(empty := builder.create_network(), log)
    assert not parser.parse(b"junk") and not parser.parse(
        model("(float[1] x) => (float[1] y) { y = acme.Odd(x) }").SerializeToString()
    )
    error = parser.get_error(1)
    assert (error.code(), error.node_name(), error.node_operator()) == (
        trt.ErrorCode.UNSUPPORTED_NODE,
        "odd0",
        "Odd",
    )
    assert builder.build_serialized_network(empty, config) is None
    assert (
        trt.Runtime(log).deserialize_cuda_engine(b"ftrt" + bytes(60)) is None and "TensorRT plan" in log.text
    )
