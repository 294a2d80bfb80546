"""Finding the model's config among the extras that a training script saved with its weights."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from engram_deploy.checkpoints.configs import parse_json
from engram_deploy.checkpoints.native import NativeConfig
from engram_deploy.checkpoints.pickles import Inert
from engram_deploy.errors import CheckpointError, listing

_CONFIG_KEYS = ("config", "model_config", "cfg")
_TRAINER_KEYS = ("model_args", "args", "hyper_parameters", "hparams")
_REQUIRED = (
    {name for name, field in NativeConfig.model_fields.items() if field.is_required()},
    {"model_type", "vocab_size", "hidden_size"},
)
_MAX_DEPTH, _MAX_VALUES = 16, 1 << 20  # a pickle can nest an object in itself, or many times over
_MAX_ARRAY = 4096


def inner_config(saved: Mapping[str, Any], path: Path) -> Mapping[str, Any] | None:
    """The one whole config at any depth or, failing that, a partial one with a vocabulary."""
    reader, extras = _Reader(path), {}
    for key in *_CONFIG_KEYS, *_TRAINER_KEYS:
        value = saved.get(key)
        if isinstance(value, str) and value.lstrip().startswith("{") and key in _CONFIG_KEYS:
            value = parse_json(value, f"The config inside {path}")
        extras[key] = reader.plain(value)
    for keys in _CONFIG_KEYS, _TRAINER_KEYS:
        found = {place: c for key in keys for place, c in _whole_configs(key, extras[key])}
        first = next(iter(found.values()), None)
        if any(repr(config) != repr(first) for config in found.values()):
            raise CheckpointError(
                f"{path} holds several configs, under {listing(found)}. Name one with --config."
            )
        if first:
            return first
    partial = (extras[key] for key in _CONFIG_KEYS)
    return next((c for c in partial if isinstance(c, dict) and "vocab_size" in c), None)


def _whole_configs(place: str, value: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    if not isinstance(value, dict):
        return
    if any(names <= value.keys() for names in _REQUIRED):
        yield place, value
        return
    for key, part in value.items():
        for inner, config in _whole_configs(f"{place}.{key}", part):
            beside = {"engram": value["engram"]} if isinstance(value.get("engram"), dict) else {}
            yield inner, beside | config


class _Reader:
    def __init__(self, path: Path) -> None:
        self._path, self._left = path, _MAX_VALUES

    def plain(self, value: Any, depth: int = 0) -> Any:
        """`value` in dicts, lists and scalars. What cannot be read so stays an object."""
        self._left -= 1
        if self._left < 0:
            raise CheckpointError(f"The config inside {self._path} is too large. Use --config.")
        if depth > _MAX_DEPTH:
            return object()
        if isinstance(value, Inert):
            return self.plain(_content(value), depth + 1)
        if isinstance(value, Mapping):
            return {key: self.plain(part, depth + 1) for key, part in value.items()}
        if isinstance(value, list | tuple):
            return [self.plain(part, depth + 1) for part in value]
        return value


def _content(pickled: Inert) -> Any:
    match pickled.name.replace("._core.", ".core."), pickled.arguments, pickled.state:
        case "numpy.core.multiarray.scalar", (Inert() as dtype, bytes(data)), _:
            return _numbers(dtype, (), data)
        case "numpy.core.multiarray._reconstruct", _, (
            _,
            shape,
            Inert() as dtype,
            False,
            bytes(data),
        ):
            return _numbers(dtype, shape, data)
        case _, _, {"_content": content} | {"_val": content}:  # OmegaConf's containers and values
            return content
        case _, _, (None | dict() as attributes, dict(slots)):
            return (attributes or {}) | slots
        case _, _, dict(attributes):
            return attributes
        case _, (str(value) | int(value) | float(value),), None:  # an enum's member
            return value
    return f"<{pickled.name}>"


def _numbers(dtype: Inert, shape: Any, data: bytes) -> Any:
    match dtype.arguments, dtype.state:
        case (str(code), *_), (_, "<" | ">" | "|" as order, *_) if len(data) <= 8 * _MAX_ARRAY:
            if re.fullmatch(r"[biufU][0-9]{1,3}", code):
                try:
                    return np.frombuffer(data, order + code).reshape(shape).tolist()
                except (TypeError, ValueError):
                    pass
    return "<numpy.ndarray>"
