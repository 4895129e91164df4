"""The time and the peak memory of an INT8 build whose images are streamed.

python benchmarks/calibration.py vit 64
"""

import argparse
import resource
import time
from pathlib import Path

import models
import samples

import tensorkiln as tk


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("name", choices=models.NAMES)
    parser.add_argument("count", type=int)
    parser.add_argument("--folder", type=Path, default=models.FOLDER)
    args = parser.parse_args()
    shapes = {key: x.shape for key, x in models.sample_inputs(args.name).items()}

    def report(what):
        megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"{what} after {time.perf_counter() - start:.1f} s, with a peak of {megabytes:.0f} MB")

    def stream():
        yield from samples.real_inputs(args.name, "calibration", args.count)
        report("calibrated")

    start = time.perf_counter()
    engine = tk.build(args.folder / f"{args.name}.onnx", "cpu", "int8", shapes, data=stream())
    report(f"built ({engine.precision_plan.summary})")


if __name__ == "__main__":
    main()
