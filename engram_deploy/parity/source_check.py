"""Checking a decoder's bundle against its source: a checkpoint, or the user's live module.

A bundle that rounds is checked in steps, each at the tightest tolerance that it allows:
the source equals our model; that model with the stored numbers equals each graph in exact
arithmetic; the backend is as close to it as PyTorch is; and the rounding keeps within its budget.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch

from engram_deploy.bundle import Bundle
from engram_deploy.bundle.manifest import Decoder
from engram_deploy.checkpoints import Checkpoint
from engram_deploy.models.spec import ModelSpec
from engram_deploy.options import Precision
from engram_deploy.parity.cases import (
    STEP_CASES,
    Case,
    Extent,
    decoder_length,
    sampled_decoder_cases,
)
from engram_deploy.parity.checks import (
    Noise,
    Run,
    Settings,
    compare_exactly,
    compare_within,
    reference_errors,
    run_bundle,
    run_reference,
)
from engram_deploy.parity.decoder_cost import decoder_cost
from engram_deploy.parity.descriptions import differences
from engram_deploy.parity.exact_graph import read_graph
from engram_deploy.parity.graph_check import check_backend, check_exact_graph, other_graph
from engram_deploy.parity.noise import ActivationOverflow, rounding_activations
from engram_deploy.parity.pytorch import LiveReference, ModelReference
from engram_deploy.parity.references import Outputs, Reference
from engram_deploy.parity.report import CaseResult, Findings
from engram_deploy.parity.scrambled_hash import check_hash
from engram_deploy.parity.stored_model import StoredModel
from engram_deploy.parity.tolerances import ANY_FINITE, Tolerance
from engram_deploy.runtimes import Model


class SourceCheck:
    def __init__(
        self,
        bundle: Bundle,
        decoder: Decoder,
        source: Checkpoint,
        settings: Settings,
        sample: list[np.ndarray],
    ) -> None:
        self._bundle, self._source, self._settings, self._sample = bundle, source, settings, sample
        self._options, self._stored = bundle.manifest.options, StoredModel(source, bundle, decoder)
        owner = source.base or source
        self._live = None if owner.module is None else LiveReference(owner.module, owner.spec)
        self._speaks_for_itself = bool(self._live and self._live.is_exact and not source.base)
        assert isinstance(decoder.spec, ModelSpec)
        self._problems = differences(bundle, decoder.spec, source)

    def run(self, model: Model) -> Findings:
        """`model` is the bundle on its backend or, with none, its graph in exact arithmetic."""
        options, cases, graph = self._options, self._cases(model), model.graph_name
        self._check_source(cases)
        reference = self._stored_reference(graph)
        name = self._live.name if self._live else ModelReference.name
        if self._live and self._source.base:
            name += ", with the adapter added by our model"
        found = Findings(reference, name, cases, problems=self._problems)
        expected = run_reference(reference.outputs, cases, "Running PyTorch")
        self._source.release_pages()
        actual = run_bundle(model, cases, "Running the bundle")

        def noise(int8_inputs: bool) -> Noise:
            assert isinstance(reference, ModelReference)
            # CUDA keeps an fp16 bundle's residual stream in fp16.
            stream = options.precision == "fp16"
            return self._noise(reference, expected, options.precision, stream, int8_inputs)

        check_backend(model, self._settings.threads, found, expected, actual, noise)
        found.cases += self._check_other_graph(graph, cases, expected)
        if options.rounds:
            found.loss = decoder_cost(
                model, self._truth, self._sample, actual, self._settings, self._problems
            )
        found.hash_check = check_hash(self._source, self._sample) if self._sample else None
        return found

    def _cases(self, model: Model) -> list[Case]:
        spec, extent = self._source.spec, Extent.of(model, self._settings.check_length)
        long = decoder_length(spec, extent, whole_rows=self._live is not None)
        return sampled_decoder_cases(spec, extent, long, self._sample)

    @cached_property
    def _truth(self) -> Reference:
        if self._live and self._speaks_for_itself:
            return self._live
        return ModelReference(self._source.reference())

    def _stored_reference(self, graph: str) -> Reference:
        if not self._options.rounds:
            return self._truth
        norm = read_graph(self._bundle, graph).graph.initializers.get("norm.weight")
        narrow = norm is not None and norm.dtype is not None and norm.dtype.itemsize == 2
        return ModelReference(self._stored.rounded(narrow))

    def _check_source(self, cases: list[Case]) -> None:
        """Wherever our model stands between the source and the bundle, it is held to the source."""
        if self._live and (self._options.rounds or not self._speaks_for_itself):
            ours = ModelReference((self._source.base or self._source).reference())
            self._require(
                self._live, ours, cases, "The module does not compute what its config describes"
            )
        if self._stored.is_rearranged:
            plain, moved = (
                ModelReference(model)
                for model in (self._source.reference(), self._stored.unrounded())
            )
            self._require(plain, moved, cases[:1], "Rescaling has changed the model")

    def _require(
        self, source: Reference, ours: ModelReference, cases: list[Case], problem: str
    ) -> None:
        expected = run_reference(source.outputs, cases, "Running the source")
        actual = run_reference(ours.outputs, cases, "Running our model of it")
        if isinstance(source, LiveReference) and not source.is_exact:
            # On a GPU, fp32 products may be TF32, which has the digits of fp16.
            precision: Precision = "bf16" if source.dtype == torch.bfloat16 else "fp16"
            noise = self._noise(ours, actual, precision, stream=True, int8_inputs=False)
            results, _ = compare_within(noise, expected, actual)
        else:
            results, _ = compare_exactly(ours, expected, actual)
        if divergence := next((result.divergence for result in results if result.divergence), None):
            self._problems.append(f"{problem}: {divergence}.")

    def _check_other_graph(
        self, running: str, cases: list[Case], expected: Run
    ) -> list[CaseResult]:
        if (graph := other_graph(self._bundle, running)) is None:
            return []
        few, reference = [c for c in cases if c.name in STEP_CASES], self._stored_reference(graph)
        if self._options.precision != "fp32":
            expected = run_reference(reference.outputs, few, "Running PyTorch")
        return check_exact_graph(
            self._bundle,
            graph,
            self._settings.threads,
            reference,
            expected,
            few,
            self._problems,
            graph,
        )

    def _noise(
        self,
        ours: ModelReference,
        plain: Run,
        precision: Precision,
        stream: bool,
        int8_inputs: bool,
    ) -> Noise:
        """`plain` has the outputs of `ours` with no rounding. An overflow is a problem."""
        quantizer = self._stored.quantizer if int8_inputs else None

        def noisy(case: Case, draw: int) -> Outputs:
            with rounding_activations(ours.model, precision, draw, stream, quantizer):
                return ours.outputs(case)

        def errors(cases: Sequence[Case], draw: int) -> list[Tolerance]:
            try:
                return reference_errors(plain, noisy, cases, draw)
            except ActivationOverflow as overflow:
                name, side, value = overflow.args
                self._problems.append(
                    f"The {side} of {self._source.labels.get(name, name)} reaches {value:.3g}, "
                    "which overflows fp16 on a GPU. Export again with such input as the sample, "
                    "or use bf16."
                )
                return [ANY_FINITE]

        return errors
