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
from engram_deploy.exporters.recording import with_probe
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
    """Exports a checkpoint or a Hugging Face model to a bundle, and verifies it.

    An earlier bundle in the same folder is replaced only if the export succeeds. See
    docs/checkpoints.md for the formats that are read.

    Args:
        source: A checkpoint folder, a weights file or a Hugging Face id. It may also be an
            `nn.Module` with a checkpoint's tensor names. Use `export_module` for any other module.
        bundle: The folder to write. It must be new, empty or an earlier bundle.
        config: The model's config, instead of the one in `source`: a JSON file's path, a mapping, a
            dataclass or a namespace.
        revision: The branch, tag or commit to download, if `source` is a Hugging Face id.
        adapter: The folder or id of an engram-peft adapter. `source` is then its base model.
        trained_base: Confirms that `source` holds the updated base weights, for an adapter whose
            training also changed the base model.
        trust_remote_code: Allows the Python code that comes with a Hugging Face model to run.
        target: The runtime to write the graph for: "onnxruntime" or "tensorrt".
        precision: The type of weights, matrix products and attention: "fp32", "fp16" or "bf16".
        weights: Quantises the dense layers to "int8" or "int4".
        tables: Stores Engram's embedding tables as "fp16", "int8" or "int4".
        tables_on: "device" puts those tables in the graph, and "host" in a memory-mapped file.
        hash: "plugin" computes Engram's hash in a TensorRT plugin. See docs/gpu.md#the-hash.
        max_length: The bundle's context length, in tokens. It defaults to the model's own, but to
            at most 8,192 for TensorRT.
        verify: Whether to compare the bundle with PyTorch. If not, it is marked as unverified.
        text: As in `verify`.
        fasta: As in `verify`.
        ids: As in `verify`.
        max_kl: As in `verify`. The bundle keeps the value, as the default for later checks.
        min_top1: As in `verify`. The bundle keeps the value, as the default for later checks.
        check_length: As in `verify`.

    Returns:
        A description of the bundle, with its `path`, its `size` in bytes and its `manifest`. To run
        it, pass the path to `load`.

    Raises:
        CheckpointError: The source cannot be read, contradicts its config, or is not supported.
        ExportError: The options are invalid or do not suit the model, or the folder cannot be used.
        InputError: The sample or a verification option is invalid.
        ParityError: The bundle differs from the source, or misses `max_kl` or `min_top1`.
        BackendError: There is too little memory.

    Example:
        small = ed.export("checkpoint", "small", tables="int8", max_length=128)
        print(small.size, small.manifest.verification.status)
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
        written = with_probe(written, verify)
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
    """Traces a PyTorch module into a bundle, and verifies it. The module is left unchanged.

    See docs/modules.md for encoders, and docs/decoders.md for models that generate.

    Args:
        module: The `nn.Module` to export, with or without Engram layers.
        example_inputs: One call's inputs: a dict of keyword arguments, a tuple of positional ones,
            or a `[B, T]` tensor of token ids. Batch size and length stay dynamic.
        bundle: The folder to write. It must be new, empty or an earlier bundle.
        cache: Exports a causal decoder with a KV cache, so that the bundle can generate. Otherwise
            the bundle is an encoder, which keeps no state.
        tokenizer: A transformers or tokenizers object, or the folder or `tokenizer.json` that one
            was saved to.
        alphabet: A mapping from characters to token ids, instead of a tokenizer.
        mask_id: The id of a masked language model's mask token. It defaults to the tokenizer's.
        labels: A classifier's label names. They default to those in a transformers config.
        target: As in `export`.
        precision: As in `export`.
        weights: As in `export`.
        tables: As in `export`.
        tables_on: As in `export`.
        hash: As in `export`.
        max_length: As in `export`.
        verify: As in `export`.
        text: As in `export`.
        fasta: As in `export`.
        ids: As in `export`.
        max_kl: As in `export`.
        min_top1: As in `export`.
        check_length: As in `export`.

    Returns:
        A description of the bundle, as from `export`.

    Raises:
        CheckpointError: The module, its example or its tokenizer cannot be used.
        ExportError: The module cannot be traced or given a cache, the options are invalid, or the
            folder cannot be used.
        InputError: The sample or a verification option is invalid.
        ParityError: The bundle differs from the module, or misses `max_kl` or `min_top1`.
        BackendError: There is too little memory.

    Example:
        import torch

        ed.export_module(decoder, torch.tensor([[5, 6, 7]]), "gpt", cache=True)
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
    if settings:
        written = _verified(written, check(settings, sample).run, settings)
    return with_probe(written, bool(settings))


def _options(arguments: Mapping[str, Any]) -> ExportOptions:
    """From an export's keywords. A context that is not given is set later, from the model."""
    rotated = arguments["weights"] is not None or arguments["tables"] == "int4"
    fields = {name: {**arguments, "rotated": rotated}[name] for name in ExportOptions.model_fields}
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
    report, _ = check_bundle(bundle, check, settings)
    if not report:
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
