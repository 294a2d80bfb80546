"""Verifying a bundle against its source or against recorded outputs."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from polygraphy.comparator import Comparator
from polygraphy.logger import G_LOGGER

from engram_deploy.bundle import Bundle, PathLike
from engram_deploy.errors import InputError, listing
from engram_deploy.manifest import Traced
from engram_deploy.options import BackendName
from engram_deploy.parity.comparison import judge
from engram_deploy.parity.replay import save_replay
from engram_deploy.parity.report import Report
from engram_deploy.parity.runners import CASE, BundleRunner, TruthRunner
from engram_deploy.parity.tolerances import tolerance_for
from engram_deploy.parity.traced import ModuleTruth, RecordedCall
from engram_deploy.parity.truth import RecordedTruth, SourceTruth, Truth, read_recording
from engram_deploy.runtimes import load
from engram_deploy.spec import ModelSpec
from engram_deploy.terminal import progress

if TYPE_CHECKING:
    from engram_deploy.checkpoints import ConfigLike, Source


def verify(
    bundle: PathLike,
    source: "Source | None" = None,
    *,
    config: "ConfigLike" = None,
    adapter: PathLike | None = None,
    expected: PathLike | None = None,
    backend: BackendName = "auto",
    threads: int | None = None,
    device: int = 0,
    save: PathLike | None = None,
) -> Report:
    """Compares a bundle with its `source`, or with the logits recorded in `expected`.

    A difference is reported, not raised. `save` names a folder for `polygraphy run`'s files.
    """
    if (source is None) == (expected is None):
        raise InputError("Give exactly one thing to compare with: --source or --expected.")
    opened = Bundle.open(bundle)
    graph = opened.manifest.model
    with progress("Checking digests"):
        problems = [f"{name} does not match its digest." for name in opened.changed_files()]
    truth: Truth
    if expected is not None:
        arrays = read_recording(Path(expected).expanduser())
        truth = (
            RecordedCall(graph, arrays)
            if isinstance(graph, Traced)
            else RecordedTruth(graph.spec, arrays)
        )
    elif isinstance(graph, Traced):
        from engram_deploy.checkpoints.live_calls import unwrapped

        truth = ModuleTruth(opened.manifest, unwrapped(source))
    else:
        from engram_deploy.checkpoints import read_checkpoint

        assert source is not None
        spec = graph.spec
        checkpoint = read_checkpoint(source, config, adapter)
        if checkpoint.spec.vocab_size != spec.vocab_size:
            raise InputError(
                f"The source has a vocabulary of {checkpoint.spec.vocab_size:,} and the bundle one "
                f"of {spec.vocab_size:,}: they are different models."
            )
        truth = SourceTruth(checkpoint)
        problems += _differences(spec, checkpoint.spec)
    report = check_bundle(opened, truth, backend, threads, device, save)
    return report.model_copy(update={"problems": problems + report.problems})


def check_bundle(
    bundle: Bundle,
    truth: Truth,
    backend: BackendName,
    threads: int | None = None,
    device: int = 0,
    save: PathLike | None = None,
) -> Report:
    cases = truth.cases(bundle.manifest.options.max_length)
    tolerance = tolerance_for(bundle.manifest)
    with (
        load(bundle.path, backend, threads, device) as model,
        progress("Comparing with the source", 3 * len(cases)) as advance,
        G_LOGGER.verbosity(G_LOGGER.CRITICAL),
    ):
        runner = BundleRunner(model, cases, advance)
        feeds = [{CASE: np.array([index])} for index in range(len(cases))]
        runs = Comparator.run([TruthRunner(truth, cases, advance), runner], data_loader=feeds)
        results = []
        # Strict, since Polygraphy passes a run that lacks steps.
        for case, expected, actual in zip(cases, runs["source"], runs["bundle"], strict=True):
            failure = runner.failures.get(case.name)
            outputs = dict(expected.items()), dict(actual.items())
            results.append(judge(case, *outputs, tolerance, failure))
            advance(1)
        if save is not None:
            failed = [case for case, r in zip(cases, results, strict=True) if r.divergence]
            save_replay(Path(save).expanduser(), bundle.manifest.model, (failed or cases)[0], truth)
    return Report(backend=model.backend, tolerance=tolerance, problems=[], cases=results)


def _differences(bundle: ModelSpec, source: ModelSpec) -> list[str]:
    """Names the cause behind a divergence, and catches one too slight for the cases to show."""
    names = [n for n, value in bundle if value != getattr(source, n) and n != "max_seq_len"]
    if "engram" in names and bundle.engram and source.engram:
        names.remove("engram")
        names += [
            "the Engram layers or their hash constants (is the seed right?)"
            if name == "layers"
            else f"engram.{name}"
            for name, value in bundle.engram
            if value != getattr(source.engram, name)
        ]
    return [f"The bundle and the source differ in {listing(names)}."] if names else []
