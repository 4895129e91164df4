"""The manual's examples run, its links lead somewhere, and its API reference is current."""

import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import manual
import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.cli.main import parser
from tensorkiln.frontend import registry
from tensorkiln.ir import host

#: The only reasons for which an example is not run. A `tensorkiln` command among them is still parsed.
NOT_RUN = {
    r"hf:": "it downloads a model",
    r"--target cuda|\.cuda\(\)": "it needs a GPU",
    r"--ray|tensorkiln serve|map_batches|serve\.run": "it starts Ray, as tests/test_ray.py does",
    r"--tensorkiln --trt": "it needs TensorRT",
    r"^(make test|pip |python benchmarks/)": "it is a job of its own",
}
#: These show a model that fails.
FAILS = r"debug blame .*(--against|_fp16\.onnx|\*:int8)|# still fails"
#: A block that starts so is quoted from the source.
QUOTED = ("@lowers", "@rewrites")
#: What must be printed as it is shown: the first word of a field, and the cause of an error.
LABELS = r"^(target|built|latency|data|witness|products|outputs|confirmed|wrote|rebuild| +[a-z]+:) "

BLOCKS = list(manual.blocks())
PYTHON = [block for block in BLOCKS if block.language == "python"]
SHELL = [block for block in BLOCKS if block.language in ("sh", "console")]


def why_not(text):
    return next((why for pattern, why in NOT_RUN.items() if re.search(pattern, text)), None)


def each_of(blocks):
    return pytest.mark.parametrize("block", blocks, ids=lambda block: block.place)


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    return folder, manual.write_files(folder)


@pytest.fixture
def names(prepared, tmp_path, monkeypatch):
    """In a new folder with the manual's files: the variables that its examples assume."""
    monkeypatch.chdir(shutil.copytree(prepared[0], tmp_path / "work"))
    monkeypatch.setenv("TENSORKILN_TARGET", "cpu")
    return {"tk": tk, "np": np, **prepared[1]}


def test_every_block_is_of_a_known_kind():
    assert {block.language for block in BLOCKS} <= {"python", "sh", "console", "json", "toml", "text", ""}
    assert not [b.place for b in BLOCKS if not b.language and re.search(r"^tensorkiln |\btk\.", b.text, re.M)]


@each_of([block for block in PYTHON if not block.text.startswith(QUOTED)])
def test_python(block, names, monkeypatch):
    code = compile(block.text, block.place, "exec")
    if why := why_not(block.text):
        pytest.skip(why)
    # An example may define operators.
    monkeypatch.setattr(registry, "_LOWERINGS", {name: dict(x) for name, x in registry._LOWERINGS.items()})
    monkeypatch.setattr(host, "CUSTOM", dict(host.CUSTOM))
    if "engine." in block.text and not re.search(r"engine = |as engine", block.text):
        names["engine"] = tk.build("model.onnx", precision="int8", data=names["samples"])
    exec(code, names)


@each_of([block for block in PYTHON if block.text.startswith(QUOTED)])
def test_quoted_source_is_the_source(block):
    def without_docstrings(text):
        return re.sub(r' +""".*?"""\n', "", text, flags=re.DOTALL)

    files = (manual.ROOT / "src").rglob("*.py")
    assert any(without_docstrings(block.text) in without_docstrings(file.read_text()) for file in files)


@each_of([block for block in BLOCKS if "precision plan" in block.text and block.language == "json"])
def test_precision_plans(block):
    assert tk.PrecisionPlan.parse(given := json.loads(block.text)).layers.keys() == given["layers"].keys()


def words_of(line):
    if line.startswith("make demo"):
        line = re.search(r"^demo:.*\n\t\$\(BIN\)/(.*)", (manual.ROOT / "Makefile").read_text(), re.M)[1]
    return shlex.split(line, comments=True)


@each_of([block for block in SHELL if not all(why_not(line) for line, _ in block.commands)])
def test_commands(block, names, command):
    if "'ids:" in block.text:
        shutil.copy(manual.TEXT_MODEL, "model.onnx")
    for line, shown in (each for each in block.commands if not why_not(each[0])):
        program, *words = words_of(line)
        if program == "polygraphy" and "--trt" not in words:
            done = subprocess.run([Path(sys.executable).with_name(program), *words], capture_output=True)
            assert done.returncode == 0, done.stdout
            continue
        # Our engine stands in for TensorRT's.
        assert program in ("tensorkiln", "polygraphy"), line
        if "debug reduce" in line:
            shutil.copy(manual.FAILING_MODEL, "model.onnx")
        words += ["--duration=0", "--warmUp=0"] * (words[0] == "bench")
        printed = command(*words, status=int(bool(re.search(FAILS, line))))
        assert "has no effect" not in printed, line
        assert set(re.findall(LABELS, shown, re.M)) <= set(re.findall(LABELS, printed, re.M)), printed


@pytest.mark.parametrize("line", [line for block in SHELL for line, _ in block.commands if why_not(line)])
def test_commands_that_are_not_run(line):
    program, *words = words_of(line)
    if program == "tensorkiln":
        parser(words).parse_args(words)
    pytest.skip(why_not(line))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", manual.FENCED.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", manual.PAGES, ids=lambda page: page.name)
def test_links_and_paths_lead_somewhere(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / path if path else page
        assert linked.exists() and (not anchor or anchor in anchors(linked)), f"{path}#{anchor}"
    paths = re.findall(r"(?<![\w/])(?:benchmarks|examples|tests|tools|src)/[\w/]+\.py", text)
    assert [path for path in paths if not (manual.ROOT / path).exists()] == []


def test_the_readme_lists_every_page():
    readme = manual.PAGES[0].read_text()
    assert [page.name for page in manual.PAGES[1:] if f"{page.name})" not in readme] == []


@pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")
def test_the_api_reference_is_current_and_whole():
    tool = runpy.run_path(str(manual.ROOT / "tools" / "api_page.py"))
    assert tool["PAGE"].read_text() == tool["page"](), "run python tools/api_page.py"
    assert {name.split(".")[1] for name in tool["PUBLIC"] if name.startswith("tk.")} == set(tk.__all__)
