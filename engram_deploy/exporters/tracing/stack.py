"""Room on the interpreter's stack, for code that recurses as deeply as PyTorch's tracer."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")
_SLOTS = 1 << 16


def _call(function: Callable[..., _T], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> _T:
    return function(*arguments, **keywords)


_call.__code__ = _call.__code__.replace(co_stacksize=_SLOTS)


def with_room(function: Callable[_P, _T], /, *arguments: _P.args, **keywords: _P.kwargs) -> _T:
    """Calls `function` with half a megabyte of stack already mapped.

    CPython keeps its frames in blocks of 16 kB, which it maps on a call and unmaps on the return.
    A trace crosses their edges tens of thousands of times, which takes a fifth of its time. One
    huge frame gets a block of twice its size, and the frames above it share the rest.
    """
    return _call(function, arguments, keywords)
