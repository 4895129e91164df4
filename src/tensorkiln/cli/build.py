"""tensorkiln build, and tensorkiln convert"""

from argparse import Namespace
from pathlib import Path

from tensorkiln.cli import building, output
from tensorkiln.frontend.importer import import_model
from tensorkiln.frontend.source import read_model
from tensorkiln.precision.export import write_quantised
from tensorkiln.targets.choice import choose_target


def execute(args: Namespace) -> int:
    config = building.config_from(args, building.asked_shapes(args))
    building.check_destinations(args, args.output)
    target, model = choose_target(config.target), read_model(args.model)
    build = building.build(import_model(model, config.profiles, config.refittable), target, config, args)
    kind = getattr(args, "convert_to", "trt") or Path(args.output).suffix.lower().removeprefix(".")
    if kind == "onnx":
        output.field(
            "quantised", f"{write_quantised(model, build.graph, build.choices(), args.output)} nodes"
        )
    else:
        build.engine.save(args.output, strip=args.strip_plan)
    output.field("wrote", f"{args.output} ({Path(args.output).stat().st_size / 1e6:,.2f} MB)")
    return 0
