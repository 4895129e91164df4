"""How `tensorkiln bench` builds its engine, and times a refit and a load."""

import itertools
import os
import time
from dataclasses import replace

import numpy as np

from tensorkiln import api
from tensorkiln.cli import output, unused
from tensorkiln.cli.inputs import chosen_shapes
from tensorkiln.cli.names import by_name
from tensorkiln.cli.subject import Subject
from tensorkiln.config import EIGHT_BITS, BuildConfig
from tensorkiln.errors import Error
from tensorkiln.runtime import file

_LOADS = 5


def say_loaded(start: float) -> None:
    output.say(f"Engine deserialized in {time.perf_counter() - start:.6g} sec.")


def _io_types(subject: Subject) -> list[tuple[str, str]]:
    args, pairs = subject.args, []
    for side, names, kinds in (
        ("input", subject.input_names, args.inputIOFormats),
        ("output", subject.output_names, args.outputIOFormats),
    ):
        if len(kinds) not in (0, 1, len(names)):
            raise Error(f"--{side}IOFormats has {len(kinds)} entries, and the model has {len(names)} {side}s")
        pairs += [(name, kind) for name, kind in zip(names, itertools.cycle(kinds)) if kind]
    return pairs


def _config(subject: Subject) -> BuildConfig:
    """With trtexec's meaning for --best, and TF32 unless it is turned off."""
    args, config, target = subject.args, subject.config, subject.target
    if not args.noTF32 and not config.plan:
        config = config.with_tf32(target.abilities)
    if "auto" not in config.permitted or "int8" not in target.abilities.speeds:
        return config
    is_calibrated = args.calibration_cache or (config.plan and config.plan.calibration)
    has_ranges = is_calibrated or subject.graph.outline.is_quantised
    if has_ranges or not args.saveEngine or not config.permitted.isdisjoint(EIGHT_BITS):
        return replace(config, permitted=config.permitted | {"int8"})
    output.warn("note: INT8 is left out, as a saved engine needs real ranges. Pass them with --calib.")
    return replace(config, permitted=config.usable_types(target.name, target.abilities, has_data=False))


def build(subject: Subject) -> api.Engine:
    from tensorkiln.building import INVENTED_SAMPLES  # A saved engine is timed without the compiler.

    args, start = subject.args, time.perf_counter()
    if args.calibration_cache and not os.path.exists(args.calibration_cache):
        raise Error(f"cannot read {args.calibration_cache}: there is no such file")
    args.tensor_dtypes = _io_types(subject)
    subject.config = _config(subject)
    if args.optShapesCalib or args.calibProfile is not None:
        asked = by_name(args.optShapesCalib, subject.input_names)
        shapes = chosen_shapes(subject.signature, asked, args.calibProfile, lambda symbol: symbol.typical)
        subject.stand_ins = (subject.inputs.generated(shapes, seed) for seed in range(INVENTED_SAMPLES))
    program = subject.engine.program
    output.say(f"Engine built in {time.perf_counter() - start:.6g} sec.")
    if not subject.build.outcome:
        unused.note(args, "no ranges had to be invented", "--optShapesCalib --calibProfile")
        unused.note(args, "this build had no inputs to check its error on", "--max-error")
    size = sum(map(len, file.serialised(program, args.strip_plan)))
    output.say(f"Created engine with size: {size / 2**20:.6g} MiB")
    if not subject.target.device:
        return api.Engine(program)
    # As in trtexec, what is timed is the engine that its file would give.
    content = subject.engine.serialize()
    subject.build.forget_engines()
    start = time.perf_counter()
    subject.saved = api.opened(content, None, None)
    say_loaded(start)
    return subject.saved


def time_refit(engine: api.Engine) -> None:
    specs = engine.weights
    weights = {
        name: np.array(x).view(specs[name].dtype) for name, x in engine.program.weights if name in specs
    }
    start = time.perf_counter()
    engine.refit(weights, keep_ranges=True)
    output.say(f"Engine refitted in {1e3 * (time.perf_counter() - start):.6g} ms.")


def time_loading(engine: api.Engine) -> None:
    content, spent = engine.serialize(), []
    for _ in range(_LOADS):
        start = time.perf_counter()
        with api.opened(content, None, None):
            spent.append(1e3 * (time.perf_counter() - start))
    output.say(f"First deserialization time = {spent[0]:.6g} milliseconds")
    output.say(f"Average deserialization time = {np.mean(spent[1:]):.6g} milliseconds")
