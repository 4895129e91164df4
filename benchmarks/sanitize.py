"""Times `surgeon sanitize --fold-constants` beside Polygraphy's, and counts the nodes that each leaves.

python benchmarks/sanitize.py minilm.onnx bert.onnx

Each time is that of a whole process, and the best of the turns. It exits 1 if our result has more nodes, takes
over half the time, or gives other outputs in ONNX Runtime.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

from tensorkiln.accuracy.measure import relative_error
from tensorkiln.accuracy.witness import Witness
from tensorkiln.data.generate import generate, sizes_to_check
from tensorkiln.frontend.importer import import_model
from tensorkiln.frontend.source import read_model


def sanitized(program, model, result):
    words = [Path(sys.executable).with_name(program), "surgeon", "sanitize", model, "--fold-constants"]
    start = time.perf_counter()
    subprocess.run([*words, "-o", result], check=True, capture_output=True)
    return time.perf_counter() - start


def difference(model, result):
    signature = import_model(read_model(model)).signature
    feeds = generate(signature, sizes_to_check(signature)[-1])
    before, after = (Witness(read_model(path)).run(feeds) for path in (model, result))
    return max(relative_error(after[name], y) for name, y in before.items())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--turns", type=int, default=2)
    args, is_met = parser.parse_args(), True
    for model in args.models:
        with tempfile.TemporaryDirectory() as folder:
            results = {program: Path(folder, f"{program}.onnx") for program in ("tensorkiln", "polygraphy")}
            turns = [[sanitized(p, model, path) for p, path in results.items()] for _ in range(args.turns)]
            our_time, their_time = np.min(turns, axis=0)
            before, ours, theirs = (len(onnx.load(path).graph.node) for path in (model, *results.values()))
            error = difference(model, results["tensorkiln"])
        print(
            f"{model}: {before} nodes; ours {ours} in {our_time:.2f} s; Polygraphy's {theirs} in "
            f"{their_time:.2f} s; {our_time / their_time:.2f} of its time; outputs differ by {error:.2g}",
            flush=True,
        )
        is_met &= ours <= theirs and our_time <= their_time / 2 and error <= 1e-5
    sys.exit(not is_met)


if __name__ == "__main__":
    main()
