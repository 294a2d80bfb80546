"""Checking a bundle against a recording, which cannot be rounded as the bundle is."""

from functools import partial
from typing import Protocol

from engram_deploy.bundle import Bundle
from engram_deploy.bundle.ports import LOGITS
from engram_deploy.parity.cases import Case, Extent
from engram_deploy.parity.checks import (
    Settings,
    compare,
    compare_exactly,
    compare_within,
    run_bundle,
    run_reference,
)
from engram_deploy.parity.cost import loss_for
from engram_deploy.parity.exact_graph import open_exact
from engram_deploy.parity.graph_check import graph_noise
from engram_deploy.parity.references import Reference
from engram_deploy.parity.report import Findings
from engram_deploy.parity.tolerances import ANY_FINITE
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
        noise = graph_noise(partial(open_exact, bundle, model.graph_name, settings.threads), found)
        found.cases, found.tolerance = compare_within(noise, expected, actual)
    sample = "the recording (finer faults show only against --source)"
    true, given = expected.outputs[0], actual.outputs[0]
    name = LOGITS if LOGITS in true else next(iter(true))
    if name in given and given[name].shape == true[name].shape:
        measure = loss_for(bundle.manifest.model.head, name, true[name])
        found.loss = measure(true[name], given[name], sample, options, settings)
    return found
