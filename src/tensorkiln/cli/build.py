"""tensorkiln build"""

from argparse import Namespace
from pathlib import Path

from tensorkiln.cli import building, output
from tensorkiln.frontend.importer import import_model
from tensorkiln.frontend.source import read_model
from tensorkiln.targets.choice import choose_target


def execute(args: Namespace) -> int:
    config = building.config_from(args, building.asked_shapes(args))
    building.check_destination(args.output, args.model)
    target = choose_target(config.target)
    building.build(import_model(read_model(args.model), config.profiles), target, config).save(args.output)
    output.field("wrote", f"{args.output} ({Path(args.output).stat().st_size / 1e6:,.2f} MB)")
    return 0
