"""Whether there is a GPU and the packages to use it, found out without importing any of them."""

import ctypes
import importlib.util
import os

from tensorkiln.errors import Error


def is_present() -> bool:
    """Whether the NVIDIA driver is installed and does not say that it has no device."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    stub_library, no_device = 34, 100
    return driver.cuInit(0) not in (stub_library, no_device)


def choose(number: int) -> None:
    """Makes this GPU, among the visible ones, the only one. It must come before the driver is started."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    os.environ["CUDA_VISIBLE_DEVICES"] = (
        str(number) if visible is None else "".join(visible.split(",")[number : number + 1])
    )
    if number and not is_present():
        raise Error(f"there is no GPU {number}")


def require_packages(*modules: str) -> None:
    for module in modules:
        if not importlib.util.find_spec(module.partition(".")[0]) or not importlib.util.find_spec(module):
            raise Error(
                f"the cuda target needs the `cuda` extra, and {module} is not installed\n"
                'Install it with pip install ".[cuda]" in the project\'s folder, or use --target cpu.'
            )
