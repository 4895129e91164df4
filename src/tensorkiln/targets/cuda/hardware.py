"""What tactics need to know about a GPU."""

from dataclasses import dataclass

#: By compute capability: the most shared memory for one block in KiB, from the CUDA programming guide, and
#: the multiprocessors of a typical device, which stand in when the GPU is not there to be asked.
KNOWN = {
    75: (64, 40),
    80: (163, 108),
    86: (99, 72),
    87: (163, 16),
    89: (99, 58),
    90: (227, 132),
    100: (227, 148),
    120: (99, 84),
}
#: For each type: the compute capability from which Triton multiplies it, and roughly how fast.
PRODUCTS = {
    "fp32": (75, 1),
    "tf32": (80, 6),
    "fp16": (75, 12),
    "bf16": (80, 12),
    "int8": (80, 20),
    "fp8": (89, 20),
}


@dataclass(frozen=True)
class Hardware:
    capability: int
    shared_bytes: int
    multiprocessors: int

    @property
    def overlaps(self) -> bool:
        """Whether it has programmatic dependent launch."""
        return self.capability >= 90
