"""`tensorkiln infer` on short texts through MiniLM: its throughput beside `bench`'s, and its memory.

    python benchmarks/infer.py MODEL.onnx [--rows 10000 100000] [--tokens 8] [--precision bf16]

The texts are seeded token ids of one length, so that `bench` can time the same shape. `bench` runs before and
after each count, as the speed of a shared machine drifts. The time of `infer` is that of its whole process.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

NAMES = ("input_ids", "attention_mask", "token_type_ids")
BATCH = 32
COMMAND = [sys.executable, "-m", "tensorkiln"]


def save_texts(path, rows, tokens):
    ids = np.random.default_rng(0).integers(1000, 30000, rows * tokens)
    values = (ids, np.ones_like(ids), np.zeros_like(ids))
    pq.write_table(pa.table([pa.FixedSizeListArray.from_arrays(x, tokens) for x in values], NAMES), path)
    return ids.reshape(rows, tokens)


def bench(engine, tokens):
    shapes = ",".join(f"{name}:{BATCH}x{tokens}" for name in NAMES)
    words = ["bench", f"--loadEngine={engine}", f"--shapes={shapes}", "--duration=4", "--target=cpu"]
    return BATCH * float(
        re.search(r"Throughput: ([\d.]+)", subprocess.check_output(COMMAND + words, text=True))[1]
    )


def infer(engine, inputs, output):
    """Seconds, and the peak of resident memory in MB."""
    start = time.perf_counter()
    child = subprocess.Popen([*COMMAND, "infer", engine, "--inputs", inputs, "-o", output, "-q"])
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0
    return time.perf_counter() - start, usage.ru_maxrss / 1000


def check_last_row(engine, output, ids):
    import tensorkiln as tk

    table, row = pq.read_table(max(output.glob("*.parquet"))), ids[-1:]
    assert table["source_row"][-1].as_py() == len(ids) - 1
    feeds = dict(zip(NAMES, (row, np.ones_like(row), np.zeros_like(row))))
    for name, expected in tk.load(engine).run(feeds).items():
        np.testing.assert_allclose(table[name][-1].as_py(), expected[0], atol=1e-5)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--tokens", type=int, default=8)
    parser.add_argument("--precision", default="fp32")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        engine = folder / "model.engine"
        flags = [f"--{args.precision}"] * (args.precision != "fp32")
        for bound, batch in (("min", 1), ("opt", BATCH), ("max", BATCH)):
            flags += [f"--trt-{bound}-shapes", *(f"{name}:[{batch},{args.tokens}]" for name in NAMES)]
        subprocess.run(
            [*COMMAND, "build", args.model, "-o", engine, "--target", "cpu", "-q", *flags], check=True
        )
        print("rows     seconds  rows/s  bench before, after  share  peak MB")
        for rows in args.rows:
            inputs, output = folder / f"{rows}.parquet", folder / str(rows)
            ids, before = save_texts(inputs, rows, args.tokens), bench(engine, args.tokens)
            seconds, peak = infer(engine, inputs, output)
            after, speed = bench(engine, args.tokens), rows / seconds
            share = speed / np.mean([before, after])
            print(
                f"{rows:<9}{seconds:<9.1f}{speed:<8.0f}{before:<7.0f}{after:<14.0f}{share:<7.0%}{peak:.0f}",
                flush=True,
            )
        # Last, as a child's peak memory counts what its parent held when it was started.
        check_last_row(engine, output, ids)


if __name__ == "__main__":
    main()
