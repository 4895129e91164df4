"""ONNX Runtime as an independent witness. The oracle shares our frontend, so it could share a misreading."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tensorkiln.accuracy.measure import Truth, judge, relative_error
from tensorkiln.accuracy.sessions import Runner, import_onnxruntime, runner_for
from tensorkiln.errors import Error
from tensorkiln.ir.graph import Graph
from tensorkiln.ir.reference import Evaluation
from tensorkiln.ir.types import Array, is_float

if TYPE_CHECKING:
    from tensorkiln.frontend.source import Model

#: ONNX Runtime's own approximations reach 3e-4, as in Sigmoid near -10.
WITNESS_LIMIT = 1e-3


def _provider(name: str) -> str:
    """From any part of its name."""
    available: list[str] = import_onnxruntime().get_available_providers()
    if not (matches := [each for each in available if name.lower() in each.lower()]):
        raise Error(f"ONNX Runtime has no provider like '{name}'\nIt has {', '.join(available)}.")
    return matches[0]


class Witness:
    """Runs the model as written, with no graph optimisation. `extra` tensors become outputs too.

    `by_the_spec` mends even what ONNX Runtime does on every machine, which those who compare with it want to see.
    """

    def __init__(
        self,
        model: Model,
        extra: Sequence[str] = (),
        providers: Sequence[str] = (),
        by_the_spec: bool = False,
    ) -> None:
        import onnx  # Slow to import, and running a saved engine needs no witness.

        self._providers = list(map(_provider, providers or ["cpu"]))
        graph = model.proto.graph
        kinds = ((tensor.name, tensor.type.tensor_type.elem_type) for tensor in graph.input)
        known = onnx.helper.get_all_tensor_dtypes()
        self._types = {n: onnx.helper.tensor_dtype_to_np_dtype(kind) for n, kind in kinds if kind in known}
        # It cannot return what is made inside a branch or a loop.
        outer = {name for node in graph.node for name in node.output} - {
            tensor.name for tensor in graph.output
        }
        outputs = [onnx.ValueInfoProto(name=name) for name in extra if name in outer]
        # Two serialised messages, joined, parse as their merger.
        self._extra = onnx.ModelProto(graph={"output": outputs}).SerializeToString() if outputs else b""
        self._model, self._by_the_spec = model, by_the_spec
        self._run: Runner | None = None

    def _open(self) -> Any:
        from tensorkiln.surgeon import quirks  # It imports ONNX too.

        runtime, model = import_onnxruntime(), self._model.whole()
        options = runtime.SessionOptions()
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        source: str | bytes = str(model.path)
        proto = quirks.mended(model.proto, quirks.ALL if self._by_the_spec else quirks.ON_SOME_CPUS)
        is_as_saved = proto is model.proto and not self._extra
        if not is_as_saved or not model.path or model.path.parent.resolve() != model.folder:
            source = proto.SerializeToString() + self._extra
            if model.folder:
                key = "session.model_external_initializers_file_folder_path"
                options.add_session_config_entry(key, str(model.folder))
        return runtime.InferenceSession(source, options, providers=self._providers)

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        try:
            run = self._run = self._run or runner_for(self._open())
            # The engine's inputs may have other types than the model's.
            return run({n: x.astype(self._types[n], copy=False) for n, x in feeds.items()})
        except Exception as error:  # ONNX Runtime's exceptions have no base class of their own.
            raise Error(
                f"ONNX Runtime cannot run the model: {str(error).strip().splitlines()[0][:300]}"
            ) from error


def disagreement(found: Array, truth: Truth) -> float | None:
    """The error of the witness's output, if that is more than its approximations explain."""
    error = relative_error(found, truth.oracle)
    if is_float(found.dtype):
        # If the model overflows in its own types, the witness does too, and that is no misreading.
        least = min(error, relative_error(found, truth.own))
        return error if least > max(WITNESS_LIMIT, truth.own_limit) else None
    return None if judge("", found, truth, WITNESS_LIMIT).passed else error


def first_disagreement(model: Model, graph: Graph, feeds: Mapping[str, Array]) -> str | None:
    """The first node whose result the witness and the oracle differ on."""
    theirs = Witness(model, list(graph.tensors), by_the_spec=True).run(feeds)
    ours = Evaluation(graph, feeds, oracle=True, taps=theirs).taps
    for name, node in graph.outline.producers.items():
        if name in ours and relative_error(theirs[name], ours[name]) > WITNESS_LIMIT:
            return f"node {node}"
    return None
