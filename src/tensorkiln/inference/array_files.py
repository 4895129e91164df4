"""A data set of .npz or .npy files. Each is one record, and its result is an .npz file of the same name."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from tensorkiln.data.numpy_files import save_npz
from tensorkiln.data.stored import stored_inputs
from tensorkiln.errors import Error
from tensorkiln.inference.dataset import Part, Source, Window
from tensorkiln.inference.records import Record, storable


def _result_name(source: Source) -> str:
    return source.name[: -len(".npz")] + ".npz"


class ArrayFiles:
    def __init__(self, folder: Path, inputs: Sequence[str]) -> None:
        self.folder, self.inputs = folder, inputs

    def parts(self, sources: Sequence[Source], size: int) -> Iterator[Part]:
        name, count = Counter(map(_result_name, sources)).most_common(1)[0]
        if count > 1:
            raise Error(f"two files in {self.folder} would have their result in {name}\nRename one of them.")
        for number, start in enumerate(range(0, len(sources), size)):
            some = tuple(sources[start : start + size])
            yield Part(number, some, 0, len(some))

    def read(self, part: Part) -> Iterator[Record]:
        for source in part.sources:
            yield self._record(source.unchanged_in(self.folder))

    def _record(self, path: Path) -> Record:
        try:
            ((_, arrays),) = stored_inputs(path, self.inputs)
            # A mapped .npy file would stay open, and be read only when it is computed on.
            return {name: np.array(x) for name, x in arrays.items() if name in self.inputs}
        except Error as error:
            return error

    def label(self, part: Part, place: int) -> str:
        return part.sources[place].name

    def write(self, part: Part, windows: Iterable[Window], folder: Path) -> list[str]:
        names = []
        for window in windows:
            for place, outputs in window:
                names.append(_result_name(part.sources[place]))
                (path := folder / names[-1]).parent.mkdir(parents=True, exist_ok=True)
                save_npz({name: storable(y) for name, y in outputs.items()}, path)
        return names
