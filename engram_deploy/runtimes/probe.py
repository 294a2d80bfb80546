"""A short run through everything that a backend does, whose outputs two backends must share."""

from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING

import numpy as np

from engram_deploy.bundle.manifest import Encoder
from engram_deploy.bundle.ports import LOGITS
from engram_deploy.runtimes.batching import LogProbabilities, Mean, Output, Row

if TYPE_CHECKING:
    from engram_deploy.runtimes.model import Model

_VERSION = 1  # a recording of another is not used, so raise it with any change to the inputs
_LENGTH, _ROWS = 24, 3
_COLUMNS = 64  # that are kept of an output

# What each part of the probe tries, and `[entries, columns]` of its outputs.
Parts = Iterator[tuple[str, np.ndarray]]


def probe_name(model: "Model") -> str:
    """Probes of one name have the same inputs."""
    return f"probe {_VERSION} of {_length(model)} tokens"


def probe(model: "Model") -> dict[str, np.ndarray]:
    """By what each part tries. The model keeps no memory from it."""
    described, found = model.bundle.manifest.model, dict[str, list[np.ndarray]]()
    if described.kind == "encoder":
        parts = [_calls(model, described)]
        takes_ids_alone = all(port.default is not None for port in described.inputs[1:])
    else:
        parts = [_steps(model)] if described.decodes and _length(model) >= 8 else []
        takes_ids_alone = True
    try:
        for name, values in (x for own in parts + [_passes(model)] * takes_ids_alone for x in own):
            flat = values.reshape(-1, values.shape[-1] if values.ndim > 1 else 1)
            found.setdefault(name, []).append(flat[:, :: -(-flat.shape[1] // _COLUMNS)])
    finally:
        model.clear_cache()
    return {name: np.concatenate(own, dtype=np.float32) for name, own in found.items()}


def scattered(count: int, limit: int, salt: int) -> np.ndarray:
    """Numbers below `limit`. NumPy's generators may change their streams, and this may not."""
    mixed = (np.arange(count, dtype=np.uint64) + np.uint64(1000 * salt + 1)) ** np.uint64(2)
    return ((mixed * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32)) % np.uint64(limit)).astype(int)


def _length(model: "Model") -> int:
    uncut = None if model.bundle.manifest.model.decodes else model.limits.max_step
    return min(_LENGTH, model.max_length, uncut or _LENGTH)


def _steps(model: "Model") -> Parts:
    """An engine may take fewer rows at once, so the entries are put in order by row."""
    entries: list[tuple[int, str, np.ndarray]] = []
    for first in range(0, _ROWS, model.rows_at_once):
        rows = range(first, min(first + model.rows_at_once, _ROWS))
        for name, logits in _steps_of(model, rows):
            entries += [(row, name, own) for row, own in zip(rows, logits, strict=True)]
    for _, name, own in sorted(entries, key=lambda entry: entry[0]):
        yield name, own[None]


def _steps_of(model: "Model", rows: range) -> Iterator[tuple[str, np.ndarray]]:
    length, count = _length(model), len(rows)
    ids = [scattered(length, model.vocab_size, row).tolist() for row in rows]
    with closing(model.open_cache(2 * count, length)) as cache:

        def feed(tokens: list[list[int]]) -> np.ndarray:
            """A row whose logits are not finite keeps its NaN."""
            logits = np.full((len(tokens), model.vocab_size), np.nan, np.float32)
            for step in cache.feed(tokens, LOGITS):
                fed = np.flatnonzero(step.counts)
                logits[step.rows.start + fed] = step.values[fed, 0]
            return logits[-count:]

        prompts = [own[: (length - 4) // (1 + row)] for row, own in zip(rows, ids, strict=True)]
        yield "a prefill of ragged rows", feed(prompts)
        yield "state that is updated in place", feed([own[-1:] for own in ids])
        for step in 2, 3:
            yield "a replayed step", feed([own[-step:][:1] for own in ids])
        for slot in range(count):
            cache.copy_row(count + slot, cache, slot, len(prompts[slot]) + 1)
            cache.rewind(slot, len(prompts[slot]) // 2)
        yield "a rewind", feed([own[-2:] for own in ids])
        yield "a copied prefix", feed([[]] * count + [own[:1] for own in ids])


def _calls(model: "Model", encoder: Encoder) -> Parts:
    """One shape is run, captured and replayed, with another in between to disturb the memory."""
    length = _length(model)
    for salt, size in enumerate([length, length, -(-length // 3), length]):
        inputs = {}
        for number, port in enumerate(encoder.inputs):
            shape = port.sized(batch=1, length=size)
            low, high = (0, port.limit - 1) if port.limit else port.example_range
            shares = scattered(int(np.prod(shape)), 1 << 30, 10 * salt + number) / (1 << 30)
            values = low + shares * (high - low + (port.dtype != "float32"))
            if port is encoder.mask:  # the last token is padding
                real = port.example_range[1] > 0 if port.default is None else port.default
                values = (np.arange(size) < max(size - 1, 1)) == real
            inputs[port.name] = values.reshape(shape).astype(port.dtype)
        for name, values in model.outputs(**inputs).items():
            output = encoder.output(name)
            is_fixed = output and all(isinstance(size, int) for size in output.shape[-1:])
            if values.size and values.dtype.kind == "f":
                yield f"the output {name}", values if is_fixed else values.ravel()


def _passes(model: "Model") -> Parts:
    """As the jobs run them, twice, so that the second time is a replay."""
    described, length = model.bundle.manifest.model, _length(model)
    results: dict[str, Output] = {}
    if described.hidden_state:
        results["pooled embeddings"] = Mean(described.hidden_state[0])
    if described.kind == "decoder" or described.head.mask_id is not None:
        results["log-probabilities"] = LogProbabilities()
    elif described.head.labels:
        results["predictions"] = Output(LOGITS)
    for salt in 1, 2:
        rows = []
        for row in range(_ROWS):
            ids = scattered(-(-length // (1 + row)), model.vocab_size, 100 * salt + row)
            targets = scattered(4 * len(ids), model.vocab_size, salt).reshape(-1, 4)
            rows.append(Row(ids, range(len(ids)), targets))
        for name, result in results.items():
            found = dict(model.run_rows(rows, result))
            yield from ((f"{name} of ragged rows", np.atleast_2d(found[i])) for i in range(_ROWS))
