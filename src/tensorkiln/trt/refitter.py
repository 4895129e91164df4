"""Staging new weights by their ONNX names, and applying them all or not at all."""

from __future__ import annotations

import math
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorkiln import refitting
from tensorkiln.errors import Error
from tensorkiln.ir.types import Array
from tensorkiln.runtime.dlpack import LEGACY_STREAM, Tensor
from tensorkiln.trt import memory
from tensorkiln.trt.basics import Strict, Weights
from tensorkiln.trt.engine import ICudaEngine
from tensorkiln.trt.enums import DataType, ErrorCode, TensorLocation, WeightsRole
from tensorkiln.trt.logger import ILogger, fails_with, relayed_to
from tensorkiln.trt.parser import Reader
from tensorkiln.weight_files import weights_of

if TYPE_CHECKING:
    from tensorkiln.frontend.source import Model

_PRODUCT = {1: WeightsRole.KERNEL, 2: WeightsRole.BIAS}
#: By operator, the role of each input. The others' weights are CONSTANT layers, named after themselves.
_ROLES = {"Conv": _PRODUCT, "ConvTranspose": _PRODUCT, "Gemm": _PRODUCT, "MatMul": _PRODUCT}


class Refitter(Strict):
    weights_validation = True

    def __init__(self, engine: ICudaEngine, logger: ILogger) -> None:
        if not engine.refittable:
            raise Error("the engine is not refittable\nBuild it with BuilderFlag.REFIT.")
        self._engine, self._logger = engine, logger
        self._specs = engine._blueprint.changeable
        self._staged: dict[str, Tensor] = {}

    def get_all_weights(self) -> list[str]:
        return list(self._specs)

    def get_missing_weights(self) -> list[str]:
        """Any subset will do."""
        return []

    def get_missing(self) -> tuple[list[str], list[WeightsRole]]:
        return [], []

    def get_weights_prototype(self, weights_name: str) -> Weights:
        if spec := self._specs.get(weights_name):
            return Weights(DataType.of(spec.dtype), 0, math.prod(spec.shape))
        self._logger.log(ILogger.WARNING, self._unknown(weights_name))
        return Weights(DataType.FLOAT, 0, -1)

    def _unknown(self, name: str) -> str:
        try:
            refitting.check(self._engine._blueprint, {name: np.zeros(0)})
        except Error as error:
            if name not in self._engine._blueprint.by_name:
                advice = "\nTensorRT's parser makes such weights, and none is needed here."
                return str(error) + advice * name.startswith("tmp_")
        return f"'{name}' cannot be changed: it is unused, or the model's structure depends on it"

    @fails_with(False)
    def set_named_weights(
        self, name: str, weights: Any, location: TensorLocation = TensorLocation.HOST
    ) -> bool:
        """They may be flat. Those on the host are copied now, and those on the GPU when they are applied."""
        if not (spec := self._specs.get(name)):
            raise Error(self._unknown(name))
        given = weights.array if isinstance(weights, Weights) else np.asarray(weights)
        dtype, size = (weights.dtype.dtype, weights.size) if given is None else (given.dtype, given.size)
        if (dtype, size) != (spec.dtype, math.prod(spec.shape)):
            raise Error(f"there are {size:,} numbers of type {dtype}, and the model has {spec}")
        if (
            given is not None
            and given.ndim > 1
            and given.squeeze().shape != tuple(n for n in spec.shape if n != 1)
        ):
            raise Error(
                f"the array has shape {list(given.shape)}, and the model has {spec}\nPass it in that shape, or flat."
            )
        on_gpu = given is None and location == TensorLocation.DEVICE and memory.family().startswith("cuda")
        array = (
            memory.view(name, weights.address, spec.shape, dtype, on_gpu)
            if given is None
            else given.reshape(spec.shape)
        )
        self._staged[name] = array if on_gpu else np.array(array)
        return True

    def get_named_weights(self, weights_name: str) -> Array | None:
        return np.asarray(self._staged[weights_name]).reshape(-1) if weights_name in self._staged else None

    def unset_named_weights(self, weights_name: str) -> bool:
        return self._staged.pop(weights_name, None) is not None

    @cached_property
    def _by_role(self) -> dict[tuple[str, WeightsRole], str]:
        import onnx

        nodes = onnx.load_model_from_string(self._engine._blueprint.model).graph.node
        roles = {
            (node.name or node.output[0], role): node.input[place]
            for node in nodes
            for place, role in _ROLES.get(node.op_type, {}).items()
            if place < len(node.input) and node.input[place] in self._specs
        }
        taken = set(roles.values())
        return roles | {(name, WeightsRole.CONSTANT): name for name in self._specs if name not in taken}

    def get_all(self) -> tuple[list[str], list[WeightsRole]]:
        return [layer for layer, _ in self._by_role], [role for _, role in self._by_role]

    @fails_with(False)
    def set_weights(self, layer_name: str, role: WeightsRole, weights: Any) -> bool:
        is_constant = role in (WeightsRole.CONSTANT, WeightsRole.ANY) and layer_name in self._specs
        if not is_constant and (layer_name, role) not in self._by_role:
            raise Error(
                f"no layer '{layer_name}' has weights in the role {role.name}\n"
                "Use set_named_weights, with a name from the ONNX model."
            )
        return self.set_named_weights(layer_name if is_constant else self._by_role[layer_name, role], weights)

    @fails_with(False)
    def refit_cuda_engine(self) -> bool:
        """If it fails, the engine has its old weights, and the new ones are still staged."""
        with relayed_to(self._logger):
            self._engine._refit(self._staged)
        if self._staged and any(
            each.scheme for each in self._engine._blueprint.precision_plan.layers.values()
        ):
            self._logger.log(
                ILogger.WARNING, "as in TensorRT, the 8-bit layers keep the ranges of the old weights"
            )
        self._staged = {}
        return True

    @fails_with(False)
    def refit_cuda_engine_async(self, stream_handle: Any) -> bool:
        if memory.family().startswith("cuda"):
            from tensorkiln.runtime import device

            device.wait(memory.address_in(stream_handle) or LEGACY_STREAM)
        return self.refit_cuda_engine()


class OnnxParserRefitter(Reader):
    _FAILURE = ErrorCode.REFIT_FAILED

    def __init__(self, refitter: Refitter, logger: ILogger) -> None:
        super().__init__(logger)
        self._refitter = refitter

    def _stage(self, model: Model) -> None:
        blueprint = self._refitter._engine._blueprint
        weights = weights_of(model, blueprint)
        refitting.check(blueprint, weights)
        self._refitter._staged |= weights

    def refit_from_file(self, model: str) -> bool:
        return self._read(model, None, self._stage)

    def refit_from_bytes(self, model: Any, path: str | None = None) -> bool:
        return self._read(model, path, self._stage)
