"""Writing a checkpoint's bundle into an empty folder."""

from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path

import onnx_ir as ir

from engram_deploy.bundle import Bundle, record_file
from engram_deploy.checkpoints import Checkpoint
from engram_deploy.errors import ExportError, listing
from engram_deploy.exporters.decoder import DecoderLowering
from engram_deploy.exporters.dialects import dialects
from engram_deploy.exporters.graph import Graph
from engram_deploy.exporters.weight_file import WeightFile
from engram_deploy.manifest import (
    WEIGHTS_FILE,
    Decoder,
    ExportOptions,
    FileRecord,
    Manifest,
    Traced,
    Verification,
)
from engram_deploy.spec import TextSpec
from engram_deploy.terminal import progress

_FP16_MAX = 65504


def write_bundle(checkpoint: Checkpoint, options: ExportOptions, folder: Path) -> Bundle:
    if options.precision == "fp16":
        check_fp16_range(checkpoint.largest)
    if options.hash == "plugin" and checkpoint.spec.engram is None:
        raise ExportError("This model has no Engram layer, so --hash plugin has nothing to do.")
    total = sum(tensor.numel() for tensor in checkpoint.tensors.values())
    with (
        progress("Writing the graph and weights", total) as advance,
        WeightFile(folder / WEIGHTS_FILE, advance) as weights,
    ):
        for name, dialect in dialects(options).items():
            graph = Graph(weights)
            lowering = DecoderLowering(graph, dialect, options, checkpoint.spec, checkpoint.tensors)
            decoder = lowering.write()
            ir.save(graph.model(), folder / name)
    checkpoint.release_pages()
    for name, content in checkpoint.files.items():
        (folder / name).write_bytes(content)
    return seal(folder, options, decoder, checkpoint.text, {weights.name: weights.record()})


def check_fp16_range(largest: Mapping[str, float]) -> None:
    if outside := [f"{name} ({size:.3g})" for name, size in largest.items() if size > _FP16_MAX]:
        raise ExportError(
            f"fp16 holds values up to {_FP16_MAX:,}, which these exceed: {listing(outside)}. "
            "Use --precision bf16 or fp32."
        )


def seal(
    folder: Path,
    options: ExportOptions,
    model: Decoder | Traced,
    text: TextSpec,
    digested: Mapping[str, FileRecord],
) -> Bundle:
    """Adds the manifest. `digested` spares reading back the files hashed as they were written."""
    files = {
        path.name: digested.get(path.name) or record_file(path) for path in sorted(folder.iterdir())
    }
    manifest = Manifest(
        producer=f"engram-deploy {version('engram-deploy')}",
        options=options,
        verification=Verification(status="unverified", detail="verification was turned off"),
        files=files,
        text=text,
        model=model,
    )
    bundle = Bundle(folder, manifest)
    bundle.save_manifest()
    return bundle
