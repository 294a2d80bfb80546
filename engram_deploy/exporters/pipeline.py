"""An export from end to end: read, write, verify, and only then replace an earlier bundle."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError
from torch import nn

from engram_deploy.bundle import Bundle, PathLike, user_path
from engram_deploy.bundle.manifest import MAX_LENGTH, ExportOptions, Verification
from engram_deploy.bundle.staging import staged
from engram_deploy.checkpoints import ConfigLike, Source, read_checkpoint
from engram_deploy.checkpoints.decoders import (
    LiveDecoder,
    live_decoder,
    read_decoder,
    reason_to_trace,
)
from engram_deploy.checkpoints.encoders import LiveEncoder, live_encoder
from engram_deploy.checkpoints.hub import folder_config
from engram_deploy.checkpoints.pretrained import is_encoder, read_encoder
from engram_deploy.errors import ExportError, ParityError, field_problems, reporting_memory
from engram_deploy.exporters.caching.writer import write_cached
from engram_deploy.exporters.limits import check_tables_fit
from engram_deploy.exporters.tracing.writer import write_traced
from engram_deploy.exporters.writer import write_bundle
from engram_deploy.options import (
    BackendName,
    HashKind,
    Precision,
    TablePlace,
    TableType,
    Target,
    WeightType,
)
from engram_deploy.parity.checks import Settings
from engram_deploy.parity.layer_check import check_module
from engram_deploy.parity.module_check import EncoderCheck, LiveCheck
from engram_deploy.parity.samples import Sample, decoder_rows
from engram_deploy.parity.traced_check import TracedCheck
from engram_deploy.parity.verification import (
    Check,
    check_bundle,
    check_settings,
    source_check,
)
from engram_deploy.progress import note
from engram_deploy.runtimes.backends.device import gpu_problem

# A TensorRT engine holds and reads its whole cache at every step, however little is filled.
_DEFAULT_CONTEXT = {"onnxruntime": MAX_LENGTH, "tensorrt": 8192}


def export(
    source: Source,
    bundle: PathLike,
    *,
    config: ConfigLike = None,
    revision: str | None = None,
    adapter: PathLike | None = None,
    trained_base: bool = False,
    trust_remote_code: bool = False,
    target: Target = "onnxruntime",
    precision: Precision = "fp32",
    weights: WeightType | None = None,
    tables: TableType | None = None,
    tables_on: TablePlace = "device",
    hash: HashKind | None = None,
    max_length: int | None = None,
    verify: bool = True,
    text: PathLike | None = None,
    fasta: PathLike | None = None,
    ids: Any = None,
    max_kl: float | None = None,
    min_top1: float | None = None,
    check_length: int | None = None,
) -> Bundle:
    """Writes `source` as the folder `bundle`. Raises ParityError if the two do not agree.

    `source` is a folder, a weights file, a Hugging Face id, or a live module with its `config`.
    `adapter` is a folder or id saved by engram-peft, of which `source` is the base model. If
    training changed the base too, `trained_base` confirms that `source` is the changed one.
    A Hugging Face model whose graph is not written by hand is loaded by transformers, and traced.
    Its folder may have code of its own, which runs only with `trust_remote_code`.
    The keywords after `verify` are those of the function of that name.
    """
    options = _options(locals())
    sample, settings = Sample(text, fasta, ids), _settings(options, check_length)
    destination = user_path(bundle).resolve()
    with staged(destination) as folder, reporting_memory():
        live: LiveEncoder | LiveDecoder | None = None
        fields: Mapping[str, Any] = {}
        if config is None and isinstance(source, str | os.PathLike):
            fields = folder_config(source, revision)
        if adapter is None and not trained_base and is_encoder(fields):
            live = read_encoder(source, revision, trust_remote_code)
        elif config is None and (reason := reason_to_trace(source, fields, max_length)):
            note(f"No graph is written by hand for {reason}, so the model is traced.")
            live = read_decoder(
                source,
                revision=revision,
                adapter=adapter,
                trained_base=trained_base,
                trust_remote_code=trust_remote_code,
            )
        if live:
            written = _write_live(live, options, max_length, folder, verify and settings, sample)
            return dataclasses.replace(written, path=destination)
        checkpoint = read_checkpoint(
            source,
            config,
            adapter,
            partial(check_tables_fit, options=options),
            revision=revision,
            trained_base=trained_base,
            max_length=max_length,
        )
        context = checkpoint.spec.max_seq_len
        if max_length is None:
            options = options.model_copy(
                update={"max_length": min(context, _DEFAULT_CONTEXT[target])}
            )
        elif max_length > context:
            raise ExportError(
                f"max_length is {max_length:,}, but the model's max_seq_len is {context:,}."
            )
        if checkpoint.module is not None:
            check_module(checkpoint.module, checkpoint.spec)
        rows = decoder_rows(sample, checkpoint.text, checkpoint.spec, options.max_length)
        written = write_bundle(checkpoint, options, folder, rows)
        if verify:
            written = _verified(
                written, source_check(written, checkpoint, settings, rows), settings
            )
    return dataclasses.replace(written, path=destination)


def export_module(
    module: nn.Module,
    example_inputs: Any,
    bundle: PathLike,
    *,
    cache: bool = False,
    tokenizer: Any = None,
    alphabet: Mapping[str, int] | None = None,
    mask_id: int | None = None,
    labels: Sequence[str] | None = None,
    target: Target = "onnxruntime",
    precision: Precision = "fp32",
    weights: WeightType | None = None,
    tables: TableType | None = None,
    tables_on: TablePlace = "device",
    hash: HashKind | None = None,
    max_length: int | None = None,
    verify: bool = True,
    text: PathLike | None = None,
    fasta: PathLike | None = None,
    ids: Any = None,
    max_kl: float | None = None,
    min_top1: float | None = None,
    check_length: int | None = None,
) -> Bundle:
    """Traces a module into the folder `bundle`, and leaves the module unchanged.

    `example_inputs` is a dict of keywords, a tuple of arguments or the ids alone, of any size.
    With `cache`, the module is a decoder: its plain forward gets a cache, so that it can generate.
    `tokenizer` is one of transformers or tokenizers, or where one was saved. An `alphabet` maps
    letters to ids instead. `mask_id` makes it a masked model, and `labels` a classifier, where the
    tokenizer or a transformers config does not say so. The other keywords are those of `export`.
    """
    options = _options(locals())
    sample, settings = Sample(text, fasta, ids), _settings(options, check_length)
    live: LiveEncoder | LiveDecoder
    if not cache:
        live = live_encoder(module, example_inputs, tokenizer, alphabet, mask_id, labels)
    elif mask_id is None and labels is None:
        live = live_decoder(module, example_inputs, tokenizer, alphabet)
    else:
        raise ExportError("mask_id and labels are for encoders, and cache=True is for decoders.")
    destination = user_path(bundle).resolve()
    with staged(destination) as folder, reporting_memory():
        written = _write_live(live, options, max_length, folder, verify and settings, sample)
    return dataclasses.replace(written, path=destination)


def _write_live(
    live: LiveEncoder | LiveDecoder,
    options: ExportOptions,
    max_length: int | None,
    folder: Path,
    settings: Settings | Literal[False],
    sample: Sample,
) -> Bundle:
    """Verifies it too, if given `settings`."""
    if max_length is None:
        options = options.model_copy(update={"max_length": _DEFAULT_CONTEXT[options.target]})
    check: Callable[[Settings, Sample], LiveCheck]
    if isinstance(live, LiveEncoder):
        written = write_traced(live, options, max_length is not None, folder)
        check = partial(EncoderCheck, written, live)
    else:
        written = write_cached(live, options, max_length is not None, folder)
        check = partial(TracedCheck, written, live)
    return _verified(written, check(settings, sample).run, settings) if settings else written


def _options(arguments: Mapping[str, Any]) -> ExportOptions:
    """From an export's keywords. A context that is not given is set later, from the model."""
    fields = {name: arguments[name] for name in ExportOptions.model_fields}
    if fields["max_length"] is None:
        fields["max_length"] = 1
    try:
        return ExportOptions(**fields)
    except ValidationError as error:
        raise ExportError(f"Invalid option: {field_problems(error)}.") from None


def _settings(options: ExportOptions, check_length: int | None) -> Settings:
    backend: BackendName | None = "cpu"
    if options.precision == "bf16":
        backend = None if gpu_problem() else "cuda"
    check_settings(options, settings := Settings(backend, check_length=check_length))
    return settings


def _verified(bundle: Bundle, check: Check, settings: Settings) -> Bundle:
    if not (report := check_bundle(bundle, check, settings)):
        raise ParityError(f"{report} Nothing was written.")
    verification, doubt = Verification(status="passed", detail=str(report)), None
    if bundle.manifest.options.hash == "plugin":
        doubt = (
            "only TensorRT runs the plugin: build the engine and run `engram-deploy verify "
            "--backend tensorrt`. With standard operators in its place"
        )
    elif settings.backend is None:
        doubt = "bf16 runs only on a GPU: run `engram-deploy verify` on one. Without its rounding"
    if doubt:
        verification = Verification(status="unverified", detail=f"{doubt}: {report}".rstrip("."))
    bundle = Bundle(bundle.path, bundle.manifest.model_copy(update={"verification": verification}))
    bundle.save_manifest()
    return bundle
