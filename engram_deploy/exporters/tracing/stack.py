"""Room on the interpreter's stack, for code that recurses as deeply as PyTorch's tracer."""

from collections.abc import Callable
from typing import Any

_SLOTS = 1 << 16


def _call[T](function: Callable[..., T], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> T:
    return function(*arguments, **keywords)


_call.__code__ = _call.__code__.replace(co_stacksize=_SLOTS)


def with_room[**P, T](function: Callable[P, T], /, *arguments: P.args, **keywords: P.kwargs) -> T:
    """Calls `function` with half a megabyte of stack already mapped.

    CPython keeps its frames in blocks of 16 kB, which it maps on a call and unmaps on the return.
    A trace crosses their edges tens of thousands of times, which takes a fifth of its time. One
    huge frame gets a block of twice its size, and the frames above it share the rest.
    """
    return _call(function, arguments, keywords)
