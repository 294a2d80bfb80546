"""Embedding each record of a FASTA file."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import get_args

import numpy as np

from engram_deploy.bundle import PathLike
from engram_deploy.bundle.ports import HIDDEN
from engram_deploy.errors import InputError, listing
from engram_deploy.genomics.pooling import pooled, window_outputs
from engram_deploy.genomics.runners import Runner
from engram_deploy.genomics.windows import Cutting, room
from engram_deploy.options import Pooling
from engram_deploy.runtimes.batching import Mean


@dataclass(frozen=True, eq=False)
class Embedding:
    """What `embed` yields for a FASTA record.

    Attributes:
        id: The first word of the record's header.
        embedding: An fp32 array of shape `[width]`. It is NaN for a record with no token.
    """

    id: str
    embedding: np.ndarray


def embed(
    model: Runner,
    fasta: PathLike,
    *,
    pooling: Pooling = "mean",
    window: int | None = None,
    strict: bool = False,
) -> Iterator[Embedding]:
    """Computes a vector for each record in a FASTA file, from the model's last hidden state.

    A record longer than `window` gets the mean over its windows. See docs/genomes.md#embed.

    Args:
        model: A `Model` of an encoder or a decoder, or `Replicas` of one.
        fasta: As in `score`.
        pooling: "mean" averages over the record's tokens, without special ones. "cls" takes an
            encoder's start token.
        window: As in `score`.
        strict: As in `score`.

    Yields:
        An `Embedding` for each record, in order.

    Raises:
        InputError: The model has no hidden state or start token to pool, or an option is invalid,
            or, during the iteration, the file is unreadable or invalid.

    Example:
        with ed.load("bundle") as model:
            vectors = {result.id: result.embedding for result in ed.embed(model, "genome.fasta")}
    """
    output, width = pooled_output(model, pooling)
    cutting = Cutting.tiles(room(model, window))
    outputs = window_outputs(model, fasta, cutting, Mean(output), strict, pooling == "cls")
    return (
        Embedding(
            name, np.full(width, np.nan, np.float32) if mean is None else mean.astype(np.float32)
        )
        for name, mean in pooled(outputs)
    )


def pooled_output(model: Runner, pooling: Pooling) -> tuple[str, int]:
    """The name and the width of the last hidden state, if it can be pooled so."""
    if pooling not in get_args(Pooling):
        raise InputError(f"Unknown pooling {pooling!r:.40}. Use {listing(get_args(Pooling))}.")
    found = _hidden_state(model)
    if pooling == "cls" and model.bundle.manifest.model.kind == "decoder":
        raise InputError("In a decoder, the first token sees none of the record. Use mean pooling.")
    if pooling == "cls" and not model.text_codec().start_ids:
        raise InputError("This model puts no start token before a record. Use mean pooling.")
    return found


def _hidden_state(model: Runner) -> tuple[str, int]:
    described = model.bundle.manifest.model
    if described.hidden_state:
        return described.hidden_state
    if described.kind == "decoder":
        raise InputError("This bundle's format has no hidden state. Export the model again.")
    raise InputError(
        f"This bundle has no output {HIDDEN} of shape [batch, length, width]. Export a module that "
        "returns one under that name."
    )
