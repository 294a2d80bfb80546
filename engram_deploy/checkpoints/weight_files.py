"""Weight files as training scripts save them, mapped rather than read."""

import json
import mmap
import re
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from engram_deploy.checkpoints.configs import read_json
from engram_deploy.checkpoints.inner_config import inner_config
from engram_deploy.checkpoints.pickles import LEGACY_MAGIC, Inert, load_inert, pickled_object_error
from engram_deploy.errors import CheckpointError, listing

WEIGHT_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")
_STATE_KEYS = ("state_dict", "model", "model_state_dict", "module")
# Added by DistributedDataParallel, AveragedModel and torch.compile.
_WRAPPERS = ("module", "_orig_mod")
# Every supported model has one of these, so what precedes it is the name of an outer module.
_ANCHOR = re.compile(r"(.*\.)?(?:layers\.0\.norm1|model\.layers\.0\.input_layernorm)\.weight")
_SAFETENSORS_TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
}
_USUAL_NAMES = (  # in order of preference
    ("model.safetensors", "model.safetensors.index.json"),
    ("*.safetensors.index.json",),
    ("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
# What trainers leave beside the weights.
_TRAINER_FILES = re.compile(
    r"(optim|optimizer|(lr_)?scheduler|scaler|rng_state|training_args|.*optim_states)([-_.].*)?\.\w+"
)
_TORCH_ZIP = re.compile(rb"PK\x03\x04.*/data\.pkl", re.S)


@dataclass
class Stored:
    tensors: dict[str, Tensor]
    # The config saved inside the file. It is looked for only if the user has named none.
    read_config: Callable[[], Mapping[str, Any] | None] = lambda: None
    mappings: list[mmap.mmap] = field(default_factory=list)


def find_weights(folder: Path) -> Path:
    files = [path for path in folder.iterdir() if path.is_file() and not path.name.startswith(".")]
    names = [path.name for path in files]
    name = choose_weights(names, folder) or _only([p.name for p in files if _kind(p)], folder)
    if name is None:
        raise CheckpointError(f"{folder} holds no weights: no safetensors or PyTorch file.")
    return folder / name


def choose_weights(names: Collection[str], place: object) -> str | None:
    """The file among `names` that holds the weights or lists their shards, if a name shows it."""
    for patterns in _USUAL_NAMES:
        if found := [name for name in names if any(fnmatch(name, p) for p in patterns)]:
            return _only(found, place)
    found = [name for name in names if name.lower().endswith(WEIGHT_SUFFIXES)]
    return _only([name for name in found if not _TRAINER_FILES.fullmatch(name)] or found, place)


def _only(names: list[str], place: object) -> str | None:
    if len(names) > 1:
        raise CheckpointError(
            f"{place} holds several weight files ({listing(sorted(names))}). "
            "Name the one to use; for shards, name their index.json."
        )
    return names[0] if names else None


def _kind(path: Path) -> str | None:
    with path.open("rb") as file:
        start = file.read(512)
    if _TORCH_ZIP.match(start) or LEGACY_MAGIC in start[:32]:
        return "torch"
    return "safetensors" if start[5:10] == b'\0\0\0{"' else None


def read_weights(path: Path) -> Stored:
    stored = _read_shards(path) if path.name.endswith(".index.json") else _read_file(path)
    stored.tensors = without_wrappers(stored.tensors)
    return stored


def without_wrappers(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Drops an outer module's name, as Lightning adds. Single blocks may be wrapped too."""
    originals: dict[str, str] = {}
    for original in tensors:
        name = ".".join(part for part in original.split(".") if part not in _WRAPPERS)
        if originals.setdefault(name, original) != original:
            raise CheckpointError(f"{originals[name]} and {original} name the same tensor.")
    originals.pop("n_averaged", None)  # AveragedModel's count of updates
    prefixes = sorted(match[1] or "" for match in map(_ANCHOR.fullmatch, originals) if match)
    if len(prefixes) > 1:
        raise CheckpointError(
            f"The weights are those of several models, under {listing(map(repr, prefixes))}. "
            "Save the state dict of the one to deploy."
        )
    prefix = prefixes[0] if prefixes else ""
    # An outer module's counters are left out. Its weights stay, and are refused as unexpected.
    kept = {
        name: tensors[original].detach()
        for name, original in originals.items()
        if name.startswith(prefix) or tensors[original].is_floating_point()
    }
    return {
        name.removeprefix(prefix)
        if name.startswith(prefix)
        else f"{name} (outside {prefix})": tensor
        for name, tensor in kept.items()
    }


def _read_file(path: Path) -> Stored:
    try:
        is_safetensors = (_kind(path) or path.suffix[1:]) == "safetensors"
        return _read_safetensors(path) if is_safetensors else _read_torch(path)
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error}.") from error


def _read_shards(index: Path) -> Stored:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise CheckpointError(f"{index} has no weight_map.")
    readers: list[Callable[[], Mapping[str, Any] | None]] = []
    whole = Stored({}, lambda: next(filter(None, (read() for read in readers)), None))
    for name in sorted(set(map(str, weight_map.values()))):
        if Path(name).name != name or not (index.parent / name).is_file():
            raise CheckpointError(f"{index} lists the shard {name}, which is not in its folder.")
        shard = _read_file(index.parent / name)
        if repeated := sorted(whole.tensors.keys() & shard.tensors.keys()):
            raise CheckpointError(f"{name} repeats tensors of another shard: {listing(repeated)}.")
        whole.tensors |= shard.tensors
        whole.mappings += shard.mappings
        readers.append(shard.read_config)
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
    return Stored(tensors, partial(inner_config, metadata, path), [mapping])


def _read_torch(path: Path) -> Stored:
    saved = load_inert(path)
    if isinstance(saved, Inert):
        raise pickled_object_error(path, saved.name)
    if not isinstance(saved, Mapping):
        raise CheckpointError(f"{path} holds a {type(saved).__name__}, not a state dict.")
    nested = [key for key in _STATE_KEYS if _is_state_dict(saved.get(key))]
    for key in _STATE_KEYS if not nested else ():
        if isinstance(saved.get(key), Inert):
            raise pickled_object_error(path, saved[key].name)
    if len(nested) > 1:
        raise CheckpointError(f"{path} holds weights under each of {listing(nested)}. Keep one.")
    if not nested and not _is_state_dict(saved):
        raise CheckpointError(
            f"{path} holds no state dict, at its top or under {listing(_STATE_KEYS)}. "
            f"Its keys are: {listing(saved)}."
        )
    return Stored(dict(saved[nested[0]] if nested else saved), partial(inner_config, saved, path))


def _is_state_dict(value: object) -> bool:
    return (
        isinstance(value, Mapping)
        and len(value) > 0
        and all(isinstance(k, str) and isinstance(v, Tensor) for k, v in value.items())
    )
