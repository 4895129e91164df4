"""`infer --ray`, the predictor in Ray Data, and `serve`. Every Ray here is started by the test, on loopback."""

import http.client
import ipaddress
import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest
from texts import TABLE, assert_complete, assert_right, failures, save_engine, save_texts, texts

import tensorkiln as tk
from tensorkiln.inference import cluster

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")]


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)
    return found


def family(process):
    return [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]


@contextmanager
def running(*words):
    """A process that is interrupted at the end, as by Ctrl-C. Whatever it leaves behind is killed."""
    command = [sys.executable, "-m", "tensorkiln", *map(str, words)]
    with subprocess.Popen(command) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                members = family(process)
                process.send_signal(signal.SIGINT)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(30)
                for member in members:
                    with suppress(psutil.NoSuchProcess):
                        member.kill()


def assert_on_loopback(*processes):
    listening = []
    for member in (member for process in processes for member in family(process)):
        with suppress(psutil.NoSuchProcess):
            for each in member.net_connections():
                listening += [each.laddr.port] * (each.status == psutil.CONN_LISTEN)
                for end in filter(None, (each.laddr, each.raddr)):
                    assert ipaddress.ip_address(end.ip.removeprefix("::ffff:")).is_loopback, (member, each)
    assert len(listening) >= 3 and 8265 not in listening  # That is the dashboard's.


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    return save_engine(tmp_path_factory.mktemp("engine") / "e")


def test_a_local_ray_keeps_to_loopback_and_reports_bad_rows(engine, tmp_path):
    rows, out = texts(3000), tmp_path / "out"
    rows[1234] = [1000]
    words = ("infer", engine, "--inputs", save_texts(tmp_path / "a.parquet", rows), "-o", out)
    with running(*words, "--part-size", 20, "--ray") as process:
        until(lambda: list(out.glob("*.parquet")))
        assert_on_loopback(process)
        assert process.wait(120) == 1
    assert_complete(out, {"a.parquet": rows}, but={("a.parquet", 1234)})
    assert list(failures(out)) == ["a.parquet row 1234"]


@pytest.fixture(scope="module")
def two_nodes():
    """The address, and the second node's raylet. That node has one logical GPU, and only AVX2 or NEON."""
    with cluster.sealed(), pytest.MonkeyPatch.context() as patch:
        from ray.cluster_utils import Cluster

        nodes = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False})
        try:
            patch.setenv("TENSORKILN_MAX_ISA", "avx2" if os.uname().machine == "x86_64" else "neon")
            second = nodes.add_node(num_cpus=1, num_gpus=1)
            patch.undo()
            yield nodes.address, second.all_processes["raylet"][0].process
        finally:
            nodes.shutdown()


def actors_under(pid):
    found = []
    for process in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            found += [process] * "".join(process.cmdline()).startswith("ray::MapWorker")
    return found


def test_two_nodes_give_the_local_results_though_a_worker_is_killed(command, two_nodes, engine, tmp_path):
    (address, second), out, rows = two_nodes, tmp_path / "out", texts(12000)
    words = ("infer", engine, "--inputs", save_texts(tmp_path / "a.parquet", rows), "--part-size", 30)
    command(*words, "-o", tmp_path / "local")
    with running(*words, "-o", out, "--ray", address) as process:
        until(lambda: len(list(out.glob("*.parquet"))) > 20 and len(actors_under(os.getpid())) == 2)
        (victim,) = actors_under(second.pid)
        until(lambda: any(f.path.startswith(str(out)) for f in victim.open_files()))
        victim.kill()
        assert not (out / "_failures.jsonl").exists()
        assert_on_loopback(*psutil.Process().children())
        assert process.wait(120) == 0
    assert_complete(out, {"a.parquet": rows})
    assert pq.read_table(out).equals(pq.read_table(tmp_path / "local"))


def test_actors_go_to_the_node_with_a_gpu_and_rebuild_the_engine_there(two_nodes, tmp_path, capfd):
    (address, second), out, rows = two_nodes, tmp_path / "out", texts(2000)
    engine, inputs = save_engine(tmp_path / "e", "cuda:sm_90"), save_texts(tmp_path / "a.parquet", rows)
    words = (
        "infer",
        engine,
        "--inputs",
        inputs,
        "-o",
        out,
        "--ray",
        address,
        "--part-size",
        20,
    )
    until(lambda: not actors_under(os.getpid()))
    with running(*words, "--gpus-per-actor", 2) as process:
        assert process.wait(60) == 1 and "no node of the cluster has" in capfd.readouterr().err
    with running(*words, "--target", "cpu", "--gpus-per-actor", 1) as process:
        until(lambda: list(out.glob("*.parquet")))
        assert len(actors := actors_under(second.pid)) == 1 and actors == actors_under(os.getpid())
        assert process.wait(120) == 0
    assert list(Path(os.environ["TENSORKILN_CACHE"]).glob("rebuilt-*"))
    assert_complete(out, {"a.parquet": rows})


