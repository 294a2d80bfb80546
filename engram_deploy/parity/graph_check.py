"""Checks on a bundle's graph itself: in exact arithmetic, and rounding as a GPU does."""

from collections.abc import Callable, Sequence

from engram_deploy.bundle import Bundle
from engram_deploy.bundle.manifest import CUDA_GRAPH_FILE, GRAPH_FILE
from engram_deploy.errors import BackendError, OutOfMemoryError
from engram_deploy.parity.cases import Case
from engram_deploy.parity.checks import (
    Noise,
    Run,
    compare_exactly,
    compare_within,
    errors_of,
    run_bundle,
)
from engram_deploy.parity.exact_graph import open_exact
from engram_deploy.parity.references import Reference
from engram_deploy.parity.report import CaseResult, Findings
from engram_deploy.parity.tolerances import ANY_FINITE, Tolerance
from engram_deploy.parity.top_logits import top_logit_problems
from engram_deploy.runtimes import Model


def other_graph(bundle: Bundle, running: str) -> str | None:
    """A bundle offers a graph for CUDA and one for all else, whichever is run here."""
    graph = GRAPH_FILE if running == CUDA_GRAPH_FILE else CUDA_GRAPH_FILE
    return graph if graph in bundle.manifest.files else None


def check_backend(
    model: Model,
    threads: int | None,
    found: Findings,
    expected: Run,
    actual: Run,
    noise: Callable[[bool], Noise],
) -> None:
    """Sets the cases and the tolerance of `found`. A backend that rounds has its graph checked too.

    `noise` is told whether the backend rounds the inputs of its products to int8.
    """
    options, on_cpu = model.bundle.manifest.options, model.backend == "cpu"
    int8 = options.rounds_inputs and on_cpu
    is_exact_graph = options.precision == "bf16" and on_cpu  # it has no kernels
    if is_exact_graph or (options.precision == "fp32" and not int8):
        found.cases, found.tolerance = compare_exactly(found.reference, expected, actual)
        return
    found.cases = check_exact_graph(
        model.bundle,
        model.graph_name,
        threads,
        found.reference,
        expected,
        found.inputs,
        found.problems,
        "exact",
    )
    results, found.tolerance = compare_within(noise(int8), expected, actual)
    found.cases += results


def check_exact_graph(
    bundle: Bundle,
    graph: str,
    threads: int | None,
    reference: Reference,
    expected: Run,
    cases: Sequence[Case],
    problems: list[str],
    label: str,
) -> list[CaseResult]:
    """Adds to `problems` what belongs to no case."""
    try:
        with open_exact(bundle, graph, threads) as model:
            actual = run_bundle(model, cases, f"Running {graph} in exact arithmetic")
            if not actual.failures:
                problems += top_logit_problems(model)
    except OutOfMemoryError:
        raise
    except BackendError as error:
        actual = Run(cases, [{} for _ in cases], {case.name: str(error) for case in cases})
    return [result.labelled(label) for result in compare_exactly(reference, expected, actual)[0]]


def graph_noise(
    open_graph: Callable[..., Model], found: Findings, plain: Run | None = None
) -> Noise:
    """What rounding every value of the graph does. `plain` has its outputs without, if known."""
    if plain is None:
        with open_graph() as exact:
            plain = run_bundle(exact, found.inputs, "Running the graph in exact arithmetic")

    def errors(cases: Sequence[Case], draw: int) -> list[Tolerance]:
        with open_graph(draw) as rounding:
            noisy = run_bundle(rounding, cases, "Measuring the graph's rounding")
        if noisy.failures.keys() - plain.failures.keys():
            found.problems.append(
                "An activation overflows fp16 on a GPU. Use bf16 or, for a decoder that is not "
                "traced, export again with such input as the sample."
            )
            return [ANY_FINITE]
        return errors_of(plain, noisy)

    return errors
