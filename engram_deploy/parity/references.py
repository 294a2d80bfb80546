"""What a bundle is compared with: the interface, and outputs that the user recorded."""

import math
import re
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import cycle
from pathlib import Path
from typing import Protocol

import numpy as np

from engram_deploy.bundle.ports import HASH_ROWS, INPUT_IDS, LOGITS
from engram_deploy.errors import InputError, listing
from engram_deploy.models.hashing import Hasher
from engram_deploy.models.spec import DecoderSpec, EngramSpec, TracedSpec
from engram_deploy.parity.cases import Case, Extent, at_once, decoder_cases

MAX_RECORDED_BYTES = 8 << 30
RECORDING = "your recording"
Outputs = dict[str, np.ndarray]


class Reference(Protocol):
    name: str  # as the verdict calls it

    def outputs(self, case: Case) -> Outputs:
        """`[entries, values]` by output name, with the rows end to end."""

    def noisy_outputs(self, case: Case, draw: int) -> Outputs:
        """The same under another draw of fp32's rounding errors, or none if it cannot be run."""


def joined(rows: Iterable[Outputs]) -> Outputs:
    parts = list(rows)
    return {name: np.concatenate([row[name] for row in parts]) for name in parts[0]}


@dataclass
class RecordedReference:
    """An .npz of `input_ids`, `logits` and, optionally, each layer's `hash_<layer>`."""

    name = RECORDING
    spec: DecoderSpec
    arrays: Outputs
    _origins: dict[bytes, int] = field(default_factory=dict)  # the recorded row of each drawn one

    def __post_init__(self) -> None:
        if missing := [name for name in (INPUT_IDS, LOGITS) if name not in self.arrays]:
            raise InputError(
                f"The expected file has no {' or '.join(missing)}; it holds "
                f"{listing(self.arrays) or 'nothing'}. Write it with "
                "np.savez(path, input_ids=..., logits=...)."
            )
        ids, logits = self.arrays[INPUT_IDS], self.arrays[LOGITS]
        if ids.ndim != 2 or ids.dtype.kind not in "iu" or ids.size == 0:
            raise InputError(
                f"The expected input_ids must be integers of shape [B, T], not {ids.dtype} of "
                f"shape {list(ids.shape)}."
            )
        shapes = {LOGITS: (*ids.shape, self.spec.vocab_size)}
        if engram := self.spec.engram:
            shapes |= dict.fromkeys(self._hash_names(engram), (*ids.shape, engram.heads))
        for name, shape in shapes.items():
            if name in self.arrays and self.arrays[name].shape != shape:
                raise InputError(
                    f"The expected {name} has shape {list(self.arrays[name].shape)}, but this "
                    f"bundle gives {list(shape)} for those ids."
                )
        if logits.dtype.kind != "f":
            raise InputError(f"The expected logits must be floating-point, not {logits.dtype}.")
        if ids.min() < 0 or ids.max() >= self.spec.vocab_size:
            raise InputError(f"The expected input_ids must be 0 to {self.spec.vocab_size - 1}.")

    def cases(self, extent: Extent) -> list[Case]:
        ids = self.arrays[INPUT_IDS].astype(np.int64)
        if ids.shape[1] > extent.length and not (extent.is_chosen and self.spec.causal):
            raise InputError(
                f"The expected rows have {ids.shape[1]:,} ids; the context holds {extent.length:,}."
            )
        turns = cycle(range(len(ids)))

        def draw(length: int) -> np.ndarray:
            row = next(turns)
            self._origins.setdefault(ids[row, :length].tobytes(), row)
            return ids[row, :length]

        whole = at_once("whole", [draw(extent.length) for _ in ids])
        if not self.spec.causal:  # only a causal model's prefixes have the recorded logits
            return [whole]
        recorded = replace(extent, length=min(extent.length, ids.shape[1]))
        return [whole, *decoder_cases(self.spec, recorded, None, draw)]

    def outputs(self, case: Case) -> Outputs:
        return joined(map(self._row, case.rows))

    def _row(self, ids: np.ndarray) -> Outputs:
        where = self._origins[ids.tobytes()], slice(len(ids))
        outputs = {LOGITS: self.arrays[LOGITS][where].astype(np.float32)}
        if engram := self.spec.engram:
            # For a layer that was not recorded, the graph must at least agree with its manifest.
            computed = np.split(Hasher(engram).rows_from_start(ids), len(engram.layers), axis=1)
            layers = zip(self._hash_names(engram), engram.layers.values(), computed, strict=True)
            parts = [
                self.arrays[name][where].astype(np.int64) + constants.offsets
                if name in self.arrays
                else rows
                for name, constants, rows in layers
            ]
            outputs[HASH_ROWS] = np.concatenate(parts, axis=1)
        return outputs

    def _hash_names(self, engram: EngramSpec) -> list[str]:
        """A traced module's layers are known by their order, and not by their blocks."""
        recorded = [name for name in self.arrays if re.fullmatch(r"hash_[0-9]{1,9}", name)]
        if not (recorded and isinstance(self.spec, TracedSpec)):
            return [f"hash_{layer}" for layer in engram.layers]
        if len(recorded) != len(engram.layers):
            raise InputError(
                f"The expected file has {listing(recorded)}. For a traced bundle, record the hash "
                f"ids of all its {len(engram.layers)} Engram layers, or of none."
            )
        return sorted(recorded, key=lambda name: int(name.removeprefix("hash_")))

    def noisy_outputs(self, case: Case, draw: int) -> Outputs:
        return {}


def read_recording(path: Path) -> Outputs:
    try:
        with zipfile.ZipFile(path) as archive:
            size = math.fsum(member.file_size for member in archive.infolist())
        if size > MAX_RECORDED_BYTES:
            raise ValueError(f"it unpacks to over {MAX_RECORDED_BYTES >> 30} GB")
        with np.load(path, allow_pickle=False) as file:
            arrays = {name: np.asarray(file[name]) for name in file.files}
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile) as error:
        raise InputError(f"Cannot read {path} as an .npz file of arrays: {error}.") from None
    return arrays
