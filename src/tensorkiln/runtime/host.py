"""What this machine's CPU can do, and how much of it this process may use."""

import ctypes
import math
import os
import platform
from contextlib import suppress
from functools import cache
from pathlib import Path

from llvmlite import binding

from tensorkiln.errors import Error

_AVX2 = ("avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
#: Best first.
_REQUIRED = {
    "amx": (*_AVX512, "avx512vnni", "avx512bf16", "amx-tile", "amx-int8", "amx-bf16"),
    "avx512bf16": (*_AVX512, "avx512vnni", "avx512bf16"),
    "avx512vnni": (*_AVX512, "avx512vnni"),
    "avx512": _AVX512,
    "avx2vnni": (*_AVX2, "avxvnni"),
    "avx2": _AVX2,
    "neondot": ("neon", "dotprod"),
    "neon": ("neon",),
}
#: The key under which Linux tells what an Arm CPU has, and the bit for the dot products.
_AT_HWCAP, _HWCAP_ASIMDDP = 16, 1 << 20
#: The system call, its request for a part of the processor's state, and the part that is AMX's tiles.
_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA = 158, 0x1023, 18


@cache
def _features() -> frozenset[str]:
    if platform.machine() == "aarch64":
        # Every such CPU has NEON. LLVM does not look for the dot products.
        has_dots = ctypes.CDLL(None).getauxval(_AT_HWCAP) & _HWCAP_ASIMDDP
        return frozenset(["neon", "dotprod"] if has_dots else ["neon"])
    return frozenset(name for name, is_present in binding.get_host_cpu_features().items() if is_present)


@cache
def _may_use_tiles() -> bool:
    """Linux ends a process that uses them without asking. Its answer holds for every thread, and after a fork.

    It refuses before 5.16, and if some thread's stack for signals is too small to hold them.
    """
    request = map(ctypes.c_long, (_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA))
    return bool(ctypes.CDLL(None).syscall(*request) == 0)


def missing_features(isa: str) -> list[str]:
    """TENSORKILN_MAX_ISA names an instruction set beyond which this CPU is taken to have nothing."""
    if (limit := os.environ.get("TENSORKILN_MAX_ISA")) and limit not in _REQUIRED:
        raise Error(f"TENSORKILN_MAX_ISA must be one of {', '.join(_REQUIRED)}, not {limit!r}")
    usable = _features().intersection(_REQUIRED[limit]) if limit else _features()
    missing = [feature for feature in _REQUIRED.get(isa, (isa,)) if feature not in usable]
    if isa == "amx" and not missing and not _may_use_tiles():
        return ["the system's permission to use AMX"]
    return missing


def best_isa() -> str:
    for isa in _REQUIRED:
        if not missing_features(isa):
            return isa
    raise Error("this CPU is not supported: it needs AVX2 with FMA, or 64-bit Arm")


def _quota() -> float:
    """The CPU time that the process's container may use, in cores."""
    root = Path("/sys/fs/cgroup")
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # Absent, or "max".
            quota, period = map(int, " ".join((root / file).read_text() for file in files).split())
            return quota / period if quota > 0 else math.inf
    return math.inf


def _core_of(cpu: int) -> str:
    siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
    return siblings.read_text() if siblings.exists() else str(cpu)


def thread_count() -> int:
    """One thread for each physical core that the process may run on, within its container's quota."""
    if chosen := os.environ.get("TENSORKILN_THREADS"):
        if not chosen.isdecimal() or not 1 <= int(chosen) <= 1024:
            raise Error(f"TENSORKILN_THREADS must be a number from 1 to 1024, not {chosen!r}")
        return int(chosen)
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    return max(int(min(len(set(map(_core_of, allowed))), _quota())), 1)
