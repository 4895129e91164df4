"""Times everything that users call, as a command and through the API, on models of several sizes.

    python benchmarks/everything.py [NAME ...] [--rows build blame ...] [--work DIR]

A NAME is digits, a model of benchmarks/models.py, or a number, for a chain of that many small nodes.

A command's figures are the wall time and peak memory of its whole process. An API's is the time of the call in a
new process that has imported tensorkiln. Each starts from the cache that one FP32 build of the model leaves.
With --work, that build and the other files are kept, so the table can be taken a few rows at a time.
"""

import os
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import models
import numpy as np
from scaling import deep_model

import tensorkiln as tk

DIGITS = Path(__file__).resolve().parent.parent / "examples/digits/digits.onnx"
SAMPLES, RECORDS = 16, 128
#: A process's peak memory counts what its parent held, so the parent is a small one.
TIMER = """import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=sys.stderr, check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e3)"""
#: The commands that make each file that a row reads.
MAKERS = {
    "model.engine": "build model.onnx -o model.engine --refittable",
    "golden.json": "run model.onnx --onnxrt --onnx-outputs mark all --load-inputs one.npz --save-outputs golden.json",
}


def once(call):
    return timeit.timeit(call, "gc.enable()", number=1)


def building(**options):
    return lambda: once(lambda: tk.build("model.onnx", **options))


def running():
    engine, feeds = tk.load("model.engine"), dict(np.load("one.npz"))
    return statistics.median(once(lambda: engine.run(feeds)) for _ in range(21))


def refitting():
    engine = tk.load("model.engine")
    return once(lambda: engine.refit("model.onnx"))


def predicting():
    records = [dict(np.load(path)) for path in sorted(Path("records").iterdir())]
    return once(lambda: tk.Predictor("model.engine").predict(records))


class Row(NamedTuple):
    """`api` returns the seconds that its call took."""

    command: str
    api: Callable[[], float] | None = None
    is_cold: bool = False


ROWS = {
    "import": Row("--version"),
    "cold build": Row("build model.onnx -o out/e", building(), is_cold=True),
    "build": Row("build model.onnx -o out/e", building()),
    "load": Row("inspect model model.engine", lambda: once(lambda: tk.load("model.engine"))),
    "run": Row("run model.engine --load-inputs one.npz", running),
    "verdict": Row("run model.onnx --load-inputs one.npz"),
    "calibrate": Row(
        "build model.onnx --int8 --max-error 10 --load-inputs samples -o out/e",
        building(precision="int8", data="samples", max_error=10),
    ),
    "blame": Row("debug blame model.onnx --bf16 --load-inputs one.npz"),
    "search": Row("debug precision model.onnx --int8 --max-error 0.03 --load-inputs samples -o out/e"),
    "refit": Row("refit model.engine model.onnx -o out/e", refitting),
    "sanitize": Row("surgeon sanitize model.onnx --fold-constants -o out/m.onnx"),
    "inspect": Row("inspect model model.onnx --show layers"),
    "save tensors": Row(MAKERS["golden.json"].replace("golden.json", "out/golden.json")),
    "compare tensors": Row("run model.onnx --trt --load-inputs one.npz --load-outputs golden.json"),
    "inspect tensors": Row("inspect data golden.json"),
    "infer": Row("infer model.engine --inputs records -o out/results", predicting),
}


def command(text):
    """Seconds, and the peak of resident memory in MB."""
    words = [sys.executable, "-c", TIMER, sys.executable, "-m", "tensorkiln", *shlex.split(text)]
    done = subprocess.run(words, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{text} failed:\n{done.stderr}")
    return map(float, done.stdout.split())


def api(row):
    assert tk.load
    return ROWS[row].api()


def sample(name, seed):
    if name == "digits":
        return {key: x[[seed % len(x)]] for key, x in np.load(DIGITS.with_suffix(".npz")).items()}
    if name.isdecimal():
        return {"image": np.random.default_rng(seed).standard_normal((4, 16), np.float32)}
    return models.sample_inputs(name, seed=seed)


def prepare(name, args):
    """Fills the current folder."""
    for folder, count in (("samples", SAMPLES), ("records", RECORDS)):
        Path(folder).mkdir()
        for seed in range(count):
            np.savez(f"{folder}/{seed:03}.npz", **sample(name, seed))
    shutil.copy("samples/000.npz", "one.npz")
    if name.isdecimal():
        Path("model.onnx").write_bytes(deep_model(int(name)).SerializeToString())
    else:
        Path("model.onnx").symlink_to(DIGITS if name == "digits" else models.path(name, args))
    os.environ["TENSORKILN_CACHE"] = "warm"
    for text in ("build model.onnx -o plain.engine", *MAKERS.values()):
        command(text)


def start_afresh(row):
    for folder in ("out", "cache"):
        shutil.rmtree(folder, ignore_errors=True)
    Path("out").mkdir()
    if not row.is_cold:
        shutil.copytree("warm", "cache")
    os.environ["TENSORKILN_CACHE"] = "cache"


def measure(row):
    start_afresh(ROWS[row])
    cell = "{:.2f} s, {:.0f} MB".format(*command(ROWS[row].command))
    if ROWS[row].api:
        start_afresh(ROWS[row])
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            seconds = process.submit(api, row).result()
        cell += f"; {seconds:.2f} s" if seconds >= 0.1 else f"; {1e3 * seconds:.2g} ms"
    return cell


def main():
    parser = models.parser(__doc__)
    parser.set_defaults(names=["digits", "mobilenetv2", "resnet50"])
    parser.add_argument(
        "--rows", nargs="*", choices=ROWS, default=list(ROWS), metavar="ROW", help=", ".join(ROWS)
    )
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--work", type=Path, help="a folder that is kept")
    args = parser.parse_args()
    os.environ["TENSORKILN_TARGET"] = args.target
    args.folder = args.folder and args.folder.resolve()
    with tempfile.TemporaryDirectory() as temporary:
        work = (args.work or Path(temporary)).resolve()
        for name in args.names:
            if not (work / name / list(MAKERS)[-1]).exists():
                shutil.rmtree(work / name, ignore_errors=True)
                (work / name).mkdir(parents=True)
                os.chdir(work / name)
                prepare(name, args)
        print(f"| | {' | '.join(args.names)} |\n{'|---' * (1 + len(args.names))}|")
        for row in args.rows:
            cells = []
            for name in args.names:
                os.chdir(work / name)
                cells.append(measure(row))
            print(f"| {row} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
