"""`tensorkiln bench`: trtexec's lines, files, shapes and types."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import assert_close, model, random_feeds, witness

import tensorkiln as tk

MODEL = model(
    """(float[N,16] x, int64[N] ids) => (float[N,8] y, int64[N] twice) {
        [dense] h = MatMul(x, w) [bend] r = Relu(h) [head] y = MatMul(r, v) twice = Add(ids, ids)
    }""",
    w=(16, 32),
    v=(32, 8),
)
FEEDS = random_feeds(MODEL, N=3)
LOADED = ("--shapes=x:3x16", "--loadInputs=x:my x.bin,ids:ids.bin")
STATS = r"min = (\S+) ms, max = (\S+) ms, mean = (\S+) ms, median = (\S+) ms, percentile\(90%\) = (\S+) ms"
CUDA = pytest.param("cuda", marks=pytest.mark.device)


@pytest.fixture
def bench(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "my model.onnx")
    FEEDS["x"].tofile("my x.bin")
    FEEDS["ids"].tofile("ids.bin")

    def run(*flags, source="--onnx=my model.onnx", target="cpu", status=0):
        return command(
            "bench", source, f"--target={target}", "--duration=0", "--warmUp=0", *flags, status=status
        )

    return run


def exported(path):
    return json.loads(Path(path).read_text())


def exported_outputs(path):
    return {each["name"]: (each["dimensions"], each["values"]) for each in exported(path)}


@pytest.mark.parametrize(
    ("target", "flags"),
    [
        ("cpu", ()),
        ("cpu", ("--infStreams=2", "--idleTime=1", "--sleepTime=1")),
        *(
            pytest.param("cuda", flags, marks=pytest.mark.device)
            for flags in [
                (),
                ("--infStreams=2", "--threads"),
                ("--noCudaGraph", "--noSpinWait"),
                ("--noDataTransfers",),
            ]
        ),
    ],
)
def test_the_summary_agrees_with_the_exports(bench, target, flags):
    names = ("Times", "Profile", "Output", "Trace")
    exports = [f"--export{name}={name}.json" for name in names]
    printed = bench(*LOADED, "--noTF32", "--iterations=20", "--avgRuns=5", *exports, *flags, target=target)
    streams, times = 1 + ("--infStreams=2" in flags), exported("Times.json")
    assert len(times) == 20 * streams and f"Timing trace has {len(times)} queries" in printed
    assert printed.count("Average on 5 runs") == 4 * streams
    assert all(
        re.match(r"&&&& |\[\d\d/\d\d/\d{4}-\d\d:\d\d:\d\d\] \[[IW]\] ", x) for x in printed.splitlines()
    )
    summary = printed.partition("=== Performance summary ===")[2]
    assert re.findall(r"\[I\] ([\w ]+):", summary)[:8] == [
        *("Throughput", "Latency", "Enqueue Time", "H2D Latency", "GPU Compute Time", "D2H Latency"),
        *("Total Host Walltime", "Total GPU Compute Time"),
    ]
    spent = sorted(each["latencyMs"] for each in times)
    expected = [spent[0], spent[-1], np.mean(spent), np.median(spent), spent[-1 - len(spent) // 10]]
    assert list(map(float, re.search(rf"\] Latency: {STATS}", summary).groups())) == pytest.approx(
        expected, 1e-3
    )
    has_copies = target == "cuda" and "--noDataTransfers" not in flags
    for each in times:
        assert each["latencyMs"] == pytest.approx(each["h2dMs"] + each["computeMs"] + each["d2hMs"], abs=1e-5)
        assert each["startH2dMs"] <= each["startComputeMs"] < each["endComputeMs"] <= each["endD2hMs"]
        assert (each["h2dMs"] > 0, each["d2hMs"] > 0) == (has_copies, has_copies)

    count, *layers = exported("Profile.json")
    assert count == {"count": 10} and sum(each["percentage"] for each in layers) == pytest.approx(100)
    assert any("dense" in each["name"] and "bend" in each["name"] for each in layers)
    events = {each["name"] for each in exported("Trace.json")["traceEvents"] if each["ph"] == "X"}
    assert events >= {"Compute", *(each["name"] for each in layers)} and ("H2d" in events) == has_copies
    found, truth = exported_outputs("Output.json"), witness(MODEL, FEEDS)
    assert found["twice"] == ("3", truth["twice"].tolist()) and found["y"][0] == "3x8"
    assert_close({"y": np.float32(found["y"][1])}, {"y": truth["y"].ravel()})


def test_layer_information_and_raw_tensors(bench):
    flags = ("--exportLayerInfo=l.json", "--dumpLayerInfo", "--dumpRawBindingsToFile", "--dumpOutput")
    printed = bench(*LOADED, "--profilingVerbosity=detailed", *flags)
    information = exported("l.json")
    assert information["Bindings"] == ["x", "ids", "y", "twice"]
    (head,) = (each for each in information["Layers"] if "head" in each["Name"])
    assert head["Outputs"] == [
        {"Name": "y", "Dimensions": [3, 8], "Format/Datatype": "Row major linear FP32"}
    ]
    assert json.dumps(head) in printed and " ".join(map(str, 2 * FEEDS["ids"])) in printed
    assert Path("x.input.3.16.Float.raw").read_bytes() == FEEDS["x"].tobytes()
    assert Path("twice.output.3.Int64.raw").read_bytes() == (2 * FEEDS["ids"]).tobytes()


@pytest.mark.parametrize(
    ("algorithm", "loss"), [("l0", 1 / 24), ("l1", 0.5 / 24), ("l2", 0.25 / 24), ("lInf", 0.5), ("cos", None)]
)
def test_reference_outputs(bench, algorithm, loss):
    y = witness(MODEL, FEEDS)["y"].ravel()
    (wrong := y + np.float32(0.5) * (np.arange(24) == 7)).tofile("wrong.bin")
    y.tofile("right.bin")
    loss = loss or 1 - y @ wrong / np.linalg.norm(y) / np.linalg.norm(wrong)
    pairs = [
        *LOADED,
        "--loadRefOutputs=y:right.bin",
        "--refPair=1",
        LOADED[1],
        "--loadRefOutputs=y:wrong.bin",
    ]
    printed = bench(*pairs, f"--accuracyAlgorithm={algorithm}", f"--accuracyThreshold={0.9 * loss}", status=1)
    assert "&&&& FAILED" in printed and re.search("pair 0: .* is within", printed)
    assert float(re.search(r"pair 1: \w+ loss (\S+) exceeds", printed)[1]) == pytest.approx(loss, 1e-3)
    assert "not checked" not in bench(
        *pairs, f"--accuracyAlgorithm={algorithm}", f"--accuracyThreshold={1.1 * loss}"
    )


def test_raw_inputs_of_the_wrong_kind(bench):
    FEEDS["x"].astype(np.float64).tofile("my x.bin")
    assert "It looks like float64. Convert it with .astype(numpy.float32)" in bench(*LOADED, status=1)
    np.save("x.npy", FEEDS["x"])
    assert "It is an .npy file" in bench("--shapes=x:3x16", "--loadInputs=x:x.npy", status=1)
    assert "It lacks the batch axis" in bench("--shapes=x:16", status=1)


@pytest.mark.parametrize("target", ["cpu", CUDA])
def test_io_formats_change_the_engines_types(bench, target):
    formats = ("--inputIOFormats=fp16:chw,int32:chw", "--outputIOFormats=fp16:chw,int32:chw")
    bench(*formats, "--saveEngine=e.trt", "--skipInference", "--noTF32", target=target)
    narrow = {"x": FEEDS["x"].astype(np.float16), "ids": FEEDS["ids"].astype(np.int32)}
    truth = witness(MODEL, FEEDS | {"x": narrow["x"].astype(np.float32)})
    expected = {"y": truth["y"].astype(np.float16), "twice": truth["twice"].astype(np.int32)}
    assert_close(tk.load("e.trt").run(narrow), expected)
    with pytest.raises(tk.Error, match="does not fit int32"):
        tk.load("e.trt").run(narrow | {"ids": np.full(3, 2**31 - 1, np.int32)})


def test_io_formats_that_cannot_be(bench):
    assert "would change its numbers" in bench("--outputIOFormats=int8:chw", status=1)
    assert "has 3 entries, and the model has 2 inputs" in bench("--inputIOFormats=chw,chw,chw", status=1)


def test_profiles(bench):
    first = ("--profile=0", "--minShapes=x:1x16", "--optShapes=x:2x16", "--maxShapes=x:4x16")
    second = ("--profile=1", "--minShapes=x:8x16", "--optShapes=x:9x16", "--maxShapes=x:12x16")
    printed = bench(*first, *second, "--saveEngine=e.plan", "--dumpOptimizationProfile")
    assert "x:[2,16] ids:[2]" in printed and "x (profile 1): min=8x16, opt=9x16, max=12x16" in printed
    assert "x:[9,16] ids:[9]" in bench("--useProfile=1", source="--loadEngine=e.plan")
    assert "x:[11,16] ids:[11]" in bench("--useProfile=1", "--shapes=x:11x16", source="--loadEngine=e.plan")
    assert "x:[11,16] ids:[11]" in bench("--shapes=x:11x16", source="--loadEngine=e.plan")
    assert "no profile covers" in bench("--shapes=x:6x16,ids:6", source="--loadEngine=e.plan", status=1)
    assert "there is no profile 2" in bench("--useProfile=2", source="--loadEngine=e.plan", status=1)
    feeds = random_feeds(MODEL, N=10)
    assert_close(tk.load("e.plan").run(feeds), witness(MODEL, feeds))


def test_a_stripped_engine_takes_its_weights_from_the_model(bench):
    assert "'w' float32[16, 32]" in bench(
        "--stripAllWeights", "--dumpRefit", "--saveEngine=e.plan", "--buildOnly"
    )
    assert MODEL.graph.initializer[0].raw_data not in Path("e.plan").read_bytes()
    assert "stripped" in bench(source="--loadEngine=e.plan", status=1)
    bench(*LOADED, "--refitFromOnnx=my model.onnx", "--exportOutput=o.json", source="--loadEngine=e.plan")
    assert_close(
        {"y": np.float32(exported_outputs("o.json")["y"][1])}, {"y": witness(MODEL, FEEDS)["y"].ravel()}
    )


@pytest.mark.parametrize(
    ("constraints", "precision"), [("obey", "fp32"), ("prefer", "fp32"), ("none", "fp16")]
)
@pytest.mark.parametrize("flag", ["--layerPrecisions", "--layerOutputTypes"])
def test_layer_precisions(bench, flag, constraints, precision):
    bench(
        "--fp16", f"{flag}=he*:fp32", f"--precisionConstraints={constraints}", "--saveEngine=e", "--buildOnly"
    )
    layers = tk.load("e").precision_plan.layers
    assert (layers["dense"].precision, layers["head"].precision) == ("fp16", precision)


def test_the_timing_cache_spares_another_machine_the_contest(bench, tmp_path, monkeypatch):
    onnx.save(model("(float[64,96] x) => (y) { y = MatMul(x, w) }", w=(96, 192)), "my model.onnx")

    def were_timed(machine, *flags):
        monkeypatch.setenv("TENSORKILN_CACHE", str(tmp_path / machine))
        printed = bench("--timingCacheFile=t.cache", "--skipInference", "--verbose", *flags)
        return {"in an earlier build" not in line for line in printed.splitlines() if "tactic for" in line}

    assert were_timed("first") == {True}
    content = exported("t.cache")
    Path("t.cache").write_bytes(Path("t.cache").read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert were_timed("second") == {False} and exported("t.cache") == content
    assert were_timed("first", "--noBuilderCache") == {True}


def test_tensorrts_timing_cache_is_never_overwritten(bench, command):
    Path("t.cache").write_bytes(theirs := np.random.default_rng(0).bytes(4096))
    printed = bench("--timingCacheFile=t.cache", "--skipInference")
    assert printed.count("t.cache is another program's") == 1
    command("build", "my model.onnx", "--target=cpu", "-o", "e", "--save-timing-cache", "t.cache")
    tk.build(MODEL, "cpu", timing_cache="t.cache")
    assert Path("t.cache").read_bytes() == theirs and exported("t.cache.tensorkiln")["contests"]


def test_a_calibration_cache_from_windows(bench):
    scales = {"x": 4 / 127, "r": 3 / 127}
    lines = [f"{name}: {np.array(scale, '>f4').tobytes().hex()} " for name, scale in scales.items()]
    Path("my calib").write_bytes(
        "\r\n".join(["TRT-8XXX-EntropyCalibration2", *lines, ""]).encode("utf-8-sig")
    )
    bench("--int8", "--calib=my calib", "--saveEngine=e", "--skipInference")
    plan = tk.load("e").precision_plan
    assert {name: seen.clip for name, seen in plan.calibration.layers.items()} == pytest.approx(
        {"dense": 4, "head": 3}
    )
    assert "no such file" in bench("--int8", "--calib=absent", status=1)


def test_an_export_never_replaces_an_input(bench):
    assert "it is an input" in bench(*LOADED, "--exportTimes=ids.bin", status=1)
    assert Path("ids.bin").read_bytes() == FEEDS["ids"].tobytes()
