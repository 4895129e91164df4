"""The instruction sets that the one code generator is parameterised by."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Isa:
    """`lanes` is the number of float32 in a vector; `tiles` are the register tiles as (rows, vectors).

    `paired_tiles` leave room for a second line of weights, where some cores have adders beside their multipliers.
    `bf16` and `vnni` say whether it has the dot products for bfloat16 and for bytes, and `sdot` whether it
    has Arm's, in which both operands are signed. `amx` says whether it has Intel's tile registers for both types.
    """

    name: str
    architecture: str
    cpu: str
    features: str
    lanes: int
    tiles: tuple[tuple[int, int], ...]
    paired_tiles: tuple[tuple[int, int], ...] = ()
    bf16: bool = False
    vnni: bool = False
    sdot: bool = False
    amx: bool = False

    def extended(self, suffix: str, features: str, bf16: bool = False) -> "Isa":
        return replace(self, name=self.name + suffix, features=self.features + features, bf16=bf16, vnni=True)


_AVX512 = Isa(
    "avx512",
    "x86_64",
    "x86-64-v4",
    "-prefer-256-bit,+prfchw",
    16,
    ((6, 4), (8, 3), (7, 3), (5, 5), (8, 2), (7, 2), (8, 1), (1, 8)),
    ((8, 2), (7, 2), (9, 2), (10, 2)),
)
_AVX512_BF16 = _AVX512.extended("bf16", ",+avx512vnni,+avx512bf16", bf16=True)
_AVX2 = Isa(
    "avx2", "x86_64", "x86-64-v3", "+avx2,+prfchw", 8, ((6, 2), (4, 3), (5, 2), (8, 1), (1, 8)), ((4, 2),)
)
_NEON = Isa("neon", "aarch64", "generic", "+neon", 4, ((6, 4), (8, 3), (7, 3), (8, 2), (8, 1), (1, 8)))

#: Best first. The runtime holds the CPU features that each one needs.
ISAS = (
    replace(
        _AVX512_BF16, name="amx", features=_AVX512_BF16.features + ",+amx-tile,+amx-int8,+amx-bf16", amx=True
    ),
    _AVX512_BF16,
    _AVX512.extended("vnni", ",+avx512vnni"),
    _AVX512,
    _AVX2.extended("vnni", ",+avxvnni"),
    _AVX2,
    replace(_NEON, name="neondot", features="+neon,+dotprod", sdot=True),
    _NEON,
)