def test_a_workers_error_reaches_the_user(two_nodes, engine, tmp_path, capfd):
    words = (
        "infer",
        engine,
        "--inputs",
        save_texts(tmp_path / "a.parquet", texts(5)),
        "-o",
        tmp_path / "out",
    )
    with running(*words, "--ray", two_nodes[0], "--target", "tpu") as process:
        assert process.wait(60) == 1
    assert "error: on the node 127.0.0.1: unknown target 'tpu'" in capfd.readouterr().err


def test_the_predictor_in_map_batches(two_nodes, engine):
    import ray

    rows = texts(200)
    with cluster.connected(two_nodes[0]):
        found = (
            ray.data.from_items(
                [{"key": key, "ids": ids} for key, ids in enumerate(rows)], override_num_blocks=4
            )
            .map_batches(tk.Predictor, fn_constructor_args=[engine.read_bytes()], batch_size=32, num_cpus=1)
            .take_all()
        )
    assert sorted(row["key"] for row in found) == list(range(200))
    for row in found:
        assert_right(row, rows[row["key"]])


def ask(port, body=None, method="POST", path="/"):
    with closing(http.client.HTTPConnection(cluster.LOOPBACK, port, timeout=60)) as connection:
        connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body)
        response = connection.getresponse()
        return response.status, response.read()


def is_up(port):
    with suppress(OSError):
        return ask(port, None, "GET", "/health")[0] == 200


def test_good_requests_are_answered_among_malformed_and_oversized_ones(engine):
    with socket.create_server((cluster.LOOPBACK, 0)) as free:
        port = free.getsockname()[1]
    large = json.dumps({"inputs": {"ids": [1] * 20_000}}).encode()

    bad = [
        (400, "not valid JSON", [b'{"inputs": ']),
        (400, "not valid JSON", [b"\x80\x04\x95 a pickle"]),
        (400, "not valid JSON", [b"[" * 9000]),
        (400, "the body must be", [b"[1, 2]"]),
        (404, "there is only", [b"{}", "POST", "/other"]),
        (405, "use POST", [None, "GET"]),
        (413, "larger than 16,384 bytes", [large]),
        (413, "larger than 16,384 bytes", [[large[:9000], large[9000:]]]),
        (422, "no input named 'id'", [{"inputs": {"id": [1]}}]),
        (422, "missing input", [{"inputs": {}}]),
        (422, "other than numbers", [{"inputs": {"ids": [1, "2"]}}]),
        (422, "not rectangular", [{"inputs": {"ids": [[1], [2, 3]]}}]),
        (422, "has type float64", [{"inputs": {"ids": [1.5]}}]),
        (422, "has type object", [{"inputs": {"ids": [2**70]}}]),
        (422, "index 1000 is out of range", [{"inputs": {"ids": [1, 1000]}}]),
    ]

    wrong = bad * 6
    rows = texts(len(wrong))
    with running("serve", engine, "--port", port, "--max-request-size", "16K") as process:
        until(lambda: is_up(port))
        assert_on_loopback(process)
        with ThreadPoolExecutor(32) as pool:
            asked = [
                (pool.submit(ask, port, {"inputs": {"ids": ids}}), pool.submit(ask, port, *request))
                for ids, (_, _, request) in zip(rows, wrong)
            ]
        for ids, (status, cause, _), (good, other) in zip(rows, wrong, asked):
            assert good.result()[0] == 200
            assert_right(json.loads(good.result()[1])["outputs"], ids)
            assert other.result()[0] == status and cause in json.loads(other.result()[1])["error"]
        pair = json.loads(ask(port, {"inputs": {"ids": [[1], [2]]}})[1])["outputs"]["mean"]
        np.testing.assert_array_equal(pair, TABLE[1:3])
        health = json.loads(ask(port, None, "GET", "/health")[1])
        assert health["inputs"] == [{"name": "ids", "dtype": "int64", "shape": ["N", "S"]}]


def test_a_replica_batches_and_notices_when_its_engine_stops(two_nodes, engine):
    from ray import serve

    from tensorkiln.inference.serving import Service

    class Watched(Service):
        def watch(self):
            self.sizes, run = [], self.predictor.engine.run
            self.predictor.engine.run = lambda feeds: (self.sizes.append(len(feeds["ids"])), run(feeds))[1]

        def stop(self):
            self.predictor.engine.close()
            return self.sizes

    with cluster.connected(two_nodes[0]):
        serve.start(proxy_location="Disabled")
        deployment = serve.deployment(max_ongoing_requests=16, health_check_period_s=600)(Watched)
        handle = serve.run(deployment.bind(str(engine), 8, 20.0, 1000, {}), route_prefix=None)
        handle.watch.remote().result()
        for n, answer in enumerate([handle.predict.remote({"ids": np.array([n, 1])}) for n in range(16)]):
            assert_right(answer.result(), [n, 1])
        handle.check_health.remote().result()
        assert handle.stop.remote().result() == [8, 8, 1]
        with pytest.raises(tk.Error, match="closed"):
            handle.check_health.remote().result()
        serve.shutdown()
