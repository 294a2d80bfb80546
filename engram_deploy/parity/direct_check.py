"""Checking a bundle against a reference that cannot be rounded: a recording, or a traced module."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from engram_deploy.bundle import Bundle
from engram_deploy.bundle.ports import LOGITS
from engram_deploy.parity.cases import Case, Extent
from engram_deploy.parity.checks import (
    Noise,
    Settings,
    compare,
    compare_exactly,
    compare_within,
    errors_of,
    run_bundle,
    run_reference,
)
from engram_deploy.parity.cost import budget_for, context_gain, loss_of
from engram_deploy.parity.exact_graph import open_exact
from engram_deploy.parity.references import Reference
from engram_deploy.parity.report import Findings
from engram_deploy.parity.tolerances import ANY_FINITE, Tolerance
from engram_deploy.runtimes import Model


class ReferenceWithCases(Reference, Protocol):
    def cases(self, extent: Extent) -> list[Case]: ...


def check_directly(
    bundle: Bundle,
    reference: ReferenceWithCases,
    settings: Settings,
    model: Model,
) -> Findings:
    options = bundle.manifest.options
    cases = reference.cases(Extent.of(model, settings.check_length))
    found = Findings(reference, reference.name, cases)
    expected = run_reference(reference.outputs, cases, "Running the reference")
    actual = run_bundle(model, cases, "Running the bundle")
    if not options.rounds:
        found.cases, found.tolerance = compare_exactly(reference, expected, actual)
        return found
    if options.lossy:
        found.cases, found.tolerance = compare(expected, actual, ANY_FINITE), ANY_FINITE
    else:
        noise = _graph_noise(partial(open_exact, bundle, model.graph_name, settings.threads), found)
        found.cases, found.tolerance = compare_within(noise, expected, actual)
    gain = context_gain(expected.outputs[0][LOGITS])
    budget = budget_for(options, settings.max_kl, settings.min_top1, gain)
    sample = "the recording (finer faults show only against --source)"
    found.loss = loss_of(found.cases[0], sample, gain, budget)
    return found


def _graph_noise(open_graph: Callable[..., Model], found: Findings) -> Noise:
    """With no source to round, the graph itself shows what rounding does."""
    with open_graph() as exact:
        plain = run_bundle(exact, found.inputs, "Running the graph in exact arithmetic")

    def errors(cases: Sequence[Case], draw: int) -> list[Tolerance]:
        with open_graph(draw) as rounding:
            noisy = run_bundle(rounding, cases, "Measuring the graph's rounding")
        if noisy.failures.keys() - plain.failures.keys():
            found.problems.append("An activation overflows fp16 on a GPU. Export the bundle again.")
            return [ANY_FINITE]
        return errors_of(plain, noisy)

    return errors
