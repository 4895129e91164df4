"""TensorRT's loggers, and its way to fail: a message, and None or False."""

from __future__ import annotations

import functools
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, TypeVar, cast

from tensorkiln.errors import Error, printable
from tensorkiln.trt.basics import Scoped

F = TypeVar("F", bound=Callable[..., Any])


class ILogger(Scoped):
    class Severity(IntEnum):
        INTERNAL_ERROR, ERROR, WARNING, INFO, VERBOSE = range(5)

    INTERNAL_ERROR, ERROR, WARNING, INFO, VERBOSE = Severity

    def log(self, severity: Severity, msg: str) -> None:
        raise NotImplementedError


class Logger(ILogger):
    def __init__(self, min_severity: ILogger.Severity = ILogger.WARNING) -> None:
        self.min_severity = min_severity

    def log(self, severity: ILogger.Severity, msg: str) -> None:
        for line in msg.split("\n") if severity <= self.min_severity else ():
            prefix = time.strftime(f"[%m/%d/%Y-%H:%M:%S] [TRT] [{'FEWIV'[severity]}]")
            print(prefix, printable(line), file=sys.stderr if severity <= self.WARNING else sys.stdout)


class _Relay(logging.Handler):
    def __init__(self, logger: ILogger) -> None:
        super().__init__()
        self._logger, self._thread = logger, threading.get_ident()

    def emit(self, record: logging.LogRecord) -> None:
        if record.thread == self._thread:
            self._logger.log(
                ILogger.WARNING if record.levelno >= logging.WARNING else ILogger.VERBOSE, record.getMessage()
            )


@contextmanager
def relayed_to(logger: ILogger) -> Iterator[None]:
    """What the compiler has to say goes to the script's logger."""
    log, relay = logging.getLogger("tensorkiln"), _Relay(logger)
    level = log.level
    log.addHandler(relay)
    if getattr(logger, "min_severity", None) == ILogger.VERBOSE:
        log.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        log.removeHandler(relay)
        log.setLevel(level)


def fails_with(result: object) -> Callable[[F], F]:
    """For a method of an object that has a `_logger`."""

    def decorate(method: F) -> F:
        @functools.wraps(method)
        def guarded(self: Any, *args: Any, **options: Any) -> Any:
            try:
                return method(self, *args, **options)
            except Error as error:
                self._logger.log(ILogger.ERROR, f"{type(self).__name__}.{method.__name__}: {error}")
                return result

        return cast(F, guarded)

    return decorate
