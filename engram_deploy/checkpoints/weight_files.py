"""Weight files as training scripts save them, mapped rather than read."""

import json
import mmap
import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from engram_deploy.checkpoints.configs import parse_json, read_json
from engram_deploy.errors import CheckpointError, listing

_STATE_KEYS = ("state_dict", "model", "model_state_dict")
_CONFIG_KEYS = ("config", "model_config", "cfg")
_WRAPPERS = ("module", "_orig_mod")  # added by DistributedDataParallel and torch.compile
_SAFETENSORS_TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
}
# In order of preference. Trainers leave other files beside the weights, such as `optimizer.pt`.
_FOLDER_PATTERNS = (
    ("model.safetensors", "model.safetensors.index.json"),
    ("*.safetensors.index.json",),
    ("pytorch_model.bin", "pytorch_model.bin.index.json"),
    ("*.safetensors", "*.pt", "*.pth", "*.bin", "*.ckpt"),
)
_NOT_WEIGHTS = re.compile(r"\.|optim|scheduler|scaler|rng_state|training_args")


@dataclass
class Stored:
    tensors: dict[str, Tensor]
    config: Mapping[str, Any] | None = None  # saved inside the file
    mappings: list[mmap.mmap] = field(default_factory=list)


def find_weights(folder: Path) -> Path:
    for patterns in _FOLDER_PATTERNS:
        found = sorted(
            path
            for pattern in patterns
            for path in folder.glob(pattern)
            if not _NOT_WEIGHTS.match(path.name)
        )
        if len(found) == 1:
            return found[0]
        if found:
            raise CheckpointError(
                f"{folder} holds several weight files ({listing(path.name for path in found)}). "
                "Name the one to use; for shards, name their index.json."
            )
    raise CheckpointError(f"{folder} holds no weights (.safetensors, .pt, .pth, .bin or .ckpt).")


def read_weights(path: Path) -> Stored:
    stored = _read_shards(path) if path.name.endswith(".index.json") else _read_file(path)
    stored.tensors = without_wrappers(stored.tensors)
    return stored


def without_wrappers(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Drops the wrappers' names wherever they stand: single blocks get compiled too."""
    originals: dict[str, str] = {}
    for original in tensors:
        name = ".".join(part for part in original.split(".") if part not in _WRAPPERS)
        if originals.setdefault(name, original) != original:
            raise CheckpointError(f"{originals[name]} and {original} name the same tensor.")
    return {name: tensors[original].detach() for name, original in originals.items()}


def _read_file(path: Path) -> Stored:
    try:
        return _read_safetensors(path) if path.suffix == ".safetensors" else _read_torch(path)
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error}.") from error


def _read_shards(index: Path) -> Stored:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise CheckpointError(f"{index} has no weight_map.")
    whole = Stored({})
    for name in sorted(set(map(str, weight_map.values()))):
        if Path(name).name != name or not (index.parent / name).is_file():
            raise CheckpointError(f"{index} lists the shard {name}, which is not in its folder.")
        shard = _read_file(index.parent / name)
        if repeated := sorted(whole.tensors.keys() & shard.tensors.keys()):
            raise CheckpointError(f"{name} repeats tensors of another shard: {listing(repeated)}.")
        whole.tensors |= shard.tensors
        whole.mappings += shard.mappings
        whole.config = whole.config or shard.config
    return whole


def _read_safetensors(path: Path) -> Stored:
    try:
        with safetensors.safe_open(path, framework="numpy") as checked:
            metadata = checked.metadata() or {}
    except safetensors.SafetensorError as error:
        raise CheckpointError(f"{path} is truncated or not a safetensors file: {error}.") from None
    # The library maps files writable for torch, which Linux refuses for one larger than memory.
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    data_start = 8 + int.from_bytes(mapping[:8], "little")
    header = json.loads(mapping[8:data_start])
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        first, last = (data_start + offset for offset in entry["data_offsets"])
        if entry["dtype"] not in _SAFETENSORS_TYPES or first == last:
            raise CheckpointError(
                f"{name} is a {entry['dtype']} tensor of shape {entry['shape']}. Only fp32, fp16 "
                "and bf16 weights are supported: export the unquantised model."
            )
        with warnings.catch_warnings(action="ignore"):  # about the buffer being read-only
            flat = torch.frombuffer(
                memoryview(mapping)[first:last], dtype=_SAFETENSORS_TYPES[entry["dtype"]]
            )
        tensors[name] = flat.view(entry["shape"])
    return Stored(tensors, _inner_config(metadata, path), [mapping])


def _read_torch(path: Path) -> Stored:
    try:
        with warnings.catch_warnings(action="ignore"):
            saved = torch.load(
                path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path)
            )
    except Exception as error:  # a damaged pickle can raise anything
        if "unable to mmap" in str(error):  # torch maps it writable, which needs memory to match
            raise CheckpointError(
                f"PyTorch cannot map {path} ({error}). A checkpoint larger than this machine's "
                "memory must be saved as safetensors."
            ) from error
        pickled = re.search(r"GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and pickled:
            raise CheckpointError(
                f"{path} holds a pickled Python object ({pickled[1]}). Loading it could run code, "
                "so it is refused. Where you trust the file, save the weights only: "
                "`torch.save(model.state_dict(), path)`, with the config as a dict or as JSON."
            ) from None
        raise CheckpointError(
            f"{path} is truncated, or is not a PyTorch file of weights only "
            f"({type(error).__name__})."
        ) from error
    if not isinstance(saved, Mapping):
        raise CheckpointError(f"{path} holds a {type(saved).__name__}, not a state dict.")
    nested = [key for key in _STATE_KEYS if _is_state_dict(saved.get(key))]
    if len(nested) > 1:
        raise CheckpointError(f"{path} holds weights under each of {listing(nested)}. Keep one.")
    if not nested and not _is_state_dict(saved):
        raise CheckpointError(
            f"{path} holds no state dict, at its top or under {listing(_STATE_KEYS)}. "
            f"Its keys are: {listing(saved)}."
        )
    return Stored(dict(saved[nested[0]] if nested else saved), _inner_config(saved, path))


def _is_state_dict(value: object) -> bool:
    return (
        isinstance(value, Mapping)
        and len(value) > 0
        and all(isinstance(k, str) and isinstance(v, Tensor) for k, v in value.items())
    )


def _inner_config(saved: Mapping[str, Any], path: Path) -> Mapping[str, Any] | None:
    """The model's config among a file's extras. One without a vocabulary is the trainer's."""
    for key in _CONFIG_KEYS:
        config = saved.get(key)
        if isinstance(config, str) and config.lstrip().startswith("{"):
            config = parse_json(config, f"The config inside {path}")
        if isinstance(config, Mapping) and "vocab_size" in config:
            return config
    return None
