"""Running a command so that every way in which it ends has a status, and no traceback."""

import os
import signal
import sys
import warnings
from typing import Any, NoReturn

from engram_deploy.errors import EngramDeployError, ParityError, pip_install
from engram_deploy.progress import escape_controls, note, showing_progress

_PARITY_FAILED, _BAD_INPUT, _BUG, _BROKEN_PIPE = 1, 2, 3, 141
_DEBUG = "ENGRAM_DEPLOY_DEBUG"


def run(arguments: list[str] | None) -> NoReturn:
    received: list[int] = []

    def stop(number: int, frame: object) -> NoReturn:
        received.append(number)
        raise KeyboardInterrupt  # unwinding, unlike the default action, removes unfinished files

    def unraisable(event: Any) -> None:
        """A signal was handled inside a finaliser, which cannot raise. It is sent again."""
        if event.exc_type is not KeyboardInterrupt:
            return report(event)
        import threading

        return threading.Timer(0.01, os.kill, (os.getpid(), received[-1])).start()

    numbers = [n for n in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(n) != signal.SIG_IGN]
    handlers = {number: signal.signal(number, stop) for number in numbers}
    report, sys.unraisablehook = sys.unraisablehook, unraisable
    try:
        try:
            _dispatch(arguments)
        finally:
            sys.unraisablehook = report
            for number, handler in handlers.items():
                # Python takes a moment to exit, and would print a traceback for a signal in it.
                signal.signal(number, signal.SIG_DFL if arguments is None else handler)
    except BaseException as error:
        # A library that is interrupted may raise any error of its own.
        sys.exit(128 + received[0] if received else _status(error))
    sys.exit(0)


def _dispatch(arguments: list[str] | None) -> None:
    from engram_deploy.cli.app import app

    with showing_progress(), warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
        app(arguments, prog_name="engram-deploy")


def _status(error: BaseException) -> int:
    """Reports `error`, and gives the exit status for it."""
    if isinstance(error, SystemExit):
        cause = error.__context__
        if isinstance(cause, BrokenPipeError):  # Typer exits with 1 for this, and for an EOFError
            return _BROKEN_PIPE
        if cause and isinstance(cause.__cause__, EOFError):
            return _BAD_INPUT
        return error.code if isinstance(error.code, int) else _BAD_INPUT
    if os.environ.get(_DEBUG):
        sys.excepthook(type(error), error, error.__traceback__)
    status, message = _BAD_INPUT, str(error) or type(error).__name__
    if isinstance(error, ParityError):
        status = _PARITY_FAILED
    elif isinstance(error, ModuleNotFoundError):
        message = (
            f"This command needs {error.name}, which a slim install leaves out. "
            f"Run `{pip_install('export')}`."
        )
    elif isinstance(error, UnicodeEncodeError):
        message = f"Cannot write this text as {error.encoding}. Set PYTHONUTF8=1, or use --json."
    elif not isinstance(error, EngramDeployError | OSError | MemoryError):
        status = _BUG
        message = (
            f"{type(error).__name__}: {message}. This is a bug in engram-deploy. Set {_DEBUG}=1 "
            "for a traceback to report it with."
        )
    print(escape_controls(f"error: {message}"), file=sys.stderr)
    return status
