"""The errors users see. Each message names the cause and, where there is one, the fix."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


class EngramDeployError(Exception):
    """Base of every error this package raises on purpose."""


class CheckpointError(EngramDeployError):
    """The source cannot be read, contradicts its config, or uses an unsupported feature."""


class ExportError(EngramDeployError):
    """The model cannot be written with these options, or to this place."""


class BundleError(EngramDeployError):
    """The bundle is missing, damaged or of a newer format."""


class BackendError(EngramDeployError):
    """The backend is unavailable, or cannot run this bundle."""


class InputError(EngramDeployError, ValueError):
    """Ids, text or options that the model cannot take."""


class ParityError(EngramDeployError):
    """A fresh export does not equal its source."""


def listing(names: Iterable[object], limit: int = 5) -> str:
    """The first few of `names`, with a count of the rest."""
    items = [str(name) for name in names]
    rest = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + rest


def field_problems(error: "ValidationError") -> str:
    """A pydantic error as one line of `field: problem` entries."""
    problems = []
    for item in error.errors()[:5]:
        field = ".".join(map(str, item["loc"]))
        message = item["msg"].removeprefix("Value error, ")
        if item["type"] != "missing" and isinstance(item["input"], str | int | float | None):
            message += f" (got {item['input']!r:.60})"
        problems.append(f"{field}: {message}" if field else message)
    return "; ".join(problems)
