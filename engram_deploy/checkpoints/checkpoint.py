"""A source in the reference model's terms, and the checks that get it there."""

import math
import mmap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from engram_deploy.bundle.dtypes import DTYPES
from engram_deploy.checkpoints.text import Text, TextSource
from engram_deploy.errors import CheckpointError, listing
from engram_deploy.models.backbone import Transformer
from engram_deploy.models.spec import EngramSpec, ModelSpec
from engram_deploy.models.unfilled import unfilled

EMBEDDING, HEAD = "token_emb.weight", "output.weight"
_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_CHUNK_ELEMENTS = 1 << 22

Accept = Callable[[EngramSpec | None], None]


class OtherTensorsError(CheckpointError):
    """The stored tensors do not have the names that the config implies."""


@dataclass(frozen=True)
class Checkpoint:
    spec: ModelSpec
    tensors: dict[str, Tensor]  # under the reference model's names; no head where it is tied
    largest: dict[str, float]  # each tensor's largest magnitude, under its name in the source
    labels: dict[str, str]  # the name in the source of each of `tensors`
    text_source: TextSource = field(default_factory=TextSource)
    module: nn.Module | None = None  # the user's live model, if that was the source
    base: "Checkpoint | None" = None  # the model without its adapter, if it has one
    mappings: tuple[mmap.mmap, ...] = ()

    @property
    def text(self) -> Text:
        return self.text_source.text

    def reference(self) -> Transformer:
        return Transformer.from_tensors(self.spec, self.tensors)

    def release_pages(self) -> None:
        """Stops counting the mapped files against this process. The tensors stay valid."""
        if hasattr(mmap, "MADV_DONTNEED"):
            for mapping in self.mappings:
                mapping.madvise(mmap.MADV_DONTNEED)


def torch_type(name: str) -> torch.dtype:
    return getattr(torch, DTYPES[name].name)


def row_chunks(tensor: Tensor) -> Iterator[Tensor]:
    """`tensor` in pieces of whole rows, each small enough to copy."""
    rows = max(1, _CHUNK_ELEMENTS // max(1, math.prod(tensor.shape[1:])))
    yield from tensor.split(rows)


def check_tensors(
    spec: ModelSpec,
    stored: Mapping[str, Tensor],
    stored_name: Callable[[str], str],
    *,
    may_tie: bool,
) -> Checkpoint:
    """Matches `stored` against what `spec` needs, name by name and shape by shape.

    `stored_name` gives the source's name for each of the reference model's, so that errors speak
    the user's terms. `may_tie` says that the embedding and the head may be stored just once.
    """
    with unfilled():
        needed = Transformer(spec).state_dict()
    names = {name: stored_name(name) for name in needed}
    if may_tie:
        for name, twin in (EMBEDDING, HEAD), (HEAD, EMBEDDING):
            if names[name] not in stored and names[twin] in stored:
                names[name] = names[twin]
    offsets = {name: names.pop(name) for name in needed if name.endswith(".offsets")}
    largest = match_tensors(
        stored,
        {label: needed[name].shape for name, label in names.items()},
        {label: needed[name].tolist() for name, label in offsets.items()},
        "ngram_orders, gapped_patterns, n_heads_per_order and table_size_targets",
    )
    tensors = {name: stored[label] for name, label in names.items()}
    tied = torch.equal(tensors[EMBEDDING], tensors[HEAD])
    if tied:
        del tensors[HEAD]
    return Checkpoint(spec.model_copy(update={"tied": tied}), tensors, largest, names)


def match_tensors(
    stored: Mapping[str, Tensor],
    shapes: Mapping[str, Sequence[int]],
    offsets: Mapping[str, Sequence[int]],
    table_fields: str,
) -> dict[str, float]:
    """Refuses `stored` unless it has just these `shapes`. Returns each one's largest magnitude.

    `offsets` follow from the config's `table_fields`. Where stored, they are evidence about them.
    """
    _check_names(set(shapes), set(stored) - set(offsets))
    for label, values in offsets.items():
        if label in stored and stored[label].tolist() != list(values):
            raise CheckpointError(
                f"{label} contradicts the config: the stored offsets are "
                f"[{listing(stored[label].flatten().tolist())}], and the config gives "
                f"[{listing(values)}]. Check {table_fields}."
            )
    for label, shape in shapes.items():
        if list(stored[label].shape) != list(shape):
            raise CheckpointError(
                f"{label} has shape {list(stored[label].shape)}, but the config needs "
                f"{list(shape)}. Is this the config the model was trained with?"
            )
    return {label: largest_magnitude(label, stored[label]) for label in shapes}


def _check_names(needed: set[str], stored: set[str]) -> None:
    problems = []
    if missing := sorted(needed - stored):
        problems.append(f"Missing tensors: {listing(missing)}.")
    if unexpected := sorted(stored - needed):
        problems.append(f"Unexpected tensors: {listing(unexpected)}.")
    if problems:
        raise OtherTensorsError(" ".join(["The weights do not match the config.", *problems]))


def largest_magnitude(label: str, tensor: Tensor) -> float:
    """Reads the whole tensor, and refuses it unless it is floating-point and finite."""
    if tensor.dtype not in _FLOATS or tensor.layout != torch.strided or tensor.is_meta:
        raise CheckpointError(
            f"{label} is a {tensor.dtype} tensor ({tensor.layout}, on {tensor.device}). Only dense "
            "fp32, fp16 and bf16 weights are supported: export the unquantised model."
        )
    largest = 0.0
    for chunk in row_chunks(tensor):
        low, high = (float(bound) for bound in torch.aminmax(chunk.float()))
        if not (math.isfinite(low) and math.isfinite(high)):
            raise CheckpointError(
                f"{label} holds non-finite values (NaN or infinity). Training may have diverged: "
                "export an earlier checkpoint."
            )
        largest = max(largest, -low, high)
    return largest
