"""What a command is made of, and the parts that many of them share."""

from typing import NamedTuple

from tensorkiln.cli.flags import Flag, Section, own, values
from tensorkiln.cli.flags import polygraphy as pg


class Command(NamedTuple):
    """`entry` is MODULE[:FUNCTION]. The help lists the `common` flags first. One that `concludes` ends in a
    line that says PASSED or FAILED."""

    name: str
    summary: str
    usage: str
    example: str
    entry: str
    sections: tuple[Section, ...]
    common: str = ""
    abbreviates: bool = True
    concludes: bool = False
    aliases: tuple[str, ...] = ()

    @property
    def flags(self) -> list[Flag]:
        return [flag for section in self.sections for flag in section.flags]


MODEL = "an .onnx file, or hf:OWNER/REPO/FILE"
BUILT = (own.BUILDING, pg.SHAPES, pg.DATA, pg.BUILDER, pg.LOGGING)
USUAL = "--target --fp16 --int8 --input-shapes --load-inputs"


def common(*flags: Flag) -> Section:
    return Section("common flags", flags)


def written(text: str, required: bool = True) -> Flag:
    return Flag("-o", "--output", required=required, metavar="F", help=text)


def how_many(name: str, text: str, default: int | None = None) -> Flag:
    return Flag(name, type=values.positive, default=default, metavar="N", help=text)
