"""Saving a comparison so that `polygraphy run` can repeat it with none of our code."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir
from polygraphy.comparator import RunResults
from polygraphy.json import save_json

from engram_deploy.bundle import Bundle
from engram_deploy.bundle.dtypes import DTYPES
from engram_deploy.bundle.host_tables import HostTables, open_host_tables
from engram_deploy.bundle.manifest import GRAPH_FILE, Decoder, Encoder
from engram_deploy.bundle.ports import TABLE_ROWS
from engram_deploy.errors import InputError
from engram_deploy.parity.cases import Case, at_once
from engram_deploy.parity.references import Outputs, Reference
from engram_deploy.runtimes.decoding.steps import InputWriter

INPUTS_FILE, OUTPUTS_FILE = "inputs.json", "outputs.json"


def graph_inputs(
    decoder: Decoder, ids: np.ndarray, tables: HostTables | None = None, graph: str = GRAPH_FILE
) -> dict[str, np.ndarray]:
    """Every input of the graph, for one row of ids from the start."""
    capacity = decoder.capacity or len(ids)
    sizes = {"batch": 1, "length": len(ids), "wanted": len(ids), "window": capacity}
    feed = {p.name: np.zeros(p.sized(**sizes), p.dtype) for p in decoder.ports(graph).inputs}
    InputWriter(decoder.engram, tables).write(feed, [[]], [ids.tolist()])
    for state in decoder.states:
        dtype = ir.DataType(DTYPES[state.dtype].onnx).numpy()
        feed[state.input] = np.zeros(state.shape(1, capacity), dtype)
    return feed


def _decoder_call(
    bundle: Bundle, decoder: Decoder, case: Case, reference: Reference
) -> tuple[Outputs, Outputs]:
    ids, ports = max(case.rows, key=len), decoder.ports(GRAPH_FILE)
    outputs = reference.outputs(at_once(case.name, [ids]))
    in_graph = {name: values[None] for name, values in outputs.items() if ports.has(name)}
    return graph_inputs(decoder, ids, open_host_tables(bundle)), in_graph


def _encoder_call(
    bundle: Bundle, encoder: Encoder, case: Case, reference: Reference
) -> tuple[Outputs, Outputs]:
    rows, length = np.shape(case.rows)
    outputs = reference.outputs(replace(case, kept=np.ones((rows, length), bool)))
    shapes = {
        p.name: p.sized(batch=rows, length=length) for p in (*encoder.inputs, *encoder.outputs)
    }
    inputs = {
        port.name: np.full(shapes[port.name], (case.inputs or {}).get(port.name, port.default))
        for port in encoder.inputs
        if port.used
    }
    if tables := open_host_tables(bundle):
        (port,) = (port for port in encoder.ports(GRAPH_FILE).inputs if port.name == TABLE_ROWS)
        inputs[TABLE_ROWS] = np.empty(port.sized(batch=rows, length=length), port.dtype)
        tables.read_from_start(inputs[encoder.inputs[0].name], inputs[TABLE_ROWS])
    return inputs, {name: values.reshape(shapes[name]) for name, values in outputs.items()}


def save_replay(folder: Path, bundle: Bundle, case: Case, reference: Reference) -> None:
    if bundle.manifest.options.precision == "bf16":
        raise InputError("Polygraphy's files cannot hold bf16 state.")
    if (model := bundle.manifest.model).kind == "decoder":
        inputs, outputs = _decoder_call(bundle, model, case, reference)
    else:
        inputs, outputs = _encoder_call(bundle, model, case, reference)
    results = RunResults()
    results.add([outputs], runner_name="source")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in (INPUTS_FILE, [inputs]), (OUTPUTS_FILE, results):
            with (folder / name).open("w") as file:
                save_json(content, file)
    except OSError as error:
        raise InputError(f"Cannot save to {folder}: {error}.") from error
