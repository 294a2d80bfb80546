"""Writing a checkpoint's bundle into an empty folder."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from safetensors.torch import save

from engram_deploy.bundle import Bundle
from engram_deploy.bundle.manifest import (
    GRAPH_FILE,
    IMPORTANCE_FILE,
    TABLES_FILE,
    TOKENIZER_FILE,
    WEIGHTS_FILE,
    Decoder,
    ExportOptions,
)
from engram_deploy.checkpoints import Checkpoint
from engram_deploy.exporters.bundle_files import write_graph, write_host_tables, write_manifest
from engram_deploy.exporters.calibration import activation_ranges, input_importance
from engram_deploy.exporters.limits import check_fp16_range, check_has_engram
from engram_deploy.exporters.lowering.decoder import DecoderLowering
from engram_deploy.exporters.lowering.dialects import dialects
from engram_deploy.exporters.passes import apply_passes
from engram_deploy.exporters.weight_file import WeightFile
from engram_deploy.models.backbone import Transformer
from engram_deploy.models.quantization import balanced
from engram_deploy.models.rescaling import Ranges, shrunk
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
        check_fp16_range(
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
                write_graph(model, folder / name, weights)
        records[WEIGHTS_FILE] = weights.record()
        if spec.engram and options.tables_on == "host":
            tables = (tensors[name] for name in spec.tables)
            records[TABLES_FILE] = write_host_tables(folder, tables, quantizer, advance)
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


def _check_options(checkpoint: Checkpoint, options: ExportOptions) -> None:
    if "fp16" in (options.precision, options.tables):
        sizes, tables = checkpoint.largest, map(checkpoint.labels.get, checkpoint.spec.tables)
        check_fp16_range(
            sizes if options.precision == "fp16" else {n: sizes[n] for n in tables if n}
        )
    check_has_engram(checkpoint.spec.engram is not None, options)
