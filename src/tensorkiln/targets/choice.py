"""From the name that a user gives, or none, to a target."""

import logging
import os

from tensorkiln.errors import Error
from tensorkiln.runtime import gpu
from tensorkiln.targets.base import Target


def choose_target(name: str | None, fall_back: bool = True) -> Target:
    """With no name: the GPU if there is one, else the CPU. An unusable GPU is an error unless `fall_back`."""
    name = name or os.environ.get("TENSORKILN_TARGET") or None
    if name is None and gpu.is_present():
        try:
            return choose_target("cuda")
        except Error as error:
            if not fall_back:
                raise
            reason = str(error).splitlines()[0]
            logging.getLogger("tensorkiln").warning(
                "using the CPU, because the GPU is not usable: %s", reason
            )
    family, _, variant = str(name or "cpu").partition(":")
    if family == "cpu":
        from tensorkiln.targets.cpu.target import Cpu

        return Cpu.named(variant or None)
    if family == "cuda":
        gpu.require_packages("cuda.bindings", "triton", "joblib")
        from tensorkiln.targets.cuda.target import Cuda

        return Cuda.named(variant or None)
    raise Error(
        f"unknown target {name!r}\nChoose cpu, cuda, or one kind of them such as cpu:avx2 or cuda:sm_87."
    )
