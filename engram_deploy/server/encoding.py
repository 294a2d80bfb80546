"""Embeddings and predictions: the rows to run, and the entries to answer with."""

import base64
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from engram_deploy.bundle.manifest import Head
from engram_deploy.bundle.ports import LOGITS
from engram_deploy.genomics.embedding import pooled_output
from engram_deploy.genomics.prediction import (
    classifier_head,
    labelled,
    labels_tokens,
    probabilities_of,
)
from engram_deploy.runtimes import Model
from engram_deploy.runtimes.batching import Mean, Output, Row
from engram_deploy.server.choices import Json
from engram_deploy.server.failures import ApiError
from engram_deploy.server.prompts import Prompt, read_prompts
from engram_deploy.server.schemas import EmbeddingBody, PredictionBody
from engram_deploy.server.settings import MAX_INPUTS, MAX_VALUES


@dataclass(frozen=True)
class Work:
    rows: list[Row]
    output: Output
    entry: Callable[[int, np.ndarray], Json]  # from a row's index and its output


def embedding_work(model: Model, body: EmbeddingBody) -> Work:
    output, width = pooled_output(model, body.pooling)
    if body.dimensions not in (None, width):
        message = f"This model's embeddings have {width} dimensions, and cannot be shortened."
        raise ApiError(400, message, "dimensions", "unsupported_parameter")

    def entry(index: int, mean: np.ndarray) -> Json:
        vector = (mean / (np.linalg.norm(mean) or 1) if body.normalize else mean).astype("<f4")
        packs = body.encoding_format == "base64"
        values = base64.b64encode(vector.tobytes()).decode() if packs else vector.tolist()
        return {"object": "embedding", "index": index, "embedding": values}

    rows = _rows(model, _inputs(model, body), first_only=body.pooling == "cls")
    return Work(rows, Mean(output), entry)


def prediction_work(model: Model, body: PredictionBody) -> Work:
    head, by_token, inputs = (
        classifier_head(model),
        labels_tokens(model),
        _inputs(model, body),
    )
    rows = _rows(model, inputs, first_only=not by_token)
    if (count := sum(len(row.positions) for row in rows) * len(head.labels)) > MAX_VALUES:
        message = f"The response would hold {count:,} probabilities, and the limit is"
        raise ApiError(400, f"{message} {MAX_VALUES:,}. Send fewer inputs at once.", "input")

    def entry(index: int, logits: np.ndarray) -> Json:
        fields, values = {"object": "prediction", "index": index}, probabilities_of(head, logits)
        if not by_token:
            return fields | _labelled(head, values)
        tokens = inputs[index].tokens
        spans = tokens.spans.tolist() if tokens else [(p, p + 1) for p in rows[index].positions]
        parts = [
            {"start": start, "end": end} | _labelled(head, own)
            for (start, end), own in zip(spans, values, strict=True)
        ]
        return fields | {"tokens": parts}

    return Work(rows, Output(LOGITS), entry)


def _inputs(model: Model, body: PredictionBody) -> list[Prompt]:
    return read_prompts(model, body.input, "input", MAX_INPUTS, substitutes=not body.strict)


def _rows(model: Model, inputs: list[Prompt], first_only: bool) -> list[Row]:
    """An input's own tokens are those between its start and end tokens, where it has them."""
    starts, ends = (model.codec.start_ids, model.codec.end_ids) if model.codec else ((), ())
    rows = []
    for index, ids in enumerate(prompt.ids for prompt in inputs):
        start = len(starts) * (tuple(ids[: len(starts)]) == starts)
        stop = len(ids) - len(ends) * (tuple(ids[len(ids) - len(ends) :]) == ends)
        if start >= stop:
            raise ApiError(400, f"Input {index} is empty: it has no token of its own.", "input")
        rows.append(Row(np.array(ids), range(1) if first_only else range(start, stop)))
    return rows


def _labelled(head: Head, values: np.ndarray) -> Json:
    return dict(zip(("label", "probabilities"), labelled(head, values), strict=True))
