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


@dataclass(frozen=True)
class Hardware:
    capability: int
    shared_bytes: int
    multiprocessors: int

    @property
    def overlaps(self) -> bool:
        """Whether it has programmatic dependent launch."""
        return self.capability >= 90
