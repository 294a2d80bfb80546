"""TensorRT fails with False, None or a TypeError, and gives the reason only to its logger."""

import functools
import re
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any

from engram_deploy.errors import BackendError
from engram_deploy.runtimes.backends.device import out_of_memory

_NOT_KERNELS = ("signal", "wait", "shape_call")


class Log:
    def __init__(self, trt: ModuleType) -> None:
        self.problems: list[str] = []  # errors and warnings
        self.kernels: list[str] = []  # one line for each kernel of a finished engine
        log = self

        class Logger(trt.ILogger):  # type: ignore[name-defined]
            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(trt.ILogger.WARNING) and "Int64 binding" not in message:
                    log.problems = [*log.problems[-99:], message]
                elif "LayerType: " in message:
                    layers = re.findall(r"^(Name: .*?LayerType: (\w+).*)", message, re.MULTILINE)
                    log.kernels += [line for line, kind in layers if kind not in _NOT_KERNELS]

        self.logger = Logger()

    def clear(self) -> None:
        self.problems, self.kernels = [], []

    def start[Result](self, constructor: Callable[[Any], Result], what: str) -> Result:
        """A builder or a runtime. The bindings raise TypeError where TensorRT gives them none."""
        started = None
        with suppress(TypeError):
            started = constructor(self.logger)
        return self.check(started, f"start its {what}")

    def check[Result](self, result: Result | None, action: str) -> Result:
        if result is not None and result is not False:
            return result
        reasons = " ".join(self.problems[-5:]) or "It logged no reason."
        self.clear()
        if re.search(r"out ?of ?memory", reasons, re.IGNORECASE):
            raise out_of_memory(f"TensorRT could not {action}")
        raise BackendError(f"TensorRT could not {action}. {reasons}")


@functools.cache
def log_for(trt: ModuleType) -> Log:
    """One for the life of the process: TensorRT keeps the first logger that it is given."""
    return Log(trt)


@contextmanager
def deferring_signals() -> Iterator[Callable[[], bool]]:
    """Holds back Ctrl-C and SIGTERM until the block ends. Yields a test of whether one has come.

    Python would run their handlers inside TensorRT's logger, which swallows what they raise.
    """
    numbers = signal.SIGINT, signal.SIGTERM
    on_main = threading.current_thread() is threading.main_thread()  # only it runs handlers
    handlers = {n: handler for n in numbers if on_main and callable(handler := signal.getsignal(n))}
    arrived: list[int] = []
    for number in handlers:
        signal.signal(number, lambda received, _: arrived.append(received))
    try:
        yield lambda: bool(arrived)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for received in arrived:
            signal.raise_signal(received)
