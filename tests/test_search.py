"""debug precision, debug reduce, and the HTML report."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import error_of, model, random_feeds
from test_precision import CNN, cancelling, layers_of, samples

import tensorkiln as tk
from tensorkiln.accuracy.journal import Journal
from tensorkiln.accuracy.judges import VerdictJudge
from tensorkiln.cli.main import main
from tensorkiln.data.polygraphy import save_inputs
from tensorkiln.variants import Variants

FRAGILE, TIMES = cancelling(), Variants.times
SEARCH = ("debug", "precision", "m.onnx", "--target", "cpu", "--load-inputs", "x.json")


@pytest.fixture(autouse=True)
def in_a_folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Layers this small take the same time in every type, so their measured times would only be noise.
    monkeypatch.setattr(Variants, "times", lambda self, measured: TIMES(self, False))
    onnx.save(FRAGILE, "m.onnx")
    save_inputs(samples(FRAGILE, 9), "x.json")


def narrow(path, precision):
    return {name for name, found in layers_of(tk.load(path)).items() if found == precision}


def test_the_search_picks_a_subset_and_says_how_to_rebuild_it(command):
    printed = command(*SEARCH, "--int8", "--max-error", "0.05", "--report", "r.json")
    assert (
        narrow("m.engine", "int8") == {"sturdy", "last"}
        and "3 samples that the search did not use" in printed
    )
    curve = json.loads(Path("r.json").read_text())["curve"]
    assert sum(point["chosen"] for point in curve) == 1 and {point["passed"] for point in curve} == {
        True,
        False,
    }
    feeds = random_feeds(FRAGILE, N=4)
    before = tk.load("m.engine").run(feeds)["y"]
    Path("m.engine").unlink()
    command(*shlex.split(re.search("rebuild +tensorkiln (.*)", printed)[1]))
    np.testing.assert_array_equal(tk.load("m.engine").run(feeds)["y"], before)


def test_each_option_of_each_layer_is_timed(monkeypatch):
    found = []
    monkeypatch.setattr(Variants, "times", lambda *args: found.extend(TIMES(*args)) or found)
    tk.build(FRAGILE, "cpu", "auto", data=samples(FRAGILE))
    assert len(found) == 4 and all(0 < seconds < 1 for each in found for seconds in each)


def test_auto():
    engine = tk.build(FRAGILE, "cpu", "auto", data=samples(FRAGILE), max_error=0.05)
    assert (
        layers_of(engine)["last"] == "int8" and error_of(engine, FRAGILE, random_feeds(FRAGILE, N=16)) < 0.05
    )
    assert "int8" not in tk.build(FRAGILE, "cpu", "auto").precision_plan.shares


@pytest.mark.parametrize("mode", ["bisect", "linear"])
@pytest.mark.parametrize(("direction", "left"), [("forward", {"sturdy", "last"}), ("reverse", set())])
def test_polygraphys_prefixes(command, mode, direction, left):
    command(*SEARCH, "--int8", "--mode", mode, "--dir", direction, "-o", "e")
    assert narrow("e", "int8") == left


def test_a_budget_that_cannot_be_met_fails_with_the_best_reached(command):
    assert "best error reached" in command(*SEARCH, "--int8", "--layer-precisions", "fragile:int8", status=1)


def test_a_check_that_the_longest_prefix_fails_is_run_once(command):
    printed = command(*SEARCH, "--int8", "--mode", "bisect", "-o", "e", "--check", "false", status=1)
    assert "round 1" in printed and "round 2" not in printed and not narrow("e", "int8")


def test_the_users_metric(command):
    Path("f.py").write_text("def sign(found, expected):\n    return (found['y'] * expected['y'] < 0).mean()")
    command(*SEARCH, "--int8", "--metric", "f.py:sign", "--max-error", "0.9", "-o", "loose")
    command(*SEARCH, "--int8", "--metric", "top1", "--max-error", "0.1", "-o", "tight")
    assert "fragile" in narrow("loose", "int8") - narrow("tight", "int8")


def test_the_users_check(command):
    command("run", "m.onnx", "--onnxrt", "--load-inputs", "x.json", "--save-outputs", "g.json")
    check = ["--check", "polygraphy", "run", "polygraphy_debug.engine", "--trt", "--load-inputs", "x.json"]
    command(*SEARCH, "--bf16", "-o", "e", *check, "--load-outputs", "g.json", "--abs", "0.01")
    assert narrow("e", "bf16") == {"sturdy", "last"} and not Path("polygraphy_debug.engine").exists()
    command(
        "run",
        "m.onnx",
        "--onnxrt",
        "--input-shapes",
        "x:[4,64]",
        "--iters",
        "9",
        "--save-outputs",
        "other.json",
    )
    printed = command(*SEARCH, "--bf16", *check, "--load-outputs", "other.json", "--abs", "0", status=1)
    assert "would need --atol" in printed


def test_nothing_to_search(command):
    assert "debug blame m.onnx --fp16" in command(*SEARCH, "--fp16", "-p", "float16", status=1)


def test_an_interrupted_search_resumes(command, monkeypatch):
    calls, noise = [], VerdictJudge.noise

    def counted(*args):
        calls.append(None)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return noise(*args)

    monkeypatch.setattr(VerdictJudge, "noise", counted)
    command(*SEARCH, "--int8", status=130)
    assert "resumed" in command(*SEARCH, "--int8")
    resumed = len(calls) - 4
    assert "resumed" not in command(*SEARCH, "--int8")
    assert len(calls) - 4 - resumed == resumed + 3


def test_a_journal_survives_a_write_that_was_cut_short():
    journal = Journal(path := Path("journal"))
    assert [journal.remember(lambda n=n: n * n, "square", n) for n in (2, 3)] == [4, 9]
    path.write_bytes(path.read_bytes()[:-2])
    Journal(path).remember(lambda: 16, "square", 4)
    assert [Journal(path).get("square", n) for n in (2, 3, 4)] == [4, None, 16]


# Reduce


def chain(bad, length=300, at=296):
    steps = ["Sin(x{0})", "Mean(x{0}, x0)", "MatMul(x{0}, w)"]
    nodes = [f"x{n + 1} = {bad if n == at else steps[n % 3]}".format(n) for n in range(length)]
    weights = {"w": (8, 8), "huge": np.eye(8, dtype=np.float32) * 1e6}
    onnx.save(
        model(f"(float[4,8] x0) => (float[4,8] x{length}) {{ {' '.join(nodes)} }}", **weights), "long.onnx"
    )


REDUCE = ("debug", "reduce", "long.onnx", "--target", "cpu", "-o", "small.onnx")


def test_reduce_by_our_verdict(command):
    chain("MatMul(x{0}, huge)")
    flags = ["--layer-precisions", "*:fp16", "--max-error", "0.005"]
    assert "failure   a wrong answer" in command(*REDUCE, *flags)
    onnx.checker.check_model(small := onnx.load("small.onnx"))
    assert len(small.graph.node) <= 3 and "matmul296" in [node.name for node in small.graph.node]
    assert "FAILED" in command(
        "run", "small.onnx", "--target", "cpu", *flags, "--load-inputs", "small_inputs.npz", status=1
    )


@pytest.mark.parametrize(("bad", "mode"), [("Erf(x{0})", "bisect"), ("Erf(x{0})", "linear")])
def test_reduce_by_the_users_check(command, bad, mode):
    chain(bad, *([] if mode == "bisect" else [12, 5]))
    script = "import sys; sys.exit(b'Erf' in open('polygraphy_debug.onnx', 'rb').read())"
    command(*REDUCE, "--mode", mode, "--min-good", "good.onnx", "--check", sys.executable, "-c", script)
    assert [node.op_type for node in onnx.load("small.onnx").graph.node] == ["Erf"]
    assert len(onnx.load("good.onnx").graph.node) > 3 and not list(Path().glob("polygraphy_debug.*"))


def test_reduce_a_model_that_only_onnx_runtime_reads(command):
    chain("com.microsoft.Inverse(x{0})", 30, 12)
    proto = onnx.load("long.onnx")
    for tensor in (*proto.graph.input, *proto.graph.output):
        tensor.type.tensor_type.shape.dim[0].dim_value = 8
    onnx.save(proto, "long.onnx")
    script = "import sys; sys.exit(b'Inverse' in open('polygraphy_debug.onnx', 'rb').read())"
    command(*REDUCE, "--check", sys.executable, "-c", script)
    assert [node.op_type for node in onnx.load("small.onnx").graph.node] == ["Inverse"]


def test_a_model_that_passes_is_not_reduced(command):
    chain("Erf(x{0})", 12, 5)
    assert "does not fail" in command(*REDUCE, status=1) and not Path("small.onnx").exists()


# The page

EVIL = "</script><script>document.title='hacked'</script><img src=x onerror=\"document.title='hacked'\">"


@pytest.mark.slow
@pytest.mark.parametrize("words", [("run",), ("debug", "blame"), ("debug", "precision")])
def test_the_page_draws_in_a_browser_and_names_stay_text(words, tmp_path, capsys):
    if not (browser := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    proto = onnx.ModelProto.FromString(CNN.SerializeToString())
    proto.graph.node[0].name = proto.graph.node[0].output[0] = proto.graph.node[1].input[0] = EVIL
    onnx.save(proto, "cnn.onnx")
    main([*words, "cnn.onnx", "--target", "cpu", "--fp16", "--report", "r.html"])
    quiet = ["background-networking", "component-update", "sync", "gpu", "quic"]
    options = ["--headless", "--no-sandbox", "--no-first-run", f"--user-data-dir={tmp_path / 'profile'}"]
    options += [*(f"--disable-{name}" for name in quiet), "--virtual-time-budget=5000", "--dump-dom"]
    page = subprocess.run(
        [browser, *options, (tmp_path / "r.html").as_uri()], capture_output=True, text=True, timeout=120
    ).stdout
    body = page[: page.index('<script type="application/json"')]
    assert "<title>tensorkiln: cnn.onnx</title>" in body and ">PASSED<" in body
    assert "&lt;/script&gt;&lt;script&gt;" in body and "<img" not in body and "<script" not in body
    assert body.count('js-plotly-plot"') == 2 + (words[-1] == "precision") and "three (Conv)" in body
