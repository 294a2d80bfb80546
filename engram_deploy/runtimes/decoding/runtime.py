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
from engram_deploy.runtimes.decoding.batch import Batch
from engram_deploy.runtimes.decoding.cache import Cache
from engram_deploy.runtimes.decoding.pool import RowPool
from engram_deploy.runtimes.decoding.scheduler import Scheduler
from engram_deploy.runtimes.inputs import Rows, checked_positions, checked_rectangle


class DecoderRuntime:
    output_names = (LOGITS,)

    def __init__(self, bundle: Bundle, decoder: Decoder, backend: Backend) -> None:
        self.spec, self._backend = decoder.spec, backend
        self._max_length = bundle.manifest.options.max_length
        self.open_cache = partial(Cache, backend, decoder, open_host_tables(bundle))
        self._batches: weakref.WeakSet[Batch] = weakref.WeakSet()
        limits, exact = backend.limits, bundle.manifest.options.exact
        # Where rounding depends on a step's shape, only whole chunks of a prompt are reused. They
        # are computed as they would be anyway, so that a repeated call repeats its output.
        multiple = 1 if exact else max(limits.max_chunk, 2)
        pool = RowPool(self.open_cache, decoder, limits, self._max_length, multiple)
        self.scheduler = Scheduler(pool, limits, backend.ports, self._max_length)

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
        rows = checked_rectangle(input_ids, self.spec.vocab_size, self._max_length)
        asked = checked_positions(positions, len(rows[0]))
        logits = np.empty((len(rows), len(asked), self.spec.vocab_size), np.float32)
        size = self._backend.limits.rows_at_once
        for start in range(0, len(rows), size):
            group = rows[start : start + size]
            with self.open_batch(len(group), len(rows[0])) as batch:
                for row, values in enumerate(batch.feed_all(group), start):
                    logits[row] = values[asked.start : asked.stop]
        return {LOGITS: logits}

    def open_batch(self, rows: int, max_length: int) -> Batch:
        self._backend.limits.check(rows, 1 if self.spec.causal else max_length)
        batch = Batch(self.open_cache(rows, max_length), self.spec)
        self._batches.add(batch)
        return batch

    def close(self) -> None:
        self.scheduler.close()
        for batch in list(self._batches):
            batch.close()
