"""The cache's size limit, `tensorkiln doctor`, and machines that are not supported."""

import importlib.metadata
import os

import pytest
from texts import MODEL

import tensorkiln as tk
from tensorkiln import disk_cache
from tensorkiln.runtime import gpu, host
from tensorkiln.tuning.cache import Cache

KEYS = [f"{number:032x}" for number in range(40)]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORKILN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TENSORKILN_CACHE_MIB", "1")
    return disk_cache.cache_folder()


def old(path, size=2**20):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(bytes(size))
    os.utime(path, (0, 0))
    return path


def test_the_least_recently_used_go_first(folder):
    cache = Cache()
    for number, key in enumerate(KEYS):
        cache.put(key, number, bytes(100_000))
        os.utime(folder / f"kernel-{key}", (number, number))
        assert cache.get(KEYS[0])[0] == 0
        assert sum(path.stat().st_size for path in folder.iterdir()) <= 2**20
    assert [key for key in KEYS if cache.get(key)] == [KEYS[0], *KEYS[-9:]]


def test_only_our_own_files_are_removed(folder, tmp_path):
    key = KEYS[1]
    names = ("notes.txt", key, f"kernel-{key}.txt", "models/a/b.onnx", f"deeper/kernel-{key}")
    kept = [old(folder / name) for name in names] + [old(tmp_path / "elsewhere/weights")]
    (folder / f"model-{KEYS[2]}").symlink_to(tmp_path / "elsewhere")
    kept.append(old(folder / f"model-{KEYS[3]}/in use.onnx"))
    names = (
        f"search-{key}.json",
        f"rebuilt-{key}-cpu-avx2",
        f".kernel-{key}.0123abcd.partial",
        f"model-{key}/m",
    )
    ours = [old(folder / name) for name in names]
    os.utime(ours[-1].parent, (0, 0))
    disk_cache.cache_entry(f"search-{KEYS[4]}.json")
    assert all(path.exists() for path in kept) and not any(path.exists() for path in ours)


def test_all_that_a_build_and_a_rebuild_write_is_counted(folder, monkeypatch):
    tk.load(tk.build(MODEL, "cpu:neon", optimization_level=0).serialize(), target=f"cpu:{host.best_isa()}")
    assert {entry.path for entry in disk_cache.cache_entries()} == set(folder.iterdir()) != set()
    monkeypatch.setenv("TENSORKILN_CACHE_MIB", "lots")
    with pytest.raises(tk.Error, match="TENSORKILN_CACHE_MIB must be a whole number"):
        tk.build(MODEL, "cpu")


def test_doctor_describes_the_machine(command, folder):
    old(folder / f"kernel-{KEYS[0]}", 2**19)
    printed = command("doctor")
    for expected in (tk.__version__, f"target cpu:{host.best_isa()}", f"{folder}: 0.5 of 1 MiB", "\ndriver "):
        assert expected in printed
    assert f"llvmlite {importlib.metadata.version('llvmlite')}" in printed


def test_doctor_names_each_problem_and_goes_on(command, monkeypatch):
    needs = ["absent-one>=1", "absent-two; extra == 'cuda'"]
    monkeypatch.setattr(importlib.metadata, "requires", lambda name: needs)
    monkeypatch.setattr(host, "_features", frozenset)
    monkeypatch.setattr(gpu, "is_present", lambda: True)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    printed = command("doctor", status=1)
    for expected in (
        "missing: absent-one",
        "CPU is not supported",
        "needs the `cuda` extra",
        "lacks absent-two",
    ):
        assert expected in printed


def test_another_system_is_refused(command, monkeypatch):
    monkeypatch.setattr("sys.platform", "darwin")
    assert "runs on Linux only, and this is darwin" in command("build", "m.onnx", "-o", "e", status=1)
