"""`tensorkiln infer` on one machine."""

import os
import signal
import socket
import subprocess
import sys
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import assert_close, model, python
from texts import TABLE, assert_complete, assert_right, failures, save_engine, save_texts, texts

import tensorkiln as tk
from tensorkiln.inference import columns, worker
from tensorkiln.inference.job import Model, plan


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    return save_engine(tmp_path_factory.mktemp("engine") / "e", refittable=True)


@pytest.fixture
def inputs(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def infer(command, engine, inputs, out):
    def run(*flags, engine=engine, output=out, status=0):
        return command(
            "infer", engine, "--inputs", inputs, "-o", output, "--part-size", 16, *flags, status=status
        )

    return run


def test_parquet_rows_keep_their_file_and_number(infer, inputs, out):
    files = {"a.parquet": texts(50), "empty.parquet": [], "sub/b.parquet": texts(41)}
    (inputs / "sub").mkdir()
    save_texts(inputs / "a.parquet", files["a.parquet"], row_group_size=7)
    save_texts(inputs / "empty.parquet", pa.array([], pa.list_(pa.int64())))
    save_texts(inputs / "sub/b.parquet", pa.array(files["sub/b.parquet"], pa.large_list(pa.int16())))
    (inputs / "_SUCCESS").touch()
    (inputs / "sub/loop").symlink_to(inputs)
    assert "91 results" in infer()
    assert_complete(out, files)
    assert failures(out) == {}


@pytest.mark.parametrize(("cores", "threads", "lanes"), [(3, None, 3), (3, 3, 1), (4, None, 1), (1, None, 1)])
def test_lanes_keep_the_rows_in_order(engine, inputs, out, monkeypatch, cores, threads, lanes):
    monkeypatch.setenv("TENSORKILN_THREADS", str(cores))
    monkeypatch.setattr(worker, "WINDOW_BYTES", 500)
    save_texts(inputs / "a.parquet", rows := texts(200))
    job, parts = plan(Model(engine, threads=threads), inputs, out, 16)
    assert worker.lanes_for(job, len(parts)) == lanes
    with job.ledger.claimed():
        assert list(worker.Worker(job, lanes).run(parts)) == parts
    assert_complete(out, {"a.parquet": rows})


def test_host_operators_are_called_from_one_thread(inputs, out, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORKILN_THREADS", "2")
    tk.build(model("(int64[N,S] ids) => (y) { y = Unique(ids) }"), "cpu").save(tmp_path / "e")
    save_texts(inputs / "a.parquet", texts(3))
    assert worker.lanes_for(plan(Model(tmp_path / "e"), inputs, out, 16)[0], 100) == 1


def test_a_second_job_batches_without_the_compiler(infer, engine, inputs, tmp_path):
    save_texts(inputs / "a.parquet", rows := texts(20))
    infer()
    code = "import sys; from tensorkiln.cli.main import main; main(sys.argv[1:]); print(*sys.modules)"
    printed = python(code, "infer", engine, "--inputs", inputs, "-o", tmp_path / "again")
    assert "of records with equal shapes" in printed and {"onnx", "ml_dtypes"}.isdisjoint(printed.split())
    assert_complete(tmp_path / "again", {"a.parquet": rows})


def test_parts_can_be_read_in_any_order(engine, inputs, out, monkeypatch):
    monkeypatch.setattr("tensorkiln.inference.parquet._VALUES_AT_ONCE", 20)
    save_texts(inputs / "a.parquet", rows := texts(100), row_group_size=45)
    job, parts = plan(Model(engine), inputs, out, 10)
    reader = job.format()
    for number in (3, 4, 8, 0, 2, 9, 9, 1):
        assert [x["ids"].tolist() for x in reader.read(parts[number])] == rows[10 * number :][:10]


def test_bad_rows_and_files_are_named_and_the_rest_go_on(infer, inputs, out):
    rows = texts(40)
    rows[0], rows[17], rows[39] = None, [1, None], [5, 1000]
    save_texts(inputs / "a.parquet", rows)
    (inputs / "b.parquet").write_bytes(b"PAR1 cut short")
    save_texts(inputs / "c.parquet", ["words"])
    printed = infer(status=1)
    assert_complete(out, {"a.parquet": rows}, but={("a.parquet", n) for n in (0, 17, 39)})
    causes = {
        "a.parquet row 0": "holds a null",
        "a.parquet row 17": "holds a null",
        "a.parquet row 39": "index 1000 is out of range",
        "b.parquet": "as Parquet",
        "c.parquet": "has type string",
    }
    assert list(failures(out)) == list(causes)
    for record, cause in causes.items():
        assert f"bad record: {record}: " in printed and cause in failures(out)[record]
    assert "ran       0 records" in (again := infer(status=1)) and "5 of 42 records failed" in again
    assert "ran       42 records" in infer("--retry-failed", status=1)


def test_a_damaged_row_group_costs_only_its_own_rows(infer, inputs, out):
    path = save_texts(inputs / "a.parquet", rows := texts(30), row_group_size=10, write_page_checksum=True)
    column, content = pq.read_metadata(path).row_group(1).column(1), bytearray(path.read_bytes())
    content[column.dictionary_page_offset + column.total_compressed_size - 1] ^= 1
    path.write_bytes(content)
    assert "row group 1 is damaged" in infer(status=1)
    assert_complete(out, {"a.parquet": rows}, but={("a.parquet", n) for n in range(10, 20)})


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_each_array_file_gives_one_of_the_same_name(infer, inputs, out, tmp_path):
    rows = texts(20)
    for number, ids in enumerate(rows):
        np.savez(inputs / f"{number}.npz", ids=ids, label=number)
    np.save(inputs / "pair.npy", [[1, 2], [3, 4]])
    np.save(inputs / "pickled.npy", np.array([Trap(tmp_path / "sprung")]))
    (inputs / "cut.npz").write_bytes((inputs / "0.npz").read_bytes()[:99])
    (inputs / "\x1b[31m.npy").touch()
    assert "\x1b" not in infer(status=1)
    assert set(failures(out)) == {"pickled.npy", "cut.npz", "\x1b[31m.npy"}
    assert not (tmp_path / "sprung").exists() and len(list(out.glob("*.npz"))) == 21
    for number, ids in enumerate(rows):
        assert_right(np.load(out / f"{number}.npz"), ids)
    np.testing.assert_array_equal(np.load(out / "pair.npz")["tokens"], TABLE[[[1, 2], [3, 4]]])
    np.save(inputs / "0.npy", [1])
    assert "would have their result in 0.npz" in infer(status=1)


def test_tensor_columns_and_narrow_outputs(infer, inputs, out, tmp_path):
    proto = model("(float[N,2,3,4] x) => (bfloat16[N,2,3,4] y) { y = Cast<to=16>(x) }")
    tk.build(proto, "cpu", optimization_level=0).save(tmp_path / "e")
    x = np.random.default_rng(0).standard_normal((3, 2, 3, 4)).astype(np.float32)
    channels_last = x.transpose(0, 2, 3, 1).reshape(3, -1)
    permuted = pa.ExtensionArray.from_storage(
        pa.fixed_shape_tensor(pa.float32(), [3, 4, 2], permutation=[2, 0, 1]),
        pa.array(channels_last.tolist(), pa.list_(pa.float32(), 24)),
    )
    for name, column in zip("abc", (x.tolist(), pa.FixedShapeTensorArray.from_numpy_ndarray(x), permuted)):
        pq.write_table(pa.table({"x": column}), inputs / f"{name}.parquet")
    infer(engine=tmp_path / "e")
    assert pq.read_table(out)["y"].to_pylist() == x.astype(ml_dtypes.bfloat16).astype(float).tolist() * 3


def test_a_ragged_row_is_not_taken_for_a_rectangle():
    good, ragged, other = columns.rows_of(pa.array([[[1, 2], [3, 4]], [[1], [2, 3, 4]], [[5]]]), "x")
    assert (good.tolist(), other.tolist()) == ([[1, 2], [3, 4]], [[5]]) and "not rectangular" in str(ragged)


#: Runs the command in a child for each count, which is killed just before or after that many renames.
KILLING = """
import itertools, os, pathlib, signal, sys
from tensorkiln.cli import infer, main
from tensorkiln.frontend import constants, importer
from tensorkiln.inference import parquet
replace = pathlib.Path.replace
for moment in range(int(sys.argv[1])):
    if not os.fork():
        moments = itertools.count()
        def pause():
            if next(moments) == moment:
                os.kill(os.getpid(), signal.SIGKILL)
        pathlib.Path.replace = lambda *paths: (pause(), replace(*paths), pause())
        os._exit(main.main([*sys.argv[2:-1], f"{sys.argv[-1]}{moment}", "-q"]))
    print(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_a_kill_at_any_step_loses_and_doubles_no_row(infer, engine, inputs, out):
    save_texts(inputs / "a.parquet", rows := texts(40))
    moments = 2 * (1 + 2 * 3 + 1)  # The job, three parts with their receipts, and the list of failures.
    words = [moments + 1, "infer", engine, "--inputs", inputs, "--part-size", 16, "-o", out]
    ended = subprocess.run(
        [sys.executable, "-c", KILLING, *map(str, words)], capture_output=True, timeout=120
    )
    assert list(map(int, ended.stdout.split())) == [-signal.SIGKILL] * moments + [0]
    repeated = set()
    for folder in (out.with_name(f"out{moment}") for moment in range(moments)):
        repeated.add(infer(output=folder).partition("ran       ")[2].split()[0])
        assert_complete(folder, {"a.parquet": rows})
        assert not list(folder.rglob("*.partial"))
    assert repeated == {"40", "24", "8", "0"}


def test_a_deleted_part_is_made_again(infer, inputs, out):
    save_texts(inputs / "a.parquet", rows := texts(40))
    infer()
    (out / "part-00000001.parquet").unlink()
    assert "ran       16 records" in infer()
    assert_complete(out, {"a.parquet": rows})


def test_a_resume_of_another_job_is_refused(infer, engine, inputs, out, tmp_path):
    path = save_texts(inputs / "a.parquet", rows := texts(20), compression="none")
    infer()
    np.savez(tmp_path / "new.npz", table=TABLE + 1)
    tk.load(engine, tmp_path / "new.npz").save(tmp_path / "refitted")
    assert "begun with another engine" in infer(engine=tmp_path / "refitted", status=1)
    assert "or other weights" in infer("--weights", tmp_path / "new.npz", status=1)
    assert "another --part-size" in infer("--part-size", 5, status=1)
    before = path.stat()
    save_texts(path, rows[::-1], compression="none")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "begun with other inputs" in infer(status=1)
    assert_complete(out, {"a.parquet": rows})


def test_files_that_change_during_a_run_stop_it(engine, inputs, out):
    save_texts(inputs / "a.parquet", texts(20))
    job, parts = plan(Model(engine), inputs, out, 16)
    save_texts(inputs / "a.parquet", texts(21))
    with job.ledger.claimed(), pytest.raises(tk.Error, match="has changed since the run began"):
        list(worker.Worker(job).run(parts))
    assert not list(out.glob("*.parquet"))


def test_nothing_is_written_among_other_files_or_beside_another_run(infer, engine, inputs, out, tmp_path):
    assert "has no .npz, .npy or .parquet files" in infer(status=1)
    pq.write_table(pa.table({"text": [[1]]}), inputs / "a.parquet")
    assert "needs one column 'ids', and has 'text'" in infer(status=1) and not out.exists()
    save_texts(inputs / "a.parquet", texts(3))
    assert "holds the inputs" in infer(output=inputs, status=1)
    assert "not from this job" in infer(output=tmp_path, status=1)
    with plan(Model(engine), inputs, out, 16)[0].ledger.claimed():
        assert "another run is writing" in infer(status=1)
    infer(output=inputs / "results")
    assert "3 were done before" in infer(output=inputs / "results")


def test_memory_does_not_grow_with_the_rows_or_with_large_results(inputs, out, tmp_path, monkeypatch):
    monkeypatch.setattr(worker, "WINDOW_BYTES", 2**20)
    proto = model("(float[N,1] x) => (y) { y = Mul(x, w) }", w=(2**14,))
    tk.build(proto, "cpu", optimization_level=0).save(tmp_path / "e")
    pq.write_table(pa.table({"x": [[1.0]] * 600}), inputs / "a.parquet")
    # Each of an engine's threads has a workspace.
    job, parts = plan(Model(tmp_path / "e", threads=1), inputs, out, 600)
    running = worker.Worker(job)
    tracemalloc.start()
    try:
        with job.ledger.claimed():
            list(running.run(parts))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert pq.read_metadata(out / "part-00000000.parquet").num_rows == 600
    assert peak < 8 * worker.WINDOW_BYTES < 600 * 4 * 2**14 / 4


def test_an_engine_from_another_release(infer, inputs, out):
    engine = tk.load(path := Path(__file__).parent / "formats" / "1" / "net.plan")
    (spec,) = engine.inputs
    x = np.random.default_rng(0).random([n if isinstance(n, int) else 2 for n in spec.shape], np.float32)
    np.save(inputs / "x.npy", x)
    infer(engine=path)
    assert_close(dict(np.load(out / "x.npz")), engine.run({spec.name: x}))


def test_an_address_without_a_cluster_fails_at_once(infer, inputs):
    save_texts(inputs / "a.parquet", texts(3))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "cannot join Ray at" in infer("--ray", f"127.0.0.1:{closed.getsockname()[1]}", status=1)
