"""`polygraphy run MODEL --tensorkiln`: our engine as one of Polygraphy's runners."""

import time
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

from polygraphy.backend.base import BaseRunner
from polygraphy.common import TensorMetadata
from polygraphy.logger import G_LOGGER
from polygraphy.tools.args import ModelArgs
from polygraphy.tools.args.base import BaseRunnerArgs
from polygraphy.tools.script import make_invocable

import tensorkiln as tk


class TensorkilnRunner(BaseRunner):  # type: ignore[misc]
    """Builds an ONNX model with the `options` of `tensorkiln.build`, or loads an engine."""

    def __init__(self, model: str, name: str | None = None, **options: Any) -> None:
        super().__init__(name=name, prefix="tensorkiln-runner")
        self._model, self._options = model, options

    def activate_impl(self) -> None:
        from tensorkiln.runtime.file import is_engine

        try:
            if is_engine(self._model):
                self.engine = tk.load(self._model, target=self._options.get("target"))
            else:
                self.engine = tk.build(self._model, **self._options)
        except tk.Error as error:
            G_LOGGER.critical(str(error))
        G_LOGGER.info(f"tensorkiln runs on {self.engine.target}, in {self.engine.precision}")

    def get_input_metadata_impl(self) -> Any:
        from tensorkiln.benchmark.layers import fixed_sizes

        metadata = TensorMetadata()
        for spec in self.engine.inputs:
            metadata.add(spec.name, spec.dtype, fixed_sizes(spec.shape))
        return metadata

    def infer_impl(self, feed_dict: Mapping[str, Any]) -> OrderedDict[str, Any]:
        start = time.perf_counter()
        try:
            outputs = self.engine.run(dict(feed_dict))
        except tk.Error as error:
            G_LOGGER.critical(str(error))
        self.inference_time = time.perf_counter() - start
        return OrderedDict(outputs)

    def deactivate_impl(self) -> None:
        self.engine.close()


class TensorkilnArgs(BaseRunnerArgs):  # type: ignore[misc]
    """
    tensorkiln Inference: running inference with tensorkiln.

    Depends on:

        - ModelArgs
    """

    def get_name_opt_impl(self) -> tuple[str, str]:
        return "tensorkiln", "tensorkiln"

    def add_parser_args_impl(self) -> None:
        self.group.add_argument("--tensorkiln-target", help="cpu or cuda (default: the GPU if there is one)")
        self.group.add_argument(
            "--tensorkiln-precision",
            help="fp32, tf32, fp16, bf16, or a precision plan (default: as --fp16, --bf16 and --tf32 permit)",
        )
        self.group.add_argument(
            "--tensorkiln-outputs", nargs="+", help="inner tensors to return too, as patterns"
        )

    def parse_impl(self, args: Any) -> None:
        types = [name for name in ("fp16", "bf16", "tf32", "int8", "fp8") if getattr(args, name, None)]
        taps = ["*"] if args.tensorkiln_outputs == ["mark", "all"] else args.tensorkiln_outputs
        self._options = {
            "target": args.tensorkiln_target,
            "precision": args.tensorkiln_precision or "+".join(types) or None,
            "taps": taps,
            # Eight bits are calibrated on the inputs that Polygraphy was given.
            "data": getattr(args, "load_inputs_paths", None) or None,
            "calibration_cache": getattr(args, "calibration_cache", None),
        }

    def add_to_script_impl(self, script: Any) -> None:
        script.add_import(imports=[TensorkilnRunner.__name__], frm=__name__)
        script.add_runner(
            make_invocable(TensorkilnRunner.__name__, self.arg_groups[ModelArgs].path, **self._options)
        )


def argument_groups() -> Sequence[Any]:
    return [TensorkilnArgs()]
