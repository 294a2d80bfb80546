"""Writing a live encoder's bundle: one trace, and from it a graph for each runtime."""

import warnings
from functools import partial
from pathlib import Path

import onnx_ir as ir

from engram_deploy.bundle import Bundle
from engram_deploy.bundle.manifest import (
    GRAPH_FILE,
    Encoder,
    ExportOptions,
)
from engram_deploy.checkpoints.encoders import LiveEncoder
from engram_deploy.checkpoints.widening import in_fp32
from engram_deploy.exporters.lowering.dialects import dialects
from engram_deploy.exporters.tracing.description import describe
from engram_deploy.exporters.tracing.encoder import EncoderLowering
from engram_deploy.exporters.tracing.example import Example
from engram_deploy.exporters.tracing.trace import trace
from engram_deploy.exporters.tracing.traced_module import TracedModule, cut_context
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
        name: EncoderLowering(traced, layers, dialect, module.options, encoder.vocab_size)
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
    encoder = encoder.model_copy(update={"inputs": inputs, "matrices": matrices})
    graphs = {name: (x.graph, x.dialect.runtime) for name, x in lowerings.items()}
    finish = partial(_declare_ports, encoder=encoder)
    return module.write(folder, encoder, matrices, graphs, source.text, finish)


def _declare_ports(model: ir.Model, encoder: Encoder) -> None:
    ports = encoder.ports(GRAPH_FILE)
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
