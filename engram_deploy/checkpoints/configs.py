"""Reading and validating config files."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from engram_deploy.errors import CheckpointError, UnsupportedModelError, field_problems

MAX_JSON_BYTES = 64 << 20


def read_bytes(path: Path) -> bytes:
    """A config, index or tokenizer file."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_JSON_BYTES + 1)
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from error
    if len(content) > MAX_JSON_BYTES:
        raise CheckpointError(f"{path} is over the limit of {MAX_JSON_BYTES >> 20} MB for JSON.")
    return content


def read_json(path: Path) -> dict[str, Any]:
    return parse_json(read_bytes(path), str(path))


def parse_json(content: str | bytes, origin: str) -> dict[str, Any]:
    try:
        fields = json.loads(content, object_pairs_hook=_without_conflicts)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{origin} is not valid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise CheckpointError(f"{origin} must hold a JSON object, not a {type(fields).__name__}.")
    return fields


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields and fields[key] != value:
            raise ValueError(f"{key!r} is given twice, as {fields[key]!r:.40} and {value!r:.40}")
        fields[key] = value
    return fields


def validate[Fields: BaseModel](
    model: type[Fields], fields: Mapping[str, Any], what: str = "config"
) -> Fields:
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        raise CheckpointError(f"Invalid {what}: {field_problems(error)}.") from None


def refuse_unsupported(config: Mapping[str, Any], supported: Mapping[str, tuple[Any, ...]]) -> None:
    """Refuses settings that change the computation without changing any tensor's shape."""
    for key, values in supported.items():
        if config.get(key) is not None and config[key] not in values:
            raise UnsupportedModelError(
                f"The config sets {key} to {config[key]!r:.80}, which is not supported.",
                f"this {key}",
            )


def refuse_window(window: int | None, context: int, max_length: int | None) -> None:
    """A sliding window hides nothing from a row that is no longer than it."""
    if window and window < min(context, max_length or context):
        raise UnsupportedModelError(
            f"A sliding_window ({window:,} tokens) is not supported. It never acts on rows of "
            f"that length, so export with --max-length {window} or less, or trace the "
            "model with `export_module`.",
            "a sliding window",
        )
