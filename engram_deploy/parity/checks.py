"""Running a bundle against a reference, case by case."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from polygraphy.comparator import Comparator
from polygraphy.logger import G_LOGGER

from engram_deploy.bundle import PathLike
from engram_deploy.errors import OutOfMemoryError, reporting_memory
from engram_deploy.options import BackendName
from engram_deploy.parity.cases import Case
from engram_deploy.parity.comparison import judge, measured_error
from engram_deploy.parity.references import Outputs, Reference
from engram_deploy.parity.report import CaseResult
from engram_deploy.parity.runners import CASE, BundleRunner, CaseRunner, ReferenceRunner
from engram_deploy.parity.tolerances import (
    ANY_FINITE,
    EXACT,
    LOOSEST_EXACT,
    Tolerance,
    tolerance_for,
)
from engram_deploy.progress import progress
from engram_deploy.runtimes import Model

_DRAWS = 4
# The errors that rounding alone causes in these cases. Each number gives another draw of them.
Noise = Callable[[Sequence[Case], int], list[Tolerance]]


@dataclass(frozen=True)
class Settings:
    backend: BackendName | None = "auto"  # None checks the graph in exact arithmetic alone
    threads: int | None = None
    device: int = 0
    max_kl: float | None = None
    min_top1: float | None = None
    check_length: int | None = None
    save: PathLike | None = None


@dataclass(frozen=True)
class Run:
    """One side's outputs for some cases."""

    cases: Sequence[Case]
    outputs: list[Outputs]
    failures: dict[str, str]  # by case: why it has no outputs

    def of(self, case: Case) -> Outputs:
        return next(o for c, o in zip(self.cases, self.outputs, strict=True) if c is case)


def run_reference(outputs: Callable[[Case], Outputs], cases: Sequence[Case], title: str) -> Run:
    with progress(title, _tokens(cases)) as advance:
        return _run(ReferenceRunner(outputs, cases, advance))


def run_bundle(model: Model, cases: Sequence[Case], title: str) -> Run:
    with progress(title, _tokens(cases)) as advance:
        return _run(BundleRunner(model, cases, advance))


def compare(expected: Run, actual: Run, tolerance: Tolerance) -> list[CaseResult]:
    with G_LOGGER.verbosity(G_LOGGER.CRITICAL):
        return [
            judge(case, expected.of(case), outputs, tolerance, actual.failures.get(case.name))
            for case, outputs in zip(actual.cases, actual.outputs, strict=True)
        ]


def compare_exactly(
    reference: Reference, expected: Run, actual: Run
) -> tuple[list[CaseResult], Tolerance]:
    """At fp32's tolerance. Where that fails, PyTorch shows whether the model magnifies rounding."""
    results = compare(expected, actual, EXACT)
    if not _failed(actual, results) or _failed(actual, compare(expected, actual, LOOSEST_EXACT)):
        return results, EXACT
    noise = partial(reference_errors, expected, reference.noisy_outputs)
    return compare_within(noise, expected, actual, LOOSEST_EXACT, _failed(actual, results))


def compare_within(
    noise: Noise,
    expected: Run,
    actual: Run,
    ceiling: Tolerance = ANY_FINITE,
    cases: Sequence[Case] = (),
) -> tuple[list[CaseResult], Tolerance]:
    """At a small multiple of the errors that rounding alone causes, on `cases` or on all.

    A model may be sensitive at just one position, where one draw of rounding errors can be small
    by chance. So a case that fails is measured again.
    """
    errors: list[Tolerance] = []
    for draw in range(_DRAWS):
        errors += noise(cases or actual.cases, draw)
        results = compare(expected, actual, tolerance := tolerance_for(errors, ceiling))
        if not (cases := _failed(actual, results)):
            break
        if _failed(actual, compare(expected, actual, ceiling)):  # no tolerance would help
            break
    return results, tolerance


def reference_errors(
    expected: Run, noisy: Callable[[Case, int], Outputs], cases: Sequence[Case], draw: int
) -> list[Tolerance]:
    title = "Measuring PyTorch's own error"
    return errors_of(expected, run_reference(lambda case: noisy(case, draw), cases, title))


def errors_of(expected: Run, noisy: Run) -> list[Tolerance]:
    return [
        measured_error(expected.of(case)[name], values)
        for case, outputs in zip(noisy.cases, noisy.outputs, strict=True)
        for name, values in outputs.items()
        if values.dtype.kind == "f" and name in expected.of(case)
    ]


def _failed(actual: Run, results: list[CaseResult]) -> list[Case]:
    return [case for case, result in zip(actual.cases, results, strict=True) if result.divergence]


def _run(runner: CaseRunner) -> Run:
    feeds = [{CASE: np.array([index])} for index in range(len(runner.cases))]
    try:
        with G_LOGGER.verbosity(G_LOGGER.CRITICAL), reporting_memory():
            results = Comparator.run([runner], data_loader=feeds)[runner.name]
    except OutOfMemoryError as error:
        raise OutOfMemoryError(
            f"Verification ran out of memory, which says nothing about parity. A lower "
            f"--check-length needs less. {error}"
        ) from error
    return Run(runner.cases, [dict(result.items()) for result in results], runner.failures)


def _tokens(cases: Sequence[Case]) -> int:
    return sum(case.tokens for case in cases)
