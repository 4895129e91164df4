"""tensorkiln doctor"""

import ctypes
import importlib.metadata
import os
import platform
import re
from argparse import Namespace
from collections.abc import Callable

from tensorkiln import __version__, disk_cache
from tensorkiln.cli import output
from tensorkiln.errors import Error

_EXTRAS = {"cuda": "GPUs", "parquet": "infer on Parquet", "ray": "infer --ray, and serve"}
_FEATURES = re.compile(r"avx.*|amx.*|fma|f16c|neon|sve.*|dotprod|i8mm|bf16")


def _packages(extra: str | None) -> tuple[list[str], list[str]]:
    """Those that are installed, with their versions, and those that are missing."""
    found, missing = [], []
    for requirement in importlib.metadata.requires("tensorkiln") or ():
        wanted = re.search(r"extra == .(\w+).", requirement)
        if (wanted and wanted[1]) == extra:
            name = re.split(r"[^\w.-]", requirement)[0]
            try:
                found.append(f"{name} {importlib.metadata.version(name)}")
            except importlib.metadata.PackageNotFoundError:
                missing.append(name)
    return found, missing


def _system() -> str:
    python = f"{platform.python_implementation()} {platform.python_version()}"
    return f"tensorkiln {__version__}, {python}, Linux on {platform.machine()}"


def _required() -> str:
    found, missing = _packages(None)
    if missing:
        raise Error(f"missing: {', '.join(missing)}\nInstall tensorkiln with its dependencies.")
    return ", ".join(found)


def _cpu() -> str:
    from llvmlite import binding

    from tensorkiln.runtime import host

    features = sorted(
        f for f, has in binding.get_host_cpu_features().items() if has and _FEATURES.fullmatch(f)
    )
    summary = f"{binding.get_host_cpu_name()}, target cpu:{host.best_isa()}, threads: {host.thread_count()}"
    return f"{summary}\n{' '.join(features)}"


def _driver() -> str:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "none: libcuda.so.1 was not found"
    driver.cuDriverGetVersion(ctypes.byref(version := ctypes.c_int()))
    return f"for CUDA {version.value // 1000}.{version.value % 1000 // 10}"


def _gpu() -> str:
    from tensorkiln.runtime import gpu

    if not gpu.is_present():
        return "none"
    from tensorkiln.targets.choice import choose_target

    target = choose_target("cuda")
    from tensorkiln.runtime import device

    return f"{device.current().name}, target {target.name}"


def _cache() -> str:
    folder, entries = disk_cache.cache_folder(), disk_cache.cache_entries()
    if not os.access(folder, os.W_OK):
        raise Error(f"cannot write to {folder}, so every build starts from nothing\nSet TENSORKILN_CACHE.")
    used = sum(entry.size for entry in entries)
    return f"{folder}: {used / 2**20:,.1f} of {disk_cache.cache_limit() / 2**20:,.0f} MiB, in {len(entries):,} entries"


def _extras() -> str:
    lines = []
    for extra, use in _EXTRAS.items():
        found, missing = _packages(extra)
        advice = f'lacks {", ".join(missing)}. For {use}: pip install ".[{extra}]"'
        lines.append(f"{extra}: {advice if missing else ', '.join(found)}")
    return "\n".join(lines)


def _settings() -> str:
    names = sorted(name for name in os.environ if name.startswith(("TENSORKILN_", "CUDA_VISIBLE_DEVICES")))
    return "\n".join(f"{name}={os.environ[name]}" for name in names) or "none"


_CHECKS: dict[str, Callable[[], str]] = {
    "system": _system,
    "packages": _required,
    "cpu": _cpu,
    "gpu": _gpu,
    "driver": _driver,
    "cache": _cache,
    "extras": _extras,
    "settings": _settings,
}


def execute(args: Namespace) -> int:
    """A GPU that is there and cannot be used is a problem. An absent one, or an absent extra, is none."""
    problems = 0
    for label, check in _CHECKS.items():
        try:
            output.field(label, check())
        except (Error, ImportError, OSError) as error:
            output.field(label, f"PROBLEM: {error}")
            problems += 1
    return int(problems > 0)
