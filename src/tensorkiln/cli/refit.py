"""tensorkiln refit"""

import time
from argparse import Namespace

from tensorkiln import api
from tensorkiln.cli import building, output
from tensorkiln.cli.destinations import check_destinations, refuse_folders


def execute(args: Namespace) -> int:
    check_destinations(args, args.output)
    refuse_folders(args.output)
    start, data = time.perf_counter(), building.data_from(args) or None
    engine = api.load(args.engine, args.weights, data=data, keep_ranges=args.keep_ranges)
    output.field("target", f"{engine.target}, {engine.precision}")
    output.field("refitted", f"from {args.weights}, in {time.perf_counter() - start:.2f} s with loading")
    engine.save(args.output, strip=args.strip_plan)
    output.wrote(args.output)
    return 0
