"""Tuning of the whole graph, on a made-up GPU whose clock is a formula."""

from types import SimpleNamespace

import pytest
from support import graph_of, model

from tensorkiln.building import Build
from tensorkiln.config import BuildConfig
from tensorkiln.runtime.plan import Code
from tensorkiln.targets.cuda.hardware import Hardware
from tensorkiln.targets.cuda.target import Cuda
from tensorkiln.tuning import rehearsal
from tensorkiln.tuning.trial import Trial

MLP = """(float[128,256] x) => (float[128,256] y) {
    a = MatMul(x, u) b = Relu(a) c = MatMul(b, v) d = Tanh(c) y = MatMul(d, w) }"""


class Uncompiled(Cuda):
    def compile(self, launches):
        return (Code(launch.digest, b"") for launch in launches)


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """Alone, tiles of 32 rows are fastest. In a run, those of 64 are, and it pays to prefetch one step ahead."""
    state = SimpleNamespace(runs=0, wrong="nothing")

    def alone(self, candidate, *rest):
        tactic = repr(candidate[-1].tactic)
        return SimpleNamespace(pace=lambda *_: 2e-6 if "m=32" in tactic else 2.5e-6, run=lambda *_: tactic)

    def time_steps(number, steps, sizes, count):
        state.runs += 1
        return [sum(4e-6 - 1e-6 * ("m=64" in s.tactic) - 5e-7 * (s.pacing.reach == 2) for s in steps)] * count

    context = SimpleNamespace(restrict=lambda _: None, fill=lambda *_: None, time_steps=time_steps)
    monkeypatch.setenv("TENSORKILN_CACHE", str(tmp_path))
    monkeypatch.setattr(Trial, "load", alone)
    monkeypatch.setattr(Trial, "is_right", lambda self, tactic: state.wrong not in tactic)
    monkeypatch.setattr(rehearsal, "executor_for", lambda program: SimpleNamespace(context=lambda: context))
    return state


def build(**options):
    graph = graph_of(model(MLP, u=(256, 256), v=(256, 256), w=(256, 256)))
    target = Uncompiled(Hardware(90, 227 * 1024, 132), "a made-up GPU")
    return Build(graph, target, BuildConfig.parse(None, "fp16", None), **options)


def products(engine):
    return [(step.tactic, step.pacing) for step in engine.program.plan.steps if step.weights is not None]


def test_the_run_overrules_the_contests_and_is_remembered(gpu):
    first = build()
    chosen, runs = products(first.engine), gpu.runs
    assert len(chosen) == 3 and all("m=64" in tactic and pacing.reach == 2 for tactic, pacing in chosen)
    assert products(first.tapped(["a", "c"])) == products(build().engine) == chosen
    assert (
        products(build(tactics=dict(first.engine.program.plan.tactics)).engine) == chosen and gpu.runs == runs
    )


def test_a_wrong_tactic_cannot_win_there(gpu):
    gpu.wrong = "m=64"
    assert not any("m=64" in tactic for tactic, _ in products(build().engine))
