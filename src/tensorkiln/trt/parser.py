"""Reading an ONNX model into a network."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorkiln.errors import Error
from tensorkiln.trt.basics import Strict
from tensorkiln.trt.enums import ErrorCode, OnnxParserFlag
from tensorkiln.trt.logger import ILogger
from tensorkiln.trt.network import INetworkDefinition

if TYPE_CHECKING:
    from tensorkiln.frontend.source import Model


class ParserError:
    def __init__(self, code: ErrorCode, error: Error) -> None:
        self._code, self._text, self._origin = code, str(error), getattr(error, "origin", None)

    def code(self) -> ErrorCode:
        return ErrorCode.UNSUPPORTED_NODE if self._origin else self._code

    def desc(self) -> str:
        return self._text

    def node(self) -> int:
        return int(self._origin.position) if self._origin else -1

    def node_name(self) -> str:
        return str(self._origin.name) if self._origin else ""

    def node_operator(self) -> str:
        return str(self._origin.op_type) if self._origin else ""

    def __str__(self) -> str:
        return f"{self.code().name}: {self._text}"

    __repr__ = __str__


class Reader(Strict):
    """What the parser and the parser refitter share: a model from bytes or a file, and a list of errors."""

    _FAILURE = ErrorCode.INVALID_GRAPH

    def __init__(self, logger: ILogger) -> None:
        self._logger, self._errors = logger, list[ParserError]()

    def _read(self, source: Any, path: str | None, use: Callable[[Model], None]) -> bool:
        from tensorkiln.frontend.source import read_model

        code = ErrorCode.MODEL_DESERIALIZE_FAILED
        try:
            model = read_model(source, Path(path).parent if path else None)
            code = self._FAILURE
            use(model)
        except Error as error:
            self._errors.append(ParserError(code, error))
            self._logger.log(ILogger.ERROR, str(error))
            return False
        return True

    @property
    def num_errors(self) -> int:
        return len(self._errors)

    def get_error(self, index: int) -> ParserError:
        return self._errors[index]

    def clear_errors(self) -> None:
        self._errors.clear()


class OnnxParser(Reader):
    def __init__(self, network: INetworkDefinition, logger: ILogger) -> None:
        super().__init__(logger)
        self._network = network

    def _accept(self, model: Model) -> None:
        from tensorkiln.frontend.importer import import_model

        import_model(model)
        self._network._fill(model)

    def parse(self, model: Any, path: str | None = None) -> bool:
        """`path` is that of the model, for its external data."""
        return self._read(model, path, self._accept)

    def parse_from_file(self, model: str) -> bool:
        return self._read(model, None, self._accept)

    def set_flag(self, flag: OnnxParserFlag) -> None:
        self._logger.log(ILogger.INFO, f"{flag} has no effect: it is a switch of TensorRT's parser")
