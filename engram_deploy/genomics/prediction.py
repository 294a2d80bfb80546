"""A classifier's labelled probabilities, for each record of a FASTA file or for each token."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from engram_deploy.bundle import PathLike
from engram_deploy.bundle.manifest import Head
from engram_deploy.bundle.ports import LOGITS
from engram_deploy.errors import InputError
from engram_deploy.genomics.pooling import pooled, window_outputs
from engram_deploy.genomics.runners import Runner
from engram_deploy.genomics.windows import Cutting, room
from engram_deploy.runtimes.batching import Output


@dataclass(frozen=True)
class Prediction:
    """What `predict` yields for a FASTA record.

    Attributes:
        id: The first word of the record's header.
        label: The likeliest label. None for a regression, and for a record with no token.
        probabilities: Each label's probability, or a regression's values. It is empty for a record
            with no token.
    """

    id: str
    label: str | None
    probabilities: dict[str, float]


@dataclass(frozen=True)
class TokenPrediction(Prediction):
    """What `predict` yields from a token classifier: a `Prediction` with two more fields.

    Attributes:
        start: The offset of the token's first letter in the record, counted from 0.
        end: The offset just past its last letter.
    """

    start: int
    end: int


def predict(
    model: Runner, fasta: PathLike, *, window: int | None = None, strict: bool = False
) -> Iterator[Prediction]:
    """Runs a sequence or token classifier on each record in a FASTA file.

    From a sequence classifier, a record longer than `window` gets the mean over its windows. See
    docs/genomes.md#predict.

    Args:
        model: A `Model` of a classifier, or `Replicas` of one.
        fasta: As in `score`.
        window: As in `score`.
        strict: As in `score`.

    Yields:
        A `Prediction` for each record in order, or a `TokenPrediction` for each token.

    Raises:
        InputError: The model is not a classifier or an option is invalid, or, during the iteration,
            the file is unreadable or invalid.
    """
    head, size = classifier_head(model), room(model, window)
    by_token = labels_tokens(model)
    cutting = Cutting.centred(size) if by_token else Cutting.tiles(size)
    outputs = (
        (part, None if logits is None else probabilities_of(head, logits))
        for part, logits in window_outputs(
            model, fasta, cutting, Output(LOGITS), strict, not by_token
        )
    )
    if not by_token:
        return (Prediction(name, *labelled(head, values)) for name, values in pooled(outputs))
    return (
        TokenPrediction(part.name, *labelled(head, own), *span)
        for part, values in outputs
        if values is not None
        for own, span in zip(values, part.tokens.spans[part.own].tolist(), strict=True)
    )


def classifier_head(model: Runner) -> Head:
    if not (head := model.bundle.manifest.model.head).labels:
        raise InputError(
            "This bundle is not a classifier: it has no labels. Export a sequence or token "
            "classifier, or give `export_module` its labels."
        )
    return head


def labels_tokens(model: Runner) -> bool:
    described = model.bundle.manifest.model
    return described.kind == "encoder" and LOGITS in described.picked


def probabilities_of(head: Head, logits: np.ndarray) -> np.ndarray:
    logits = logits.astype(np.float64)
    if head.problem == "regression":
        return logits
    if head.problem == "multi_label" or len(head.labels) == 1:
        return np.exp(-np.logaddexp(0, -logits))
    return np.exp(logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True))


def labelled(head: Head, values: np.ndarray | None) -> tuple[str | None, dict[str, float]]:
    if values is None:
        return None, {}
    label = None if head.problem == "regression" else head.labels[values.argmax()]
    return label, dict(zip(head.labels, values.tolist(), strict=True))
