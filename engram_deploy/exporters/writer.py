"""Writing a checkpoint's bundle into an empty folder."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch
from safetensors.torch import save
from torch import Tensor

from engram_deploy import __version__
from engram_deploy.bundle import Bundle, record_file
from engram_deploy.bundle.manifest import (
    GRAPH_FILE,
    IMPORTANCE_FILE,
    TABLES_FILE,
    TOKENIZER_FILE,
    WEIGHTS_FILE,
    Decoder,
    Encoder,
    ExportOptions,
    FileRecord,
    Manifest,
    Verification,
)
from engram_deploy.checkpoints import Checkpoint, row_chunks, torch_type
from engram_deploy.errors import ExportError, listing
from engram_deploy.exporters.calibration import activation_ranges, input_importance
from engram_deploy.exporters.lowering.decoder import DecoderLowering
from engram_deploy.exporters.lowering.dialects import dialects
from engram_deploy.exporters.passes import apply_passes
from engram_deploy.exporters.weight_file import WeightFile
from engram_deploy.models.backbone import Transformer
from engram_deploy.models.quantization import Quantizer, balanced
from engram_deploy.models.rescaling import FP16_MAX, Ranges, shrunk
from engram_deploy.models.spec import TextSpec
from engram_deploy.progress import progress


def write_bundle(
    checkpoint: Checkpoint, options: ExportOptions, folder: Path, sample: Sequence[np.ndarray] = ()
) -> Bundle:
    """`sample` has rows of the user's own ids, on which an fp16 bundle must not overflow."""
    _check_options(checkpoint, options)
    if tokenizer := checkpoint.text.tokenizer:
        (folder / TOKENIZER_FILE).write_bytes(tokenizer)
    spec, importance, records = checkpoint.spec, {}, {}
    if options.weights:
        with progress("Measuring activations"):
            importance = input_importance(checkpoint.reference())
        (folder / IMPORTANCE_FILE).write_bytes(save(importance))
    tensors, quantizer = balanced(options, spec.n_layers, checkpoint.tensors, importance)
    ranges = Ranges()
    if options.precision == "fp16":
        with progress("Measuring the range of activations"):
            ranges = activation_ranges(Transformer.from_tensors(spec, tensors), sample)
        _check_fp16_range(
            {
                f"the {side} of {checkpoint.labels[name]}": size
                for (name, side), size in ranges.overflows.items()
            }
        )
        tensors = shrunk(tensors, ranges.shifts)
    total = sum(tensor.numel() for tensor in tensors.values())
    with progress("Writing the graph and weights", total) as advance:
        with WeightFile(folder / WEIGHTS_FILE, advance) as weights:
            lowerings = {
                name: DecoderLowering(dialect, options, spec, tensors, ranges)
                for name, dialect in dialects(options).items()
            }
            for name, lowering in lowerings.items():
                model = apply_passes(lowering.write(), lowering.dialect.runtime, quantizer)
                weights.store(model.graph)
                _forget_inferred_shapes(model)
                ir.save(model, folder / name)
        records[WEIGHTS_FILE] = weights.record()
        if spec.engram and options.tables_on == "host":
            with WeightFile(folder / TABLES_FILE, advance) as tables:
                for chunks in (row_chunks(tensors[name]) for name in spec.tables):
                    tables.append(_host_records(chunk, quantizer) for chunk in chunks)
            records[TABLES_FILE] = tables.record()
    checkpoint.release_pages()
    main = lowerings[GRAPH_FILE].step
    graphs = {name: lowering.ports for name, lowering in lowerings.items()}
    decoder = Decoder(
        spec=spec,
        states=tuple(main.states),
        capacity=main.capacity,
        graphs=graphs,
        shifts=dict(ranges.shifts),
    )
    return write_manifest(folder, options, decoder, checkpoint.text.spec, records)


def _forget_inferred_shapes(model: ir.Model) -> None:
    """Inference numbers unknown sizes afresh at each node, and a runtime would trust the names."""
    for node in model.graph.all_nodes():
        for value in node.outputs:
            if value not in model.graph.outputs:
                value.shape = None


def _check_options(checkpoint: Checkpoint, options: ExportOptions) -> None:
    if "fp16" in (options.precision, options.tables):
        sizes, tables = checkpoint.largest, map(checkpoint.labels.get, checkpoint.spec.tables)
        _check_fp16_range(
            sizes if options.precision == "fp16" else {n: sizes[n] for n in tables if n}
        )
    for flag, given in [
        ("--hash plugin", options.hash),
        ("--tables", options.tables),
        ("--tables-on host", options.tables_on == "host"),
    ]:
        if given and checkpoint.spec.engram is None:
            raise ExportError(f"This model has no Engram layer, so {flag} has nothing to do.")


def _host_records(rows: Tensor, quantizer: Quantizer) -> Tensor:
    """The bytes of `host_tables.record_type`."""
    if scheme := quantizer.for_table(rows.shape[1]):
        codes, scales = scheme.quantize(rows)
        packed = scheme.pack(codes, offset=scheme.bits == 4)
        return torch.cat([packed, scales.view(torch.uint8)], dim=-1)
    return rows.to(torch_type(quantizer.options.table_type))


def _check_fp16_range(largest: Mapping[str, float]) -> None:
    if outside := [f"{name} ({size:.3g})" for name, size in largest.items() if size > FP16_MAX]:
        raise ExportError(
            f"fp16 holds values up to {FP16_MAX:,}, which these exceed: {listing(outside)}. "
            "Use bf16 or fp32."
        )


def write_manifest(
    folder: Path,
    options: ExportOptions,
    model: Decoder | Encoder,
    text: TextSpec,
    digested: Mapping[str, FileRecord],
) -> Bundle:
    """Adds the manifest. `digested` spares reading back the files hashed as they were written."""
    files = {
        path.name: digested.get(path.name) or record_file(path) for path in sorted(folder.iterdir())
    }
    manifest = Manifest(
        producer=f"engram-deploy {__version__}",
        options=options,
        verification=Verification(status="unverified", detail="verification was turned off"),
        files=files,
        text=text,
        model=model,
    )
    bundle = Bundle(folder, manifest)
    bundle.save_manifest()
    return bundle
