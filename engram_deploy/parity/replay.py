"""Saving a comparison so that `polygraphy run` can repeat it with none of our code."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from polygraphy.comparator import RunResults
from polygraphy.json import save_json

from engram_deploy import manifest
from engram_deploy.errors import InputError
from engram_deploy.manifest import Decoder, Traced
from engram_deploy.parity.cases import Case, at_once
from engram_deploy.parity.truth import Outputs, Truth
from engram_deploy.shapes import size_of

INPUTS_FILE, OUTPUTS_FILE = "inputs.json", "outputs.json"
_DTYPES = {"fp32": np.float32, "fp16": np.float16}


def graph_inputs(decoder: Decoder, ids: np.ndarray) -> dict[str, np.ndarray]:
    """Every input of the graph, for one row of ids from the start."""
    feed = {
        manifest.INPUT_IDS: ids[None],
        manifest.PAST_LENGTHS: np.zeros(1, np.int64),
        manifest.LOGIT_POSITIONS: np.arange(len(ids))[None],
    }
    if (engram := decoder.spec.engram) and engram.span > 1:
        feed[manifest.RECENT_IDS] = np.full((1, engram.span - 1), engram.pad_id)
    for state in decoder.states:
        if state.dtype not in _DTYPES:
            raise InputError(f"Polygraphy's files cannot hold {state.dtype} state.")
        shape = state.shape(1, decoder.capacity or len(ids))
        feed[state.input] = np.zeros(shape, _DTYPES[state.dtype])
    return feed


def _one_call(graph: Decoder | Traced, case: Case, truth: Truth) -> tuple[Outputs, Outputs]:
    """The inputs and true outputs of one run of the graph."""
    if isinstance(graph, Decoder):
        ids = max(case.rows, key=len)
        outputs = truth.outputs(at_once(case.name, [ids]))
        return graph_inputs(graph, ids), {name: values[None] for name, values in outputs.items()}
    rows, length = np.shape(case.rows)
    outputs = truth.outputs(replace(case, kept=np.ones((rows, length), bool)))
    shapes = {
        spec.name: [size_of(size, batch=rows, length=length) for size in spec.shape]
        for spec in (*graph.inputs, *graph.outputs)
    }
    inputs = {
        spec.name: np.full(shapes[spec.name], (case.inputs or {}).get(spec.name, spec.default))
        for spec in graph.inputs
        if spec.used
    }
    return inputs, {name: values.reshape(shapes[name]) for name, values in outputs.items()}


def save_replay(folder: Path, graph: Decoder | Traced, case: Case, truth: Truth) -> None:
    inputs, outputs = _one_call(graph, case, truth)
    results = RunResults()
    results.add([outputs], runner_name="source")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in (INPUTS_FILE, [inputs]), (OUTPUTS_FILE, results):
            with (folder / name).open("w") as file:
                save_json(content, file)
    except OSError as error:
        raise InputError(f"Cannot save to {folder}: {error}.") from error
