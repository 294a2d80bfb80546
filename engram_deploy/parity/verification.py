"""Verifying a bundle against its source or against recorded outputs."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from engram_deploy.bundle import Bundle, PathLike, read_whole, user_path
from engram_deploy.bundle.hub import locate_bundle
from engram_deploy.bundle.manifest import GRAPH_FILE, Decoder, Encoder, ExportOptions
from engram_deploy.errors import BackendError, InputError, reporting_memory
from engram_deploy.options import BackendName
from engram_deploy.parity.checks import Settings
from engram_deploy.parity.cost import budget_for
from engram_deploy.parity.direct_check import ReferenceWithCases, check_directly
from engram_deploy.parity.encoder import RecordedCall
from engram_deploy.parity.exact_graph import open_exact
from engram_deploy.parity.references import RecordedReference, read_recording
from engram_deploy.parity.replay import save_replay
from engram_deploy.parity.report import Findings, Report
from engram_deploy.parity.samples import Sample, decoder_rows
from engram_deploy.parity.tails import tail_problems
from engram_deploy.parity.top_logits import top_logit_problems
from engram_deploy.progress import progress
from engram_deploy.runtimes import Model
from engram_deploy.runtimes.inputs import whole_number
from engram_deploy.runtimes.model import open_model
from engram_deploy.runtimes.self_check import remember_verified

if TYPE_CHECKING:
    from engram_deploy.checkpoints import Checkpoint, ConfigLike, Source

Check = Callable[[Model], Findings]


def verify(
    bundle: PathLike,
    source: "Source | None" = None,
    *,
    config: "ConfigLike" = None,
    revision: str | None = None,
    adapter: PathLike | None = None,
    trained_base: bool = False,
    trust_remote_code: bool = False,
    expected: PathLike | None = None,
    text: PathLike | None = None,
    fasta: PathLike | None = None,
    ids: Any = None,
    max_kl: float | None = None,
    min_top1: float | None = None,
    check_length: int | None = None,
    backend: BackendName = "auto",
    threads: int | None = None,
    device: int = 0,
    save: PathLike | None = None,
) -> Report:
    """Compares a bundle's outputs with those of its source model, or with recorded ones.

    A difference does not raise an error: check the report's `passed`. Give exactly one of `source`
    and `expected`. With `source`, you may add a sample of real data as one of `text`, `fasta` and
    `ids`. See docs/verify.md for the test cases and tolerances.

    Args:
        bundle: The bundle's folder or Hugging Face id.
        source: What the bundle was exported from: a checkpoint folder, a weights file, a Hugging
            Face id or an `nn.Module`.
        config: As in `export`.
        revision: As in `export`.
        adapter: As in `export`.
        trained_base: As in `export`.
        trust_remote_code: As in `export`.
        expected: An .npz file of `input_ids` and `logits` that you recorded from your own code.
        text: A UTF-8 text file, whose start is compared as well as random tokens.
        fasta: A FASTA file, whose start is compared as well as random tokens.
        ids: Sequences of token ids to compare as well, or a file with one sequence on each line.
        max_kl: For a quantised or 16-bit bundle, the largest mean KL divergence from the source
            that passes, in nats. See docs/verify.md#bundles-that-round for the default.
        min_top1: For a quantised or 16-bit bundle, the fraction of top-1 predictions that must stay
            the same. It defaults to the value given at export, or else to 0.5.
        check_length: The length of the longest test sequence, in tokens. It defaults to the context
            length, or to less for a large model.
        backend: As in `load`.
        threads: As in `load`.
        device: As in `load`.
        save: A folder in which to write one test case, to repeat it with `polygraphy run`.

    Returns:
        A `Report`.

    Raises:
        InputError: The options conflict, or the sample or the recording is invalid.
        CheckpointError: The source cannot be read.
        BundleError: The bundle cannot be opened.
        BackendError: The backend cannot run the bundle, or there is too little memory.

    Example:
        report = ed.verify("bundle", "checkpoint", fasta="genome.fasta")
        assert report.passed, report
        print(report.max_error, report.kl)
    """
    if (source is None) == (expected is None):
        raise InputError("Give exactly one thing to compare with: --source or --expected.")
    sample = Sample(text, fasta, ids)
    settings = Settings(backend, threads, device, max_kl, min_top1, check_length, save)

    def read_source(max_length: int) -> "Checkpoint":
        from engram_deploy.checkpoints import read_checkpoint

        assert source is not None
        return read_checkpoint(
            source,
            config,
            adapter,
            revision=revision,
            trained_base=trained_base,
            max_length=max_length,
        )

    def check_for(opened: Bundle) -> Check:
        model = opened.manifest.model
        if model.kind == "decoder" and model.traced and source is not None:
            from engram_deploy.checkpoints.decoders import read_decoder
            from engram_deploy.parity.traced_check import TracedCheck

            if config is not None:
                raise InputError("This bundle was traced, so --config does not apply to it.")
            decoder = read_decoder(
                source,
                revision=revision,
                adapter=adapter,
                trained_base=trained_base,
                trust_remote_code=trust_remote_code,
            )
            return TracedCheck(opened, decoder, settings, sample).run
        if model.kind == "decoder" and source is not None:
            length = opened.manifest.options.max_length
            checkpoint = read_source(length)
            rows = decoder_rows(sample, checkpoint.text, checkpoint.spec, length, opened)
            return source_check(opened, checkpoint, settings, rows)
        if source is not None:
            from engram_deploy.checkpoints.pretrained import read_encoder
            from engram_deploy.parity.module_check import EncoderCheck

            if config is not None or adapter is not None:
                raise InputError("--config and --adapter are for decoders.")
            encoder = read_encoder(source, revision, trust_remote_code)
            return EncoderCheck(opened, encoder, settings, sample).run
        if sample:
            raise InputError("--text, --fasta and --ids need a checkpoint as --source.")
        assert expected is not None
        return partial(check_directly, opened, _recording(model, expected), settings)

    def verified(opened: Bundle) -> Report:
        check_settings(opened.manifest.options, settings)
        with progress("Checking digests"):
            problems = [f"{name} does not match its digest." for name in opened.changed_files()]
        try:
            with reporting_memory():
                report, identity = check_bundle(opened, check_for(opened), settings)
        except BackendError:
            opened.check_digests()  # damage is the likelier cause
            raise
        if report := report.model_copy(update={"problems": problems + report.problems}):
            remember_verified(opened, identity)
        return report

    return read_whole(locate_bundle(bundle), verified, lambda report: None)


def _recording(model: Decoder | Encoder, expected: PathLike) -> ReferenceWithCases:
    arrays = read_recording(user_path(expected))
    if model.kind == "encoder":
        return RecordedCall(model, arrays)
    return RecordedReference(model.spec, arrays)


def check_settings(options: ExportOptions, settings: Settings) -> None:
    """Refuses bad settings now, and not after minutes of work."""
    if not options.rounds and (settings.max_kl, settings.min_top1) != (None, None):
        raise InputError("--max-kl and --min-top1 are budgets for a bundle that rounds.")
    budget_for(options, settings.max_kl, settings.min_top1)
    if settings.check_length is not None:
        whole_number(settings.check_length, "check_length", 1)


def source_check(
    bundle: Bundle, source: "Checkpoint", settings: Settings, sample: list[np.ndarray]
) -> Check:
    from engram_deploy.parity.source_check import SourceCheck

    decoder = bundle.manifest.model
    assert decoder.kind == "decoder"
    if source.spec.vocab_size != decoder.vocab_size:
        raise InputError(
            f"The source has a vocabulary of {source.spec.vocab_size:,} and the bundle one of "
            f"{decoder.vocab_size:,}: they are different models."
        )
    return SourceCheck(bundle, decoder, source, settings, sample).run


def check_bundle(bundle: Bundle, check: Check, settings: Settings) -> tuple[Report, str]:
    """Also gives the identity of the backend that it ran on."""
    backend, threads = settings.backend, settings.threads
    try:
        if backend is None:
            model = open_exact(bundle, GRAPH_FILE, threads)
        else:
            model = open_model(bundle, backend, threads, settings.device)
    except BackendError as error:
        if bundle.manifest.options.precision != "bf16" or backend not in ("auto", "cpu"):
            raise
        # No backend can run it here, but a fault in it can still be found.
        report, identity = check_bundle(bundle, check, replace(settings, backend=None))
        if report:
            raise BackendError(f"{error} Without its rounding: {report}") from None
        return report, identity
    with model:
        found = check(model)
        if not any(result.divergence for result in found.cases):
            found.problems += top_logit_problems(model)
            found.problems += tail_problems(model)
    if settings.save is not None:
        save_replay(user_path(settings.save), bundle, found.case_to_replay(), found.reference)
    where = "the CPU in exact arithmetic" if backend is None else model.backend
    return found.report(where, model.max_length, model.rows_at_once), model.identity
