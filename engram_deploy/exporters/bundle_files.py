"""Writing the files that a decoder's bundle and an encoder's have in common."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import onnx_ir as ir
import torch
from torch import Tensor

from engram_deploy import __version__
from engram_deploy.bundle import Bundle, record_file
from engram_deploy.bundle.manifest import (
    TABLES_FILE,
    Decoder,
    Encoder,
    ExportOptions,
    FileRecord,
    Manifest,
    Verification,
)
from engram_deploy.bundle.tails import TAIL_FILES
from engram_deploy.checkpoints import row_chunks, torch_type
from engram_deploy.exporters.lowering.tails import tail_graphs
from engram_deploy.exporters.weight_file import WeightFile
from engram_deploy.models.quantization import Quantizer
from engram_deploy.models.spec import TextSpec


def write_graph(model: ir.Model, path: Path, weights: WeightFile) -> None:
    weights.store(model.graph)
    _save(model, path)


def _save(model: ir.Model, path: Path) -> None:
    # Inference numbers unknown sizes afresh at each node, and a runtime would trust the names.
    for node in model.graph.all_nodes():
        for value in node.outputs:
            if value not in model.graph.outputs:
                value.shape = None
    ir.save(model, path)


def write_host_tables(
    folder: Path, tables: Iterable[Tensor], quantizer: Quantizer, advance: Callable[[float], None]
) -> FileRecord:
    with WeightFile(folder / TABLES_FILE, advance) as file:
        file.append(
            _host_records(rows, quantizer) for table in tables for rows in row_chunks(table)
        )
    return file.record()


def _host_records(rows: Tensor, quantizer: Quantizer) -> Tensor:
    """The bytes of `host_tables.record_type`."""
    if scheme := quantizer.for_table(rows.shape[1]):
        codes, scales = scheme.quantize(rows)
        packed = scheme.pack(codes, offset=scheme.bits == 4)
        return torch.cat([packed, scales.view(torch.uint8)], dim=-1)
    return rows.to(torch_type(quantizer.options.table_type))


def write_manifest(
    folder: Path,
    options: ExportOptions,
    model: Decoder | Encoder,
    text: TextSpec,
    digested: Mapping[str, FileRecord],
) -> Bundle:
    """Adds the tails and the manifest. `digested` has the files hashed as they were written."""
    tails = tail_graphs(model, options.tables_on == "host")
    for name, (_, graph) in tails.items():
        _save(graph, folder / TAIL_FILES[name])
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
        tails={name: ports for name, (ports, _) in tails.items()},
    )
    bundle = Bundle(folder, manifest)
    bundle.save_manifest()
    return bundle
