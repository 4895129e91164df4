"""tensorkiln refit"""

import time
from argparse import Namespace

from tensorkiln import api
from tensorkiln.cli import building, output


def execute(args: Namespace) -> int:
    building.check_destinations(args, args.output)
    start, options = (
        time.perf_counter(),
        {"data": building.data_from(args) or None, "keep_ranges": args.keep_ranges},
    )
    engine = api.load(args.engine, args.weights, **options)
    output.field("target", f"{engine.target}, {engine.precision}")
    output.field("refitted", f"from {args.weights}, in {time.perf_counter() - start:.2f} s with loading")
    engine.save(args.output, strip=args.strip_plan)
    output.field("wrote", args.output)
    return 0
