"""Running a decoder: whole passes, batches that the caller drives, and requests."""

import weakref
from collections.abc import Collection, Mapping
from functools import partial
from typing import Self

import numpy as np

from engram_deploy.bundle import Bundle
from engram_deploy.bundle.host_tables import open_host_tables
from engram_deploy.bundle.manifest import Decoder
from engram_deploy.bundle.ports import LOGITS
from engram_deploy.errors import InputError, listing
from engram_deploy.runtimes.backends.base import Backend
from engram_deploy.runtimes.batching import Output, Row
from engram_deploy.runtimes.batching.pipeline import Pipeline
from engram_deploy.runtimes.decoding.batch import Batch
from engram_deploy.runtimes.decoding.cache import Cache
from engram_deploy.runtimes.decoding.pool import RowPool
from engram_deploy.runtimes.decoding.scheduler import Scheduler
from engram_deploy.runtimes.inputs import Rows, checked_array, checked_positions


class DecoderRuntime:
    output_names = (LOGITS,)

    def __init__(self, bundle: Bundle, decoder: Decoder, backend: Backend) -> None:
        self.spec, self._backend = decoder.spec, backend
        self._max_length = bundle.manifest.options.max_length
        tables = open_host_tables(bundle)
        self.open_cache = partial(Cache, backend, decoder, tables)
        self.pipeline = Pipeline(bundle, backend, tables)
        self._batches: weakref.WeakSet[Batch] = weakref.WeakSet()
        limits, exact = backend.limits, bundle.manifest.options.exact
        # Where rounding depends on a step's shape, only whole chunks of a prompt are reused. They
        # are computed as they would be anyway, so that a repeated call repeats its output.
        multiple = 1 if exact else max(limits.max_chunk, 2)
        pool = RowPool(self.open_cache, decoder, limits, self._max_length, multiple)
        self.scheduler = Scheduler(pool, backend, self._max_length)

    def decoder(self) -> Self:
        return self

    def outputs(
        self,
        input_ids: Rows,
        inputs: Mapping[str, Rows],
        wanted: Collection[str],
        positions: range | None = None,
    ) -> dict[str, np.ndarray]:
        if inputs:
            raise InputError(
                f"This bundle takes ids alone, and not {listing(inputs)}. Instead of padding and "
                "masking rows, feed them to a batch at their own lengths."
            )
        ids = checked_array(input_ids, self.spec.vocab_size, self._max_length)
        asked = checked_positions(positions, ids.shape[1])
        logits = np.empty((len(ids), len(asked), self.spec.vocab_size), np.float32)
        for results in self.pipeline.run([Row(row, asked) for row in ids], Output(LOGITS)):
            for row, values in results:
                logits[row] = values
        return {LOGITS: logits}

    def open_batch(self, rows: int, max_length: int) -> Batch:
        self._backend.limits.check(rows, 1 if self.spec.causal else max_length)
        batch = Batch(self.open_cache(rows, max_length), self.spec)
        self._batches.add(batch)
        return batch

    def close(self) -> None:
        self.scheduler.close()
        self.pipeline.clear()
        for batch in list(self._batches):
            batch.close()
