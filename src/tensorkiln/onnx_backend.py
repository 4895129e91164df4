"""ONNX's standard backend interface. The module itself is a backend, as `onnx.backend.test` expects."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from tensorkiln import api
from tensorkiln.errors import Error
from tensorkiln.runtime.engine import Engine
from tensorkiln.targets.choice import choose_target


class BackendRep(base.BackendRep):
    def __init__(self, engine: Engine, output_names: Sequence[str]) -> None:
        """A model may list one output twice."""
        self.engine, self._names = engine, output_names

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` are arrays by name, in the model's order, or the only one."""
        if not isinstance(inputs, Mapping):
            arrays = inputs if isinstance(inputs, Sequence) else [inputs]
            if len(arrays) != len(self.engine.inputs):
                raise Error(f"the model takes {len(self.engine.inputs)} inputs, and {len(arrays)} were given")
            inputs = {spec.name: array for spec, array in zip(self.engine.inputs, arrays)}
        outputs = self.engine.run({name: _array(given) for name, given in inputs.items()})
        return base.namedtupledict("Outputs", self._names)(*(outputs[name] for name in self._names))


def _array(given: Any) -> Any:
    return onnx.numpy_helper.to_array(given) if isinstance(given, onnx.TensorProto) else np.asarray(given)


class Backend(base.Backend):
    """`device` is "CPU" or "CUDA". Other keywords are those of `tensorkiln.build`."""

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        # ONNX's test runner passes its own tolerances to every backend.
        options = {key: value for key, value in kwargs.items() if key not in ("rtol", "atol")}
        return BackendRep(
            api.build(model, device.lower().removesuffix(":0"), **options),
            [output.name for output in model.graph.output],
        )

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        feeds = dict(zip(filter(None, node.input), map(_array, inputs)))
        types = {name: (onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for name, x in feeds.items()}
        graph = onnx.helper.make_graph(
            [node],
            "node",
            [onnx.helper.make_tensor_value_info(name, *kind) for name, kind in types.items()],
            [onnx.ValueInfoProto(name=name) for name in node.output if name],
        )
        opset = onnx.helper.make_opsetid(
            node.domain, kwargs.pop("opset_version", onnx.defs.onnx_opset_version())
        )
        return cls.prepare(onnx.helper.make_model(graph, opset_imports=[opset]), device, **kwargs).run(feeds)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            return choose_target(device.lower().removesuffix(":0")).device is not None
        except Error:
            return False


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
