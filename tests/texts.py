"""A small model of token lists, and data sets for it in which a result shows which row it came from."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from support import model

import tensorkiln as tk

TABLE = np.random.default_rng(0).standard_normal((1000, 4)).astype(np.float32)
MODEL = model(
    "(int64[N,S] ids) => (tokens, mean) { tokens = Gather(table, ids) mean = ReduceMean<keepdims=0>(tokens, one) }",
    table=TABLE,
    one=np.array([1]),
)


def save_engine(path, target="cpu", **options):
    tk.build(MODEL, target, optimization_level=0, **options).save(path)
    return path


def texts(count):
    rng = np.random.default_rng(count)
    return [rng.integers(0, 1000, rng.integers(1, 6)).tolist() for _ in range(count)]


def save_texts(path, rows, **options):
    pq.write_table(pa.table({"note": ["unused"] * len(rows), "ids": rows}), path, **options)
    return path


def assert_right(result, ids):
    np.testing.assert_array_equal(result["tokens"], TABLE[ids])
    np.testing.assert_allclose(result["mean"], TABLE[ids].mean(0), atol=1e-6)


def assert_complete(folder, files, but=()):
    """`files` has the rows of each input file. Every one must be there once, in order, with its own result."""
    found = pq.read_table(folder).to_pylist()
    expected = [(name, n) for name, rows in files.items() for n in range(len(rows)) if (name, n) not in but]
    assert [(row["source_file"], row["source_row"]) for row in found] == expected
    for row in found:
        assert_right(row, files[row["source_file"]][row["source_row"]])


def failures(folder):
    lines = map(json.loads, (folder / "_failures.jsonl").read_text().splitlines())
    return {line["record"]: line["error"] for line in lines}
