"""Writing a live encoder's bundle: one trace, and from it a graph for each runtime."""

import warnings
from pathlib import Path

import onnx_ir as ir

from engram_deploy.bundle import Bundle
from engram_deploy.bundle.manifest import (
    CUDA_GRAPH_FILE,
    GRAPH_FILE,
    Encoder,
    ExportOptions,
)
from engram_deploy.bundle.ports import ROW_LENGTHS
from engram_deploy.checkpoints.encoders import LiveEncoder
from engram_deploy.checkpoints.widening import in_fp32
from engram_deploy.exporters.lowering.dialects import dialects
from engram_deploy.exporters.passes.replay import prepare_replay
from engram_deploy.exporters.tracing.description import describe
from engram_deploy.exporters.tracing.encoder import EncoderLowering
from engram_deploy.exporters.tracing.example import Example
from engram_deploy.exporters.tracing.trace import trace
from engram_deploy.exporters.tracing.traced_module import TracedModule, cut_context
from engram_deploy.parity.padding import padded_length
from engram_deploy.progress import progress


def write_traced(
    source: LiveEncoder, options: ExportOptions, exact_length: bool, folder: Path
) -> Bundle:
    """Unless `exact_length`, the context is cut down to what the module itself allows."""
    example = Example(source.module, source.example)
    with progress("Tracing the module"):
        module = TracedModule(example, options, exact_length)
        layers, others = module.layers, list(example.tensors)[1:]
        with in_fp32(source.module):
            defaults = {name: example.default(name, module.length) for name in others}
        with in_fp32(source.module):
            traced = trace(example, layers, module.length)
    module.set_context(cut_context(traced, module.options.max_length, exact_length))
    encoder = describe(source, example, traced, layers, defaults, module.options)
    module.check_layers(encoder.vocab_size)
    lowerings = {
        name: EncoderLowering(traced, layers, dialect, module.options, encoder)
        for name, dialect in dialects(module.options).items()
    }
    for lowering in lowerings.values():
        lowering.write(module.parameters)
    main = lowerings[GRAPH_FILE]
    if count := main.plain_layers:
        warnings.warn(
            f"{count} attention layers have a mask or a form other than full, padded or windowed "
            "attention. They stay as traced, and their memory grows with the square of the length.",
            stacklevel=4,
        )
    main.graph.tidy()
    used = {value.name for value in main.graph.main.inputs if value.uses()}
    inputs = tuple(port.model_copy(update={"used": port.name in used}) for port in encoder.inputs)
    matrices = module.matrices(main.stored)
    told = tuple(
        name
        for name, x in lowerings.items()
        if any(value.name == ROW_LENGTHS for value in x.graph.main.inputs)
    )
    encoder = encoder.model_copy(
        update={"inputs": inputs, "matrices": matrices, "takes_lengths": told}
    )
    graphs = {name: (x.graph, x.dialect.runtime) for name, x in lowerings.items()}
    found: dict[str, int] = {}

    def finish(model: ir.Model) -> None:
        name = next(name for name, x in lowerings.items() if x.graph.model is model)
        if name == CUDA_GRAPH_FILE:
            found["replays"] = prepare_replay(lowerings[name].graph)
        _declare_ports(model, encoder, name)

    bundle = module.write(folder, encoder, matrices, graphs, source.text, finish)
    with progress("Checking whether rows can be padded"):
        found["padded_length"] = padded_length(bundle, encoder)
    manifest = bundle.manifest.model_copy(update={"model": encoder.model_copy(update=found)})
    bundle = Bundle(bundle.path, manifest)
    bundle.save_manifest()
    return bundle


def _declare_ports(model: ir.Model, encoder: Encoder, name: str) -> None:
    ports = encoder.ports(name)
    inputs = {port.name: port for port in ports.inputs}
    for value in list(model.graph.inputs):
        if value.name in inputs:
            value.shape = ir.Shape(inputs[value.name].shape)
        else:  # TensorRT would refuse an input that nothing reads
            model.graph.inputs.remove(value)
    for value, port in zip(model.graph.outputs, ports.outputs, strict=True):
        shape = list(port.shape)
        if port.name in encoder.picked:  # fewer than were asked for, if the row is shorter
            shape[1] = f"given_{shape[1]}"
        value.shape = ir.Shape(shape)
