"""The winners of contests between tactics, in a form that can be kept with a project or sent to another machine."""

from __future__ import annotations

import json
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tensorkiln.errors import Error
from tensorkiln.files import PathLike, own_file, replacing

FORMAT = "tensorkiln timing cache"


@dataclass
class TimingCache:
    """Each key covers the kernel, the device and the code generator, so an entry never serves where it is wrong."""

    contests: dict[str, dict[str, Any]] = field(default_factory=dict)

    @classmethod
    def parse(cls, content: bytes, label: PathLike) -> TimingCache:
        try:
            contests = json.loads(content)["contests"] if content.strip() else {}
            for each in contests.values():
                each["times"] = {str(tactic): float(seconds) for tactic, seconds in each["times"].items()}
                each["winner"], each["device"] = str(each["winner"]), str(each["device"])
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise Error(
                f"{label} is a damaged timing cache\nDelete it, and it will be made again."
            ) from error
        return cls(contests)

    @classmethod
    def load(cls, path: PathLike) -> TimingCache:
        """A file that is missing is empty. One that is TensorRT's is left alone, and ours lies beside it."""
        own = own_file(path, FORMAT)
        if own != Path(path):
            logging.getLogger("tensorkiln").warning(
                "%s is another program's, so timings are kept in %s", path, own
            )
        return cls._read(own)

    @classmethod
    def _read(cls, path: Path) -> TimingCache:
        return cls.parse(path.read_bytes() if path.is_file() else b"", path)

    @property
    def devices(self) -> set[str]:
        return {each["device"] for each in self.contests.values()}

    def serialised(self) -> bytes:
        return json.dumps(
            {"format": FORMAT, "contests": dict(sorted(self.contests.items()))}, indent=1
        ).encode()

    def save(self, path: PathLike) -> None:
        with replacing(own_file(path, FORMAT)) as file:
            file.write(self.serialised())

    def add_to(self, path: PathLike) -> None:
        """The file keeps the entries that other builds gave it."""
        TimingCache(self._read(own_file(path, FORMAT)).contests | self.contests).save(path)
