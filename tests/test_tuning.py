"""The contest and its cache."""

import subprocess
import sys
import time

import onnx
import pytest
from cases import CASES
from support import assert_close, compiled, witness

import tensorkiln as tk
from tensorkiln.ir.dims import Axis
from tensorkiln.ir.expr import Substitution
from tensorkiln.ir.stage import Contraction
from tensorkiln.targets.base import Launch
from tensorkiln.targets.cpu.target import Cpu

CASE = CASES["residual_block"]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORKILN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def phases_of_a_right_build():
    phases = set()
    engine = tk.build(CASE.proto, "cpu", progress=lambda phase, done, total: phases.add(phase))
    assert_close(engine.run(CASE.feeds()[0]), witness(CASE.proto, CASE.feeds()[0]))
    return phases


def test_a_second_build_neither_compiles_nor_times(cache):
    assert phases_of_a_right_build() >= {"compiling kernels", "tuning kernels"}
    assert phases_of_a_right_build() == {"optimising the graph"}


def test_damaged_entries_are_misses(cache):
    phases_of_a_right_build()
    for number, entry in enumerate(cache.iterdir()):
        content = entry.read_bytes()
        entry.write_bytes(
            content[: len(content) // 2] if number % 2 else content[:-1] + bytes([content[-1] ^ 1])
        )
    assert "compiling kernels" in phases_of_a_right_build()


def test_a_cache_that_cannot_be_written_only_slows_the_build(cache):
    cache.write_text("a file, where the folder should be")
    assert "tuning kernels" in phases_of_a_right_build()


def test_simultaneous_and_killed_builds_leave_a_sound_cache(cache, tmp_path):
    onnx.save(CASE.proto, tmp_path / "m.onnx")
    command = [sys.executable, "-m", "tensorkiln", "build", tmp_path / "m.onnx", "--target=cpu", "-o"]
    victim, *others = (subprocess.Popen([*command, tmp_path / f"{n}.engine"]) for n in range(3))
    while victim.poll() is None and len(list(cache.glob("*"))) < 4:
        time.sleep(0.005)
    victim.kill()
    victim.wait()
    assert [process.wait() for process in others] == [0, 0]
    assert "tuning kernels" not in phases_of_a_right_build()


def hasty(candidate):
    """The same launches, but the product adds up only one tap, which is fast and wrong."""

    def hurried(launch):
        stage = launch.stage
        return Launch(stage.substituted(Substitution({stage.tap: 0}), tap=Axis("t", 1)), launch.tactic)

    return tuple(hurried(launch) if isinstance(launch.stage, Contraction) else launch for launch in candidate)


class CpuWithWrongTactics(Cpu):
    toolchain = "some wrong"
    keeps_right_ones = True

    def candidates(self, stage, sizes, wide=False):
        field = super().candidates(stage, sizes, wide)
        if isinstance(stage, Contraction):
            return [hasty(field[0]), *field[: self.keeps_right_ones]]
        return field


def test_a_fast_but_wrong_tactic_loses(cache):
    case = CASES["conv3x3"]
    engine = compiled(case.proto, CpuWithWrongTactics.named(None))
    assert_close(engine.run(case.feeds()[0]), witness(case.proto, case.feeds()[0]))


def test_with_only_wrong_tactics_there_is_no_engine(cache, monkeypatch):
    monkeypatch.setattr(CpuWithWrongTactics, "keeps_right_ones", False)
    with pytest.raises(
        tk.Error, match=r"no tactic for the kernel of 'conv1' \(Conv\).* gave the right answer"
    ):
        compiled(CASES["conv3x3"].proto, CpuWithWrongTactics.named(None))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "kibibytes"),
    [("sm_75", 64), ("sm_80", 163), ("sm_87", 163), ("sm_89", 99), ("sm_120", 99)],
)
def test_building_for_an_absent_gpu_keeps_within_its_shared_memory(architecture, kibibytes):
    for name in ("attention", "residual_block", "matmul_residual_norm"):
        engine = tk.build(CASES[name].proto, f"cuda:{architecture}", "fp16")
        assert engine.target == f"cuda:{architecture}"
        assert max(code.shared_bytes for code in engine.program.code) <= 1024 * kibibytes
