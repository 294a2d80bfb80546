"""Checking a traced bundle against its live module.

A bundle that rounds is checked in steps, as a checkpoint's is: the module with the stored numbers
equals each graph in exact arithmetic; the backend is as close to that as rounding allows; and the
rounding keeps within its budget.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial

import numpy as np
from torch import nn

from engram_deploy.bundle import Bundle
from engram_deploy.bundle.manifest import CUDA_GRAPH_FILE, Encoder, TracedFrom
from engram_deploy.bundle.ports import LOGITS
from engram_deploy.checkpoints.encoders import LiveEncoder
from engram_deploy.parity.cases import SAMPLE, Case, Extent
from engram_deploy.parity.checks import (
    Noise,
    Run,
    Settings,
    compare_exactly,
    reference_errors,
    run_bundle,
    run_reference,
)
from engram_deploy.parity.cost import loss_for
from engram_deploy.parity.descriptions import encoder_differences
from engram_deploy.parity.encoder import ModuleReference, flattened
from engram_deploy.parity.exact_graph import open_exact
from engram_deploy.parity.graph_check import (
    check_backend,
    check_exact_graph,
    graph_noise,
    other_graph,
)
from engram_deploy.parity.references import Outputs, Reference
from engram_deploy.parity.report import CaseResult, Findings, Loss
from engram_deploy.parity.samples import Sample
from engram_deploy.parity.stored_module import StoredModule
from engram_deploy.parity.tolerances import Tolerance
from engram_deploy.runtimes import Model
from engram_deploy.runtimes.text import make_codec, open_codec

_SHORT = 256  # tokens in a case that is also run on the graph that the backend does not use
_UNMASKED_WIDTHS = 24, 27  # CUDA's graph takes another branch at a multiple of 8
_MASKED_SHARE = 0.15
_RANDOM_ROWS, _RANDOM_LENGTH = 32, 64

# Entered for each run of the module, in place of `in_fp32`.
State = Callable[[], AbstractContextManager[None]]


class LiveCheck(ABC):
    def __init__(
        self, bundle: Bundle, module: nn.Module, described: Encoder | TracedFrom, settings: Settings
    ) -> None:
        self._bundle, self._module, self._settings = bundle, module, settings
        self._options, self._stored = (
            bundle.manifest.options,
            StoredModule(module, bundle, described),
        )
        self._problems: list[str] = []

    def run(self, model: Model) -> Findings:
        """`model` is the bundle on its backend or, with none, its graph in exact arithmetic."""
        reference = self._reference_in(self._stored.rounded if self._options.rounds else None)
        extent, threads = Extent.of(model, self._settings.check_length), self._settings.threads
        cases, few = self._cases(extent)
        found = Findings(reference, reference.name, cases, problems=self._problems)
        expected = run_reference(reference.outputs, cases, "Running the module")
        actual = run_bundle(model, cases, "Running the bundle")
        noise = partial(self._noise, model.graph_name, found, expected)
        check_backend(model, threads, found, expected, actual, noise)
        if graph := other_graph(self._bundle, model.graph_name):
            found.cases += check_exact_graph(
                self._bundle, graph, threads, reference, expected, few, self._problems, graph
            )
        if self._options.rounds:
            found.loss = self._cost(model, actual, extent)
        return found

    @abstractmethod
    def _reference_in(self, state: State | None) -> Reference: ...

    @abstractmethod
    def _cases(self, extent: Extent) -> tuple[list[Case], list[Case]]:
        """All of them, and the few that are also run on the graph that the backend does not use."""

    @abstractmethod
    def _cost(self, model: Model, actual: Run, extent: Extent) -> Loss | None: ...

    def _noise(self, graph: str, found: Findings, expected: Run, int8_inputs: bool) -> Noise:
        open_graph = partial(open_exact, self._bundle, graph, self._settings.threads)

        def with_int8_inputs(case: Case, draw: int) -> dict[str, np.ndarray]:
            rounded = partial(self._stored.rounded, draw)
            return self._reference_in(rounded).outputs(case)

        sources: list[Noise] = [partial(reference_errors, expected, with_int8_inputs)] * int8_inputs
        sources += [graph_noise(open_graph, found, expected)] * (self._options.precision != "fp32")

        def errors(cases: Sequence[Case], draw: int) -> list[Tolerance]:
            return [error for source in sources for error in source(cases, draw)]

        return errors


class EncoderCheck(LiveCheck):
    def __init__(
        self, bundle: Bundle, source: LiveEncoder, settings: Settings, sample: Sample
    ) -> None:
        encoder = bundle.manifest.model
        assert isinstance(encoder, Encoder)
        super().__init__(bundle, source.module, encoder, settings)
        self._encoder, self._drawing = encoder, ModuleReference(encoder, source.module)
        self._problems += encoder_differences(bundle, source)
        codec = make_codec(source.text.spec, source.text.tokenizer, False) or open_codec(bundle)
        self._sample = sample.framed_rows(codec, encoder.vocab_size, self._options.max_length)
        self._sampled: list[Case] = []

    def run(self, model: Model) -> Findings:
        found, encoder = super().run(model), self._encoder
        has_defaults = all(port.default is not None for port in encoder.inputs[1:])
        is_faulty = any(result.divergence for result in found.cases)  # it may not even load
        if CUDA_GRAPH_FILE in encoder.takes_lengths and has_defaults and not is_faulty:
            found.cases += self._unmasked(found.reference)
        return found

    def _unmasked(self, reference: Reference) -> list[CaseResult]:
        """The branches of CUDA's graph that a step takes when it promises to have no masks."""
        rng, cases = np.random.default_rng(0), []
        for width in dict.fromkeys(min(n, self._options.max_length) for n in _UNMASKED_WIDTHS):
            ids = rng.integers(self._encoder.vocab_size, size=(2, width))
            cases.append(whole := self._drawing.case_of(f"2 x {width}, unmasked", ids, None))
            if self._encoder.picked:
                kept = np.broadcast_to(np.arange(width) == 0, ids.shape)
                cases.append(replace(whole, name=f"{whole.name}, first", kept=kept, asked=range(1)))

        def outputs(case: Case) -> Outputs:
            ids = np.array(case.rows)
            found = model.padded_outputs(ids, np.full(len(ids), ids.shape[1]), case.asked)
            return flattened(self._encoder.outputs, case, found)

        expected = run_reference(reference.outputs, cases, "Running the module")
        with open_exact(self._bundle, CUDA_GRAPH_FILE, self._settings.threads) as model:
            actual = run_reference(outputs, cases, f"Running {CUDA_GRAPH_FILE} without masks")
        results, _ = compare_exactly(reference, expected, actual)
        return [result.labelled(CUDA_GRAPH_FILE) for result in results]

    def _reference_in(self, state: State | None) -> Reference:
        return ModuleReference(self._encoder, self._module, state)

    def _cases(self, extent: Extent) -> tuple[list[Case], list[Case]]:
        self._sampled, drawn = (
            self._masked(SAMPLE, self._sample, extent),
            self._drawing.cases(extent),
        )
        few = [case for case in drawn if len(case.rows[0]) <= _SHORT or case.asked]
        return drawn + self._sampled, few

    def _masked(self, name: str, rows: Sequence[np.ndarray], extent: Extent) -> list[Case]:
        """Rows of one length run together. A masked model is judged where it must predict."""
        rng, mask_id = np.random.default_rng(0), self._encoder.head.mask_id
        cases: list[Case] = []
        for length in dict.fromkeys(min(len(ids), extent.length) for ids in rows):
            alike = [ids[:length] for ids in rows if min(len(ids), extent.length) == length]
            for start in range(0, len(alike), extent.rows):
                ids = np.array(alike[start : start + extent.rows])
                share = _MASKED_SHARE * (mask_id is not None)
                masked = np.asarray(rng.random(ids.shape) < share)
                masked[:, length // 2] = mask_id is not None
                ids[masked] = mask_id or 0
                label = f"{name}, part {len(cases) + 1}" if cases else name
                cases.append(self._drawing.case_of(label, ids, masked if masked.any() else None))
        return cases

    def _cost(self, model: Model, actual: Run, extent: Extent) -> Loss | None:
        cases = self._sampled
        sample = SAMPLE if cases else "random ids"
        if not cases:
            size = _RANDOM_ROWS, _RANDOM_LENGTH
            rows = np.random.default_rng(0).integers(self._encoder.vocab_size, size=size)
            cases = self._masked(sample, list(rows), extent)
            actual = run_bundle(model, cases, "Measuring the rounding")
        expected = run_reference(self._drawing.outputs, cases, "Running the source")
        floats = [port.name for port in self._encoder.outputs if port.dtype == "float32"]
        name = LOGITS if LOGITS in floats else next(iter(floats), None)
        loss = None
        if name is not None and all(name in actual.of(case) for case in cases):
            true, found = (
                np.concatenate([run.of(case)[name] for case in cases]) for run in (expected, actual)
            )
            measure = loss_for(self._encoder.head, name, true)
            loss = measure(true, found, sample, self._options, self._settings)
        if loss is None:
            self._problems.append("The rounding could not be measured: there is no finite output.")
        return loss
