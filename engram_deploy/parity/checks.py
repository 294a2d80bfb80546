"""Running a bundle against a reference, case by case."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from polygraphy.comparator import Comparator
from polygraphy.logger import G_LOGGER

from engram_deploy.bundle import Bundle, PathLike, user_path
from engram_deploy.bundle.ports import LOGITS
from engram_deploy.errors import BackendError, InputError
from engram_deploy.options import BackendName
from engram_deploy.parity.cases import Case, at_once
from engram_deploy.parity.comparison import judge, typical_error
from engram_deploy.parity.references import Reference, SourceReference
from engram_deploy.parity.replay import save_replay
from engram_deploy.parity.report import CaseResult, Loss, Report
from engram_deploy.parity.runners import CASE, BundleRunner, ReferenceRunner
from engram_deploy.parity.samples import Sample, own_rows
from engram_deploy.parity.tolerances import (
    ANY_FINITE,
    EXACT,
    Budget,
    Tolerance,
    budget_for,
    tolerance_for,
    widened,
)
from engram_deploy.parity.top_logits import top_logit_problems
from engram_deploy.progress import progress
from engram_deploy.runtimes import Model
from engram_deploy.runtimes.model import open_model

if TYPE_CHECKING:
    from engram_deploy.checkpoints import Checkpoint


@dataclass(frozen=True)
class Settings:
    backend: BackendName = "auto"
    threads: int | None = None
    device: int = 0
    sample: Sample = field(default_factory=Sample)
    max_kl: float | None = None
    min_top1: float | None = None
    save: PathLike | None = None


def check_bundle(bundle: Bundle, reference: Reference, settings: Settings) -> Report:
    """A lossy bundle must equal the source rounded in the same way, and keep within its budget."""
    options, tolerance = bundle.manifest.options, tolerance_for(bundle.manifest)
    source = reference.checkpoint if isinstance(reference, SourceReference) else None
    if settings.sample and source is None:
        raise InputError("--text, --fasta and --ids need a checkpoint as --source.")
    if not options.lossy and (settings.max_kl, settings.min_top1) != (None, None):
        raise InputError("--max-kl and --min-top1 are budgets for a quantised bundle.")
    budget = budget_for(options, settings.max_kl, settings.min_top1) if options.lossy else None
    cases, problems, loss = reference.cases(options.max_length), [], None
    with (
        open_model(bundle, settings.backend, settings.threads, settings.device) as model,
        G_LOGGER.verbosity(G_LOGGER.CRITICAL),
    ):
        rows = settings.sample.rows(model.codec, model.vocab_size, model.max_length)
        if budget and source:
            try:
                loss = _measure_loss(model, reference, rows, budget)
            except BackendError as error:
                problems.append(str(error))
            problems += _config_problems(source, reference, cases[-1])
            reference, tolerance = _rounded(source, bundle, cases, tolerance)
        elif budget:
            tolerance = ANY_FINITE
        elif rows:
            cases.append(at_once("your sample", rows))
        results = _run_cases(model, reference, cases, tolerance, "Comparing with the source")
        if not any(result.divergence for result in results):
            problems += top_logit_problems(model)
    if budget and not source:
        loss = _loss(results, "the recording (finer faults show only against --source)", budget)
    if settings.save is not None:
        failed = [case for case, result in zip(cases, results, strict=True) if result.divergence]
        folder = user_path(settings.save)
        save_replay(folder, bundle, (failed or cases)[0], reference)
    return Report(
        backend=model.backend, tolerance=tolerance, problems=problems, cases=results, loss=loss
    )


def _run_cases(
    model: Model, reference: Reference, cases: list[Case], tolerance: Tolerance, title: str
) -> list[CaseResult]:
    with progress(title, 3 * len(cases)) as advance:
        runner = BundleRunner(model, cases, advance)
        feeds = [{CASE: np.array([index])} for index in range(len(cases))]
        runs = Comparator.run(
            [ReferenceRunner(reference, cases, advance), runner], data_loader=feeds
        )
        results = []
        # Strict, since Polygraphy passes a run that lacks steps.
        for case, expected, actual in zip(cases, runs["source"], runs["bundle"], strict=True):
            outputs = dict(expected.items()), dict(actual.items())
            results.append(judge(case, *outputs, tolerance, runner.failures.get(case.name)))
            advance(1)
    return results


def _measure_loss(
    model: Model, reference: Reference, rows: list[np.ndarray], budget: Budget
) -> Loss | None:
    name, rows = ("your sample", rows) if rows else own_rows(model)
    results = _run_cases(
        model, reference, [at_once(name, rows)], ANY_FINITE, "Measuring the rounding"
    )
    if results[0].kl is None:
        raise BackendError(f"The rounding could not be measured: {results[0].divergence}.")
    return _loss(results, name, budget)


def _loss(results: list[CaseResult], sample: str, budget: Budget) -> Loss | None:
    whole = Report(backend="", tolerance=ANY_FINITE, problems=[], cases=results)
    if whole.max_error is None or whole.kl is None or whole.top1_agreement is None:
        return None  # every case has failed already
    return Loss(
        sample=sample,
        positions=sum(result.positions for result in results),
        max_error=whole.max_error,
        kl=whole.kl,
        top1_agreement=whole.top1_agreement,
        budget=budget,
    )


def _rounded(
    source: "Checkpoint", bundle: Bundle, cases: list[Case], tolerance: Tolerance
) -> tuple[Reference, Tolerance]:
    """The rounded source. Where inputs are rounded too, PyTorch measures what that alone does."""
    from engram_deploy.parity.rounding import rounded_reference, rounding_inputs

    with progress("Rounding the source"):
        model, options = rounded_reference(source, bundle), bundle.manifest.options
        reference = SourceReference(source, model)
        if not options.rounds_inputs:
            return reference, tolerance
        noises = []
        for case in cases[0], cases[-1]:  # the shortest rows, and ordinary ones
            with rounding_inputs(model, options):
                noisy = reference.outputs(case)[LOGITS]
            noises.append(typical_error(reference.outputs(case)[LOGITS], noisy))
        return reference, widened(tolerance, max(noises))


def _config_problems(source: "Checkpoint", reference: Reference, case: Case) -> list[str]:
    """The rounded model is built from the config, so a live module must be held to that too."""
    if source.module is None:
        return []
    described = SourceReference(source, source.reference()).outputs(case)
    found = judge(case, reference.outputs(case), described, EXACT, None).divergence
    return [f"The module does not compute what its config describes: {found}."] if found else []
