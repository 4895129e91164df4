"""A kernel ready for Triton, and its compilation to a cubin. This is what the worker processes run."""

import importlib.util
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensorkiln.runtime.plan import Code


@dataclass(frozen=True)
class Source:
    """`kernel` names a function of `kernels`. Each of `hooks` is defined in `text` and passed by its name."""

    kernel: str
    text: str
    hooks: tuple[str, ...]
    constants: dict[str, int | str]
    argument_types: tuple[str, ...]
    warps: int
    stages: int

    def load(self, folder: Path) -> tuple[Any, dict[str, Any]]:
        """The kernel and its compile-time arguments. Triton reads source from files, so `folder` gets one."""
        from tensorkiln.targets.cuda import kernels

        path = folder / "hooks.py"
        path.write_text(self.text)
        spec = importlib.util.spec_from_file_location("hooks", path)
        assert spec and spec.loader
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return getattr(kernels, self.kernel), {
            name: getattr(module, name) for name in self.hooks
        } | self.constants


def compile_source(source: Source, capability: int) -> Code:
    """Needs no GPU."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    with (
        tempfile.TemporaryDirectory() as folder,
        triton.knobs.cache.scope(),
        triton.knobs.compilation.scope(),
    ):
        # Line numbers would bring the folder's random name into the code.
        triton.knobs.compilation.disable_line_info = True
        triton.knobs.cache.dir = folder  # The result goes to our own cache.
        kernel, constants = source.load(Path(folder))
        signature = {"args": source.argument_types} | dict.fromkeys(constants, "constexpr")
        pointers = [number for number, kind in enumerate(source.argument_types) if kind.startswith("*")]
        aligned = {(0, number): [["tt.divisibility", 16]] for number in pointers}
        options = {"num_warps": source.warps, "num_stages": source.stages}
        options |= {"enable_fp_fusion": False, "enable_reflect_ftz": False}
        compiled = triton.compile(
            ASTSource(kernel, signature, constants, aligned), GPUTarget("cuda", capability, 32), options
        )
        return Code(
            compiled.name, compiled.asm["cubin"], 32 * compiled.metadata.num_warps, compiled.metadata.shared
        )
