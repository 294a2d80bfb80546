"""From whatever the user names to a checked `Checkpoint`."""

import dataclasses
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from engram_deploy.bundle import PathLike, user_path
from engram_deploy.checkpoints.checkpoint import Accept, Checkpoint, OtherTensorsError
from engram_deploy.checkpoints.configs import read_json
from engram_deploy.checkpoints.hub import hub_id, locate
from engram_deploy.checkpoints.huggingface import (
    is_huggingface,
    read_huggingface,
    spec_from_huggingface,
)
from engram_deploy.checkpoints.live_calls import unwrapped
from engram_deploy.checkpoints.native import read_native, spec_from_config
from engram_deploy.checkpoints.peft import locate_adapter, with_adapter
from engram_deploy.checkpoints.text import TextSource
from engram_deploy.checkpoints.weight_files import (
    Stored,
    find_weights,
    read_weights,
    without_wrappers,
)
from engram_deploy.errors import CheckpointError, UnsupportedModelError, listing
from engram_deploy.models.spec import ModelSpec
from engram_deploy.progress import progress

Source = str | os.PathLike[str] | nn.Module
_TRACE_IT = (
    "If it is not a LLaMA-style decoder, build it in Python and trace it with "
    "`export_module(..., cache=True)`."
)
ConfigLike = object  # a JSON file's path, a mapping, a dataclass or a namespace


def read_checkpoint(
    source: Source,
    config: ConfigLike = None,
    adapter: PathLike | None = None,
    accept: Accept = lambda engram: None,
    *,
    revision: str | None = None,
    trained_base: bool = False,
    max_length: int | None = None,
) -> Checkpoint:
    """Reads and checks `source`. A `config` replaces any that the source has.

    `accept` may refuse the Engram layers, before minutes are spent on reading their tables.
    `max_length` lets settings pass that act only on longer rows.
    """
    if not isinstance(source, str | os.PathLike | nn.Module):
        raise CheckpointError(
            f"The source is a {type(source).__name__}. Give a folder, a weights file, "
            "a Hugging Face id or an nn.Module."
        )
    for path in source, adapter:  # a mistyped path is reported before anything is downloaded
        if path is not None and not isinstance(path, nn.Module):
            hub_id(path)
    given = None if config is None else _config_fields(config)
    adapter_path = locate_adapter(adapter, trained_base)
    if isinstance(source, nn.Module):
        checkpoint = _read_module(unwrapped(source), given, accept, max_length)
    else:
        checkpoint = _read_files(source, given, accept, revision, max_length)
    if adapter_path is None:
        return checkpoint
    with progress("Reading the adapter"):
        return with_adapter(checkpoint, adapter_path, accept)


def _read_module(
    module: nn.Module, config: Mapping[str, Any] | None, accept: Accept, max_length: int | None
) -> Checkpoint:
    if config is None and not hasattr(module, "config"):
        raise CheckpointError(f"A live module needs its config: pass config=. {_TRACE_IT}")
    config = _config_fields(module.config) if config is None else config
    tensors = {n: t if t.is_meta else t.cpu() for n, t in module.state_dict().items()}
    with _pointing_to_tracing(tensors):
        accept((spec := _spec(config, max_length)).engram)
        checkpoint = _reader(config)(spec, without_wrappers(tensors))
    generation = getattr(module, "generation_config", None)
    return dataclasses.replace(
        checkpoint,
        text_source=TextSource(
            config, spec.vocab_size, generation=generation and _as_dict(generation)
        ),
        module=module,
    )


def _read_files(
    source: PathLike,
    config: Mapping[str, Any] | None,
    accept: Accept,
    revision: str | None,
    max_length: int | None,
) -> Checkpoint:
    def check(folder: Path) -> None:
        file = folder / "config.json"
        if is_huggingface(fields := config or (read_json(file) if file.is_file() else {})):
            _spec(fields, max_length)

    path = locate(source, revision, check)
    weights = find_weights(path) if path.is_dir() else path
    with (
        progress("Reading the checkpoint"),
        _pointing_to_tracing((stored := read_weights(weights)).tensors),
    ):
        config = _own_config(weights, stored, max_length) if config is None else config
        accept((spec := _spec(config, max_length)).engram)
        return dataclasses.replace(
            _reader(config)(spec, stored.tensors),
            text_source=TextSource(
                {**config, "name_or_path": source}, spec.vocab_size, weights.parent
            ),
            mappings=tuple(stored.mappings),
        )


@contextmanager
def _pointing_to_tracing(names: Collection[str]) -> Iterator[None]:
    """A model of another kind fails in many ways: in its config, or in the names of its tensors."""
    try:
        yield
    except CheckpointError as error:
        has_llama_layers = any(name.endswith((".wq.weight", ".q_proj.weight")) for name in names)
        if isinstance(error, UnsupportedModelError) or (
            has_llama_layers and not isinstance(error, OtherTensorsError)
        ):
            raise
        raise CheckpointError(f"{error} {_TRACE_IT}") from error


def _reader(config: Mapping[str, Any]) -> Callable[[ModelSpec, Mapping[str, Tensor]], Checkpoint]:
    return read_huggingface if is_huggingface(config) else read_native


def _own_config(weights: Path, stored: Stored, max_length: int | None) -> Mapping[str, Any]:
    own = stored.read_config()
    file = weights.with_name("config.json")
    beside = read_json(file) if file.is_file() else None
    if own is None:
        if beside is None:
            raise CheckpointError(
                f"{weights} has no config inside it and no config.json beside it. "
                "Name one with --config."
            )
        return beside
    if beside is None or "vocab_size" not in beside:
        return own
    inner, outer = _spec(own, max_length), _spec(beside, max_length)
    if differing := [name for name, value in inner if value != getattr(outer, name)]:
        raise CheckpointError(
            f"The config inside {weights} and {file} disagree on {listing(differing)}. "
            "Name the right one with --config, or move the file away."
        )
    return {**own, **beside}


def _spec(config: Mapping[str, Any], max_length: int | None) -> ModelSpec:
    read = spec_from_huggingface if is_huggingface(config) else spec_from_config
    return read(config, max_length)


def _config_fields(config: ConfigLike) -> Mapping[str, Any]:
    if isinstance(config, str | os.PathLike):
        return read_json(user_path(config))
    fields = _as_dict(config)
    if fields.get("engram"):
        fields["engram"] = _as_dict(fields["engram"])
    return fields


def _as_dict(config: Any) -> dict[str, Any]:
    if isinstance(config, Mapping):
        return dict(config)
    if hasattr(config, "to_dict"):  # a transformers config
        return dict(config.to_dict())
    if dataclasses.is_dataclass(config) and not hasattr(config, "__dict__"):  # it has slots
        return {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    if hasattr(config, "__dict__"):
        return dict(vars(config))
    raise CheckpointError(
        f"A config must be a JSON file, a dict or a dataclass, not {config!r:.60}."
    )
