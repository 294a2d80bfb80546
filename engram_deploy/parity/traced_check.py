"""Checking a traced decoder's bundle against its live module."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from torch import Tensor, nn

from engram_deploy.bundle import Bundle
from engram_deploy.bundle.manifest import Decoder
from engram_deploy.checkpoints.decoder_calls import every_logit, own_logits
from engram_deploy.checkpoints.decoders import LiveDecoder
from engram_deploy.checkpoints.deepseek_layer import mapping_every_id
from engram_deploy.checkpoints.widening import in_fp32
from engram_deploy.errors import InputError, OutOfMemoryError, reporting_memory
from engram_deploy.parity.cases import (
    STEP_CASES,
    Case,
    Extent,
    module_cost,
    sampled_decoder_cases,
)
from engram_deploy.parity.checks import Run, Settings
from engram_deploy.parity.decoder_cost import decoder_cost
from engram_deploy.parity.descriptions import text_differences
from engram_deploy.parity.module_check import LiveCheck, State
from engram_deploy.parity.noise import fp32_noise
from engram_deploy.parity.pytorch import Kept, outputs_by_row
from engram_deploy.parity.references import Outputs
from engram_deploy.parity.report import Loss
from engram_deploy.parity.samples import Sample, decoder_rows
from engram_deploy.runtimes import Model


class TracedReference:
    """The module's own forward pass over each whole row."""

    name = "your module"

    def __init__(self, decoder: Decoder, module: nn.Module, state: State | None) -> None:
        assert decoder.traced is not None
        self._spec, self._call, self._module = decoder.spec, decoder.traced.call, module
        self._state: Callable[[], AbstractContextManager[None]] = state or (lambda: in_fp32(module))

    def outputs(self, case: Case, draw: int | None = None) -> Outputs:
        module, spec = self._module, self._spec
        with mapping_every_id(module, spec.vocab_size), self._state(), fp32_noise(module, draw):
            return outputs_by_row(case, self._logits, spec, {})

    def noisy_outputs(self, case: Case, draw: int) -> Outputs:
        return self.outputs(case, draw)

    def _logits(self, ids: Tensor, kept: Kept) -> Tensor:
        try:
            with reporting_memory():
                logits = every_logit(self._module, self._call, ids)
                if self._call.last_only:  # this much is known without changing what it does
                    logits[0, -1] = own_logits(self._module, self._call, ids).flatten()
            if logits.shape != (expected := (*ids.shape, self._spec.vocab_size)):
                raise ValueError(
                    f"its logits have the shape {list(logits.shape)}, not {list(expected)}"
                )
            return logits[:, kept]
        except OutOfMemoryError:
            raise
        except Exception as error:
            raise InputError(
                f"The module fails on {ids.shape[1]:,} ids, called as it was at export: "
                f"{type(error).__name__}: {error}. If that is too long for it, export with a lower "
                "max_length."
            ) from error


class TracedCheck(LiveCheck):
    def __init__(
        self, bundle: Bundle, source: LiveDecoder, settings: Settings, sample: Sample
    ) -> None:
        decoder = bundle.manifest.model
        assert isinstance(decoder, Decoder) and decoder.traced is not None
        self._decoder, text = decoder, source.text(decoder.vocab_size)
        super().__init__(bundle, source.module, decoder.traced, settings)
        # A live module brings no tokenizer, from which the stop ids may have come.
        self._problems += text_differences(bundle, text) if source.is_saved else []
        self._sample = decoder_rows(sample, text, decoder.spec, self._options.max_length, bundle)

    def _reference_in(self, state: State | None) -> TracedReference:
        return TracedReference(self._decoder, self._module, state)

    def _cases(self, extent: Extent) -> tuple[list[Case], list[Case]]:
        vocab_size = self._decoder.vocab_size
        long = extent.affordable(lambda n: module_cost(self._module, n, n * vocab_size))
        cases = sampled_decoder_cases(self._decoder.spec, extent, long, self._sample)
        return cases, [case for case in cases if case.name in STEP_CASES]

    def _cost(self, model: Model, actual: Run, extent: Extent) -> Loss | None:
        truth = self._reference_in(None)
        return decoder_cost(model, truth, self._sample, actual, self._settings, self._problems)
