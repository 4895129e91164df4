"""The process's thread pool, and the tables of 64-bit words through which Python hands it a job."""

import ctypes
import os
import threading
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import numpy as np
from llvmlite import binding

from tensorkiln.runtime.plan import Code

#: Each counter has a cache line to itself.
COUNTER_WORDS = 8
#: Each thread has this much memory in which kernels keep what several of their tasks need.
WORKSPACE_BYTES = 2**21


class PoolField(IntEnum):
    GENERATION = 0
    JOB = 1
    ENDED = 2
    CALLERS_CORE = 3
    ACTIVE = 8
    BUSY = 16
    SLEEPING = 17
    STARTED = 18
    CALLERS_TURN = 24
    MUTEX = 32
    CONDITION = 48
    SIZE = 64


class JobField(IntEnum):
    """Each step has one counter of finished chunks, then a cursor for each thread."""

    STEP_COUNT = 0
    THREADS = 1
    STEPS = 2
    COUNTERS = 3
    WORKSPACES = 4


class TurnField(IntEnum):
    """A thread's time on its core, in nanoseconds, and the number of jobs that had ended when it joined this one."""

    BEGAN = 0
    LOOKED = 1
    ENDED = 2


class StepField(IntEnum):
    FUNCTION = 0
    ARGUMENTS = 1
    TASKS = 2
    CHUNKS = 3
    CHUNK_WORK = 4


class Library:
    """Object code, linked into this process for as long as the object lives."""

    def __init__(self, code: Sequence[Code]) -> None:
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine()
        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
        for piece in code:
            self._engine.add_object_file(binding.ObjectFileRef.from_data(piece.binary))
        self._engine.finalize_object()

    def address(self, name: str) -> int:
        return int(self._engine.get_function_address(name))


class Pool:
    """Threads start with the first job that is worth sharing, sleep when idle, and last for the process."""

    def __init__(self, driver: Code, threads: int) -> None:
        self._library = Library([driver])
        self._state = np.zeros(PoolField.SIZE, np.int64)
        self.address = self._state.ctypes.data
        self.run: Any = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(
            self._library.address("tensorkiln_run")
        )
        self.threads = threads
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        # The threads run this object's code until the process ends, which is after Python has shut down.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def _reset(self) -> None:
        self._state[:] = 0
        self._lock, self.started = threading.Lock(), False

    def start(self) -> None:
        libc, pointer = ctypes.CDLL(None), ctypes.c_void_p
        with self._lock:
            if not self.started:
                libc.pthread_mutex_init(pointer(self.address + 8 * PoolField.MUTEX), None)
                libc.pthread_cond_init(pointer(self.address + 8 * PoolField.CONDITION), None)
                worker = pointer(self._library.address("tensorkiln_worker"))
                # If a thread cannot start, the others take its share.
                for _ in range(self.threads - 1):
                    libc.pthread_create(ctypes.byref(pointer()), None, worker, pointer(self.address))
                self.started = True


_pools: dict[tuple[Code, int], Pool] = {}


def shared_pool(driver: Code, threads: int) -> Pool:
    """Engines with one count of threads share a pool, so that their idle threads never compete for cores."""
    return _pools.get((driver, threads)) or _pools.setdefault((driver, threads), Pool(driver, threads))
