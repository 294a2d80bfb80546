"""Running an encoder: named inputs in, named outputs out, and no state."""

from collections.abc import Collection, Mapping
from typing import NoReturn

import numpy as np

from engram_deploy.bundle import Bundle
from engram_deploy.bundle.host_tables import open_host_tables
from engram_deploy.bundle.manifest import Encoder
from engram_deploy.errors import InputError, listing
from engram_deploy.runtimes.backends.base import Backend, buffers
from engram_deploy.runtimes.batching.pipeline import Pipeline
from engram_deploy.runtimes.batching.runner import Layout
from engram_deploy.runtimes.batching.steps import encoder_step
from engram_deploy.runtimes.decoding.cache import overflow_error
from engram_deploy.runtimes.inputs import Rows, checked_array, checked_positions

_KEPT_BYTES = 256 << 20  # a call with larger outputs gives its memory back


class EncoderRuntime:
    def __init__(self, bundle: Bundle, encoder: Encoder, backend: Backend) -> None:
        self._encoder, self._backend = encoder, backend
        self._max_length = bundle.manifest.options.max_length
        self._may_overflow = bundle.manifest.options.precision == "fp16"
        self.output_names = [port.name for port in encoder.outputs]
        self.pipeline = Pipeline(bundle, backend, open_host_tables(bundle))

    def outputs(
        self,
        input_ids: Rows,
        inputs: Mapping[str, Rows],
        wanted: Collection[str],
        positions: range | None = None,
        lengths: np.ndarray | None = None,
    ) -> dict[str, np.ndarray]:
        """One call at the inputs' own shape. Padding or cutting them could change the result."""
        known = [port.name for port in self._encoder.inputs]
        if unknown := sorted(set(inputs) - set(known)):
            raise InputError(f"This bundle takes {listing(known, 20)}, and not {listing(unknown)}.")
        if input_ids is None and (input_ids := inputs.get(known[0])) is None:
            raise InputError(f"The token ids, {known[0]}, are missing.")
        ids = checked_array(input_ids, self._encoder.vocab_size, self._max_length)
        self._backend.limits.check(*ids.shape)
        positions = checked_positions(positions, ids.shape[1])
        step = encoder_step(self._encoder, ids, lengths, inputs, wanted, positions)
        size = sum(b.nbytes for b in buffers(self._backend.ports, step.sizes, bool)[1])
        with self.pipeline.runner(keep=size <= _KEPT_BYTES) as runner:
            runner.begin(Layout(len(ids), ids.shape[1], is_one_step=True))
            outputs = runner.start(step, wanted, recurs=False).finish()
        return {name: self._result(name, outputs[name], positions) for name in wanted}

    def _result(self, name: str, values: np.ndarray, positions: range) -> np.ndarray:
        port = self._encoder.output(name)
        if name not in self._encoder.picked and port and port.shape[:2] == ("batch", "length"):
            values = values[:, positions.start : positions.stop].copy()
        if self._may_overflow and not values.max(initial=0) < np.inf:  # the maximum keeps a NaN
            raise overflow_error()
        return values

    def decoder(self) -> NoReturn:
        raise InputError(
            "This bundle is an encoder, so it keeps no state and cannot decode. "
            "Use `logits` or `outputs`. Export a decoder with `export_module(..., cache=True)`."
        )

    def close(self) -> None:
        self.pipeline.clear()
