"""Runs CUDA programs without a GPU: the real kernels and hooks, in Triton's interpreter, on NumPy memory.

The interpreter patches Triton for good, so it lives in a process of its own.
"""

import functools
import multiprocessing
import os
import secrets
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from support import compiled

import tensorkiln as tk
from tensorkiln.ir import dims
from tensorkiln.ir.scalar import LIBRARY
from tensorkiln.runtime.executor import Context
from tensorkiln.runtime.plan import FLAG_SPACING, Code
from tensorkiln.targets.cuda.hardware import Hardware
from tensorkiln.targets.cuda.target import Cuda


class InterpretedCuda(Cuda):
    """An sm_80 (so no inline assembly) that offers one candidate, and whose "code" only names its source."""

    def __init__(self, pick=0):
        super().__init__(Hardware(80, 163 * 1024, 108), None)
        vars(self).update(pick=pick, sources={})

    @property
    def toolchain(self):
        return secrets.token_hex()

    def candidates(self, stage, sizes, wide=False):
        field = super().candidates(stage, sizes, wide)
        return [field[self.pick % len(field)]]

    def compile(self, launches):
        for launch in launches:
            self.sources[launch.digest] = self.source(launch)
            yield Code(launch.digest, b"")


def interpreted(proto, precision="fp32", pick=0, **options):
    target = InterpretedCuda(pick)
    engine = compiled(proto, target, precision, **options)
    return in_the_interpreter(engine, target)


def built(proto, target):
    return interpreted(proto) if target == "interpreter" else tk.build(proto, target)


def in_the_interpreter(engine, target):
    engine.version.executor = Interpreted(engine.program, target)
    return engine


class Interpreted:
    """Stands in for an executor and its context."""

    checked_run, raise_alarm, stream, repeat = Context.checked_run, Context.raise_alarm, None, None

    def __init__(self, program, target):
        self.program, self.sources, plan = program, target.sources, program.plan
        self.plan, self.executor, self.flags = plan, self, np.zeros(2**12, np.uint8)
        weights = {n: program.weights[plan.blocks[n].number][1] for n in plan.numbers("weight")}
        self.fixed = self._launch(
            plan.setup, weights | self._blocks(plan.numbers("derived", "staging"), {}), {}
        )

    def _blocks(self, numbers, sizes):
        """Filled with NaN, so that reading what was never written shows."""
        return {
            n: np.full(dims.resolve(self.program.plan.blocks[n].nbytes, sizes), 255, np.uint8)
            for n in numbers
        }

    def _launch(self, steps, memory, sizes):
        launches = [
            (
                self.sources[self.program.code[step.code].name],
                max(dims.resolve(step.tasks, sizes), 0),
                step.reads + step.writes,
                [sizes[name] for name in step.symbols],
            )
            for step in steps
        ]
        return _worker().submit(_interpret, launches, memory).result()

    def context(self):
        return self

    def finish(self):
        pass

    def run(self, number, inputs, sizes, placement):
        plan, segment = self.program.plan, self.program.plan.segments[number]
        memory = self.fixed | self._blocks(plan.numbers("scratch", "result", within=segment), sizes)
        memory |= {n: inputs[plan.blocks[n].number] for n in plan.numbers("input", within=segment)}
        flags = plan.numbers("flag", within=segment)
        memory = self._launch(segment.steps, memory | {n: np.zeros(1, np.uint8) for n in flags}, sizes)
        for n in flags:
            self.flags[FLAG_SPACING * plan.blocks[n].number] = memory[n][0]
        results = (memory[n] for n in plan.numbers("result", within=segment))
        return [
            raw.view(dtype).reshape(shape) for raw, (shape, dtype) in zip(results, segment.results(sizes))
        ]


@functools.cache
def _worker():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _prepare)


def _prepare():
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime import interpreter

    def elementwise(function, *args):
        data = function(*(arg.handle.data for arg in args))
        like = max(args, key=lambda arg: arg.handle.data.size)
        return tl.tensor(interpreter.TensorHandle(data, like.dtype), like.type)

    # The interpreter has no libdevice.
    for name in ("tanh", "rint", "pow", "fmod", *LIBRARY):
        setattr(libdevice, name, functools.partial(elementwise, getattr(np, name)))

    # Nor has it inline assembly.
    from tensorkiln.targets.cuda import kernels

    kernels.flushed_exp2 = functools.partial(elementwise, np.exp2)

    def raise_flag(flag, values, limit, on_nan, warps):
        sizes = np.abs(values.handle.data)
        if (~(sizes <= limit) if on_nan else sizes > limit).any():
            tl.store(flag, 1)

    kernels.raise_flag = raise_flag

    # Its scalars are arrays of one element, which NumPy 2.4 refuses to use as loop bounds.
    patch_tensor = interpreter._patch_lang_tensor

    def patch_with_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = patch_with_index


def _interpret(launches, memory):
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    def argument(value, name):
        kind = tl.str_to_ty(name, None)
        return tl.tensor(
            TensorHandle(np.array([value], np.uint64 if kind.is_ptr() else np.int32), kind), kind
        )

    for source, tasks, blocks, sizes in launches:
        values = [memory[block].ctypes.data for block in blocks] + sizes
        with tempfile.TemporaryDirectory() as folder, np.errstate(all="ignore"):
            kernel, generated = source.load(Path(folder))
            kernel[(tasks,)](tuple(map(argument, values, source.argument_types)), (), generated)
    return memory
