"""The instruction sets that the one code generator is parameterised by."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Isa:
    """`lanes` is the number of float32 in a vector; `tiles` are the register tiles as (rows, vectors)."""

    name: str
    architecture: str
    cpu: str
    features: str
    lanes: int
    tiles: tuple[tuple[int, int], ...]


#: Best first. The runtime holds the CPU features that each one needs.
ISAS = (
    Isa(
        "avx512",
        "x86_64",
        "x86-64-v4",
        "-prefer-256-bit",
        16,
        ((6, 4), (8, 3), (7, 3), (5, 5), (8, 2), (8, 1), (1, 8)),
    ),
    Isa("avx2", "x86_64", "x86-64-v3", "", 8, ((6, 2), (4, 3), (5, 2), (8, 1), (1, 8))),
    Isa("neon", "aarch64", "generic", "+neon", 4, ((6, 4), (8, 3), (7, 3), (8, 2), (8, 1), (1, 8))),
)
