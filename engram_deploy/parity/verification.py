"""Verifying a bundle against its source or against recorded outputs."""

from typing import TYPE_CHECKING, Any

from engram_deploy.bundle import Bundle, PathLike, user_path
from engram_deploy.bundle.manifest import Encoder
from engram_deploy.errors import InputError, listing
from engram_deploy.models.spec import ModelSpec
from engram_deploy.options import BackendName
from engram_deploy.parity.checks import Settings, check_bundle
from engram_deploy.parity.encoder import ModuleReference, RecordedCall
from engram_deploy.parity.references import (
    RecordedReference,
    Reference,
    SourceReference,
    read_recording,
)
from engram_deploy.parity.report import Report
from engram_deploy.parity.samples import Sample
from engram_deploy.progress import progress

if TYPE_CHECKING:
    from engram_deploy.checkpoints import ConfigLike, Source


def verify(
    bundle: PathLike,
    source: "Source | None" = None,
    *,
    config: "ConfigLike" = None,
    revision: str | None = None,
    adapter: PathLike | None = None,
    trained_base: bool = False,
    expected: PathLike | None = None,
    text: PathLike | None = None,
    fasta: PathLike | None = None,
    ids: Any = None,
    max_kl: float | None = None,
    min_top1: float | None = None,
    backend: BackendName = "auto",
    threads: int | None = None,
    device: int = 0,
    save: PathLike | None = None,
) -> Report:
    """Compares a bundle with its `source`, or with the logits recorded in `expected`.

    A difference is reported, not raised. `save` names a folder for `polygraphy run`'s files.
    A `text` or `fasta` file, or rows of `ids`, are compared on too. For a quantised bundle they
    measure the rounding, which `max_kl` and `min_top1` bound.
    """
    if (source is None) == (expected is None):
        raise InputError("Give exactly one thing to compare with: --source or --expected.")
    settings = Settings(backend, threads, device, Sample(text, fasta, ids), max_kl, min_top1, save)
    opened = Bundle.open(bundle)
    with progress("Checking digests"):
        problems = [f"{name} does not match its digest." for name in opened.changed_files()]
    model = opened.manifest.model
    recording = None if expected is None else read_recording(user_path(expected))
    reference: Reference
    if model.kind == "encoder":
        reference = _module(model, source) if recording is None else RecordedCall(model, recording)
    elif recording is not None:
        reference = RecordedReference(model.spec, recording)
    else:
        from engram_deploy.checkpoints import read_checkpoint

        assert source is not None
        checkpoint = read_checkpoint(
            source,
            config,
            adapter,
            revision=revision,
            trained_base=trained_base,
            max_length=opened.manifest.options.max_length,
        )
        if checkpoint.spec.vocab_size != model.vocab_size:
            raise InputError(
                f"The source has a vocabulary of {checkpoint.spec.vocab_size:,} and the bundle one "
                f"of {model.vocab_size:,}: they are different models."
            )
        reference = SourceReference(checkpoint)
        problems += _differences(model.spec, checkpoint.spec)
    report = check_bundle(opened, reference, settings)
    return report.model_copy(update={"problems": problems + report.problems})


def _module(encoder: Encoder, source: "Source | None") -> ModuleReference:
    from engram_deploy.checkpoints.live_calls import unwrapped

    return ModuleReference(encoder, unwrapped(source))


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
