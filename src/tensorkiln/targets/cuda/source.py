"""A kernel ready for Triton, and its compilation to a cubin. This is what the worker processes run."""

import importlib.util
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from tensorkiln.runtime.plan import Code

#: The types of the argument `pacing`.
PACING = ("i64", "i32", "i32", "i64", "i32", "i32", "i32")
#: LLVM pairs up narrow indices. Where only one of a pair is used, ptxas 12.8 and 12.9 can lose a constant operand.
_PAIRED = re.compile(r"\b(add|sub|min|max)\.([su]16)x2\s+([^,\s]+), ([^,\s]+), ([^;\s]+);")
_ONE_BY_ONE = (
    r"{ .reg .b32 w<2>; .reg .b16 h<4>; mov.b32 w0, \4; mov.b32 w1, \5; mov.b32 {h0, h1}, w0; mov.b32 {h2, h3}, w1;"
    r" \1.\2 h0, h0, h2; \1.\2 h1, h1, h3; mov.b32 \3, {h0, h1}; }"
)


class Generated(SimpleNamespace):
    def __repr__(self) -> str:
        """Triton puts this in the names of functions."""
        return "generated"


@dataclass(frozen=True)
class Source:
    """`kernel` is MODULE.FUNCTION in this package. It is given all that `text` defines, and the `constants`."""

    kernel: str
    text: str
    constants: dict[str, Any]
    argument_types: tuple[str, ...]
    warps: int
    stages: int
    registers: int | None = None
    map_types: tuple[str, ...] = ()

    def load(self, folder: Path) -> tuple[Any, Generated]:
        """Triton reads source from files, so `folder` gets one."""
        path, (module, function) = folder / "hooks.py", self.kernel.split(".")
        path.write_text(self.text)
        spec = importlib.util.spec_from_file_location("hooks", path)
        assert spec and spec.loader
        spec.loader.exec_module(hooks := importlib.util.module_from_spec(spec))
        kernel = getattr(importlib.import_module(f"{__package__}.{module}"), function)
        constants = {
            name: x if isinstance(x, tuple) else hooks.tl.constexpr(x) for name, x in self.constants.items()
        }
        return kernel, Generated(**vars(hooks), **constants)


def compile_source(source: Source, capability: int) -> Code | str:
    """Needs no GPU. Gluon is experimental, so for a kernel in it that does not compile, this gives the reason."""
    try:
        return _compiled(source, capability)
    except Exception as error:  # Triton's front end, its passes and ptxas have errors with no common base.
        if source.kernel.startswith("kernels."):
            raise
        return str(error)


def _compiled(source: Source, capability: int) -> Code:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend

    with (
        tempfile.TemporaryDirectory() as folder,
        triton.knobs.cache.scope(),
        triton.knobs.compilation.scope(),
    ):
        # Line numbers would bring the folder's random name into the code.
        triton.knobs.compilation.disable_line_info = True
        triton.knobs.cache.dir = folder  # The result goes to our own cache.
        kernel, generated = source.load(Path(folder))
        signature = {"args": source.argument_types, "pacing": PACING, "G": "constexpr"}
        if source.map_types:
            signature = {"maps": source.map_types} | signature
        pointers = [number for number, kind in enumerate(source.argument_types) if kind.startswith("*")]
        aligned = {(list(signature).index("args"), number): [["tt.divisibility", 16]] for number in pointers}
        options = {"num_warps": source.warps, "num_stages": source.stages, "maxnreg": source.registers}
        options |= {"enable_fp_fusion": False, "enable_reflect_ftz": False}
        if kernel.is_gluon():
            from triton.experimental.gluon._runtime import GluonASTSource as ASTSource
        target = GPUTarget("cuda", capability, 32)
        compiled = triton.compile(ASTSource(kernel, signature, {"G": generated}, aligned), target, options)
        binary, (ptx, pairs) = compiled.asm["cubin"], _PAIRED.subn(_ONE_BY_ONE, compiled.asm["ptx"])
        if pairs:
            backend = make_backend(target)
            binary = backend.make_cubin(ptx, {}, backend.parse_options(options), capability)
        return Code(compiled.name, binary, 32 * compiled.metadata.num_warps, compiled.metadata.shared)
