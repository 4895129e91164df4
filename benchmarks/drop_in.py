"""Runs command lines of trtexec's and Polygraphy's users on the reference models, and checks how each ends.

python benchmarks/drop_in.py [--target cuda] [--folder DIR] [--jobs 7] [LINE ...]

The models are those of benchmarks/models.py. None of them is a detector or has an If, so ResNet-50 and MiniLM
stand in there. With several jobs the lines run at once, so the times that they print mean nothing.
"""

import argparse
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import models


class Line(NamedTuple):
    """`before` makes the files that `text` reads. It must end in `status`, and print all that is `expected`."""

    model: str
    text: str
    expected: tuple[str, ...]
    before: str = ""
    status: int = 0


LINES = {
    "layers": Line(
        "minilm",
        "run encoder.onnx --trt --onnxrt --trt-outputs mark all --onnx-outputs mark all --fail-fast",
        ("inner tensors, none failed", "[I] PASSED"),
    ),
    "search": Line(
        "minilm",
        "debug precision net.onnx --fp16 --tactic-sources cublas --check "
        "polygraphy run polygraphy_debug.engine --trt --load-outputs onnx_res.json --abs 1e-1",
        ("--tactic-sources has no effect", "[I] PASSED"),
        "run net.onnx --onnxrt --save-outputs onnx_res.json",
    ),
    "bisect": Line(
        "vit",
        "debug precision --mode bisect vit.onnx --int8 --verbose -p float32 --check "
        "tensorkiln run polygraphy_debug.engine --trt --load-outputs layerwise_golden.json --abs 0",
        ("fails with every layer in its highest precision", "For every tensor to pass, it would need"),
        "run vit.onnx --onnxrt --onnx-outputs mark all --save-outputs layerwise_golden.json",
        status=1,
    ),
    "verdict": Line("resnet50", "run detector.onnx --trt --onnxrt", ("[I] PASSED",)),
    "fold": Line("resnet50", "surgeon sanitize detector.onnx --fold-constants -o folded.onnx", ("wrote",)),
    "refit": Line(
        "resnet50",
        "bench --onnx=resnet50.onnx --saveEngine=resnet50_refit.plan --refit --timeRefit",
        ("Engine refitted in", "&&&& PASSED"),
    ),
    "profile": Line(
        "minilm",
        "bench --onnx=./script.onnx --verbose --dumpProfile --separateProfileRun --best",
        ("[V] fused", "=== Profile", "&&&& PASSED"),
    ),
}


def attempt(name, args):
    line = LINES[name]
    alias = re.search(r"\w+\.onnx", line.text)[0]
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, alias).symlink_to((args.folder / f"{args.model or line.model}.onnx").resolve())
        for text in filter(None, (line.before, line.text)):
            done = subprocess.run(
                [sys.executable, "-m", "tensorkiln", *shlex.split(text)],
                cwd=folder,
                env=os.environ | {"TENSORKILN_TARGET": args.target},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            if done.returncode:
                break
    is_right = done.returncode == line.status and all(each in done.stdout for each in line.expected)
    state = "as expected" if is_right else "NOT AS EXPECTED"
    tail = [f"    {each[:200]}" for each in done.stdout.splitlines()[-args.tail :]]
    heading = f"{name}: exit {done.returncode} in {time.perf_counter() - start:.1f} s, {state}"
    print("\n".join([heading, *tail]), flush=True)
    return is_right


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(LINES), metavar="LINE", help=", ".join(LINES))
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--folder", type=Path, default=models.FOLDER)
    parser.add_argument("--model", choices=models.NAMES, help="this one for every line")
    parser.add_argument("--jobs", type=int, default=max(1, (os.cpu_count() or 1) // 2))
    parser.add_argument("--tail", type=int, default=6, help="how many lines of each output to show")
    args = parser.parse_args()
    with ThreadPoolExecutor(args.jobs) as pool:
        sys.exit(not all(list(pool.map(lambda name: attempt(name, args), args.names))))


if __name__ == "__main__":
    main()
