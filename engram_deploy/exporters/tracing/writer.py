"""Writing a live module's bundle: one trace, and from it a graph for each runtime."""

import warnings
from collections.abc import Mapping
from pathlib import Path

import onnx_ir as ir
from safetensors.torch import save
from torch import Tensor, nn

from engram_deploy.bundle import Bundle
from engram_deploy.bundle.manifest import (
    GRAPH_FILE,
    IMPORTANCE_FILE,
    TABLES_FILE,
    TOKENIZER_FILE,
    WEIGHTS_FILE,
    Encoder,
    ExportOptions,
    StoredAs,
)
from engram_deploy.checkpoints.checkpoint import largest_magnitude
from engram_deploy.checkpoints.encoders import LiveEncoder
from engram_deploy.checkpoints.live_layers import LiveLayer, find_layers
from engram_deploy.checkpoints.widening import in_fp32
from engram_deploy.errors import ExportError, listing
from engram_deploy.exporters.bundle_files import write_graph, write_host_tables, write_manifest
from engram_deploy.exporters.calibration import measure_importance, random_ids
from engram_deploy.exporters.limits import check_fp16_range, check_has_engram, check_tables_fit
from engram_deploy.exporters.lowering.dialects import dialects
from engram_deploy.exporters.passes import apply_passes
from engram_deploy.exporters.tracing.description import describe
from engram_deploy.exporters.tracing.encoder import EncoderLowering
from engram_deploy.exporters.tracing.example import Example
from engram_deploy.exporters.tracing.trace import PREFIX, Trace, trace
from engram_deploy.exporters.weight_file import WeightFile
from engram_deploy.models.quantization import Quantizer
from engram_deploy.progress import progress

_TRACED_LENGTH = 19  # a prime, which no stride or block size in the module is likely to divide


def write_traced(
    source: LiveEncoder, options: ExportOptions, exact_length: bool, folder: Path
) -> Bundle:
    """Unless `exact_length`, the context is cut down to what the module itself allows."""
    example = Example(source.module, source.example)
    with progress("Tracing the module"), in_fp32(source.module):
        layers, parameters = find_layers(source.module), example.parameters()
        check_has_engram(bool(layers), options)
        for layer in layers:
            check_tables_fit(layer.spec, options)
        example.check_layers_run(layers)
        context = options.max_length if exact_length else min(options.max_length, example.context())
        length = max(2, min(context, max(example.length, _TRACED_LENGTH)))
        defaults = {name: example.default(name, length) for name in list(example.tensors)[1:]}
        traced = trace(example, layers, length)
    options = options.model_copy(update={"max_length": _context(traced, context, exact_length)})
    encoder = describe(source, example, traced, layers, defaults, options)
    lowerings = {
        name: EncoderLowering(traced, layers, dialect, options, encoder.vocab_size)
        for name, dialect in dialects(options).items()
    }
    for lowering in lowerings.values():
        lowering.write({PREFIX + name: tensor for name, tensor in parameters.items()})
    main = lowerings[GRAPH_FILE]
    if count := main.plain_layers:
        warnings.warn(
            f"{count} attention layers have a mask or a form other than full, padded or windowed "
            "attention. They stay as traced, and their memory grows with the square of the length.",
            stacklevel=4,
        )
    matrices = {name.removeprefix(PREFIX): stored for name, stored in main.stored.items()}
    matrices |= {n: StoredAs(role="matrix") for layer in layers for n in layer.matrices.values()}
    _check_range({name: parameters[name] for name in matrices}, layers, options)
    main.graph.tidy()
    used = {value.name for value in main.graph.main.inputs if value.uses()}
    inputs = tuple(port.model_copy(update={"used": port.name in used}) for port in encoder.inputs)
    encoder = encoder.model_copy(update={"inputs": inputs, "matrices": matrices})

    importance = _importance(example, encoder, options.max_length) if options.weights else {}
    if importance:
        (folder / IMPORTANCE_FILE).write_bytes(save(importance))
    if tokenizer := source.text.tokenizer:
        (folder / TOKENIZER_FILE).write_bytes(tokenizer)
    quantizer, records = Quantizer(options, _as_in_graph(importance, layers)), {}
    with progress("Writing the graph and weights") as advance:
        with WeightFile(folder / WEIGHTS_FILE, advance) as weights:
            for name, lowering in lowerings.items():
                runtime = lowering.dialect.runtime
                model = apply_passes(lowering.graph, runtime, quantizer, wide_parameters=True)
                _declare_ports(model, encoder)
                if runtime == "tensorrt" and name == GRAPH_FILE:
                    _check_for_tensorrt(model)
                write_graph(model, folder / name, weights)
        records[WEIGHTS_FILE] = weights.record()
        if encoder.engram:
            tables = (layer.table for layer in layers)
            records[TABLES_FILE] = write_host_tables(folder, tables, quantizer, advance)
    return write_manifest(folder, options, encoder, source.text.spec, records)


def _context(traced: Trace, context: int, is_exact: bool) -> int:
    if traced.longest is None or traced.longest >= context:
        return context
    if is_exact:
        raise ExportError(
            f"max_length is {context:,}, but the module's trace holds only up to "
            f"{traced.longest:,} tokens: past that, its code fails or takes another path."
        )
    return traced.longest


def _check_range(
    matrices: Mapping[str, Tensor], layers: list[LiveLayer], options: ExportOptions
) -> None:
    narrowed = dict(matrices) if options.precision == "fp16" else {}
    if options.table_type == "fp16":
        narrowed |= {f"the table of {layer.name}": layer.table for layer in layers}
    check_fp16_range({name: largest_magnitude(name, t.detach()) for name, t in narrowed.items()})


def _importance(example: Example, encoder: Encoder, max_length: int) -> dict[str, Tensor]:
    """By the names of the module's weights."""
    ids = random_ids(encoder.vocab_size, max_length)
    inputs, first = example.resized(*ids.shape), encoder.inputs[0].name
    inputs[first] = ids.to(inputs[first].dtype)
    module = example.module
    with progress("Measuring activations"), in_fp32(module):
        owners = {id(m.weight): m for m in module.modules() if isinstance(m, nn.Linear)}
        found = {name: owners.get(id(module.get_parameter(name))) for name in encoder.matrices}
        dense = {name: layer for name, layer in found.items() if layer is not None}
        return measure_importance(dense, lambda: example.run(inputs))


def _as_in_graph(importance: Mapping[str, Tensor], layers: list[LiveLayer]) -> dict[str, Tensor]:
    names = {PREFIX + name: name for name in importance}
    for layer in layers:
        names |= layer.matrices
    return {ours: importance[theirs] for ours, theirs in names.items() if theirs in importance}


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


def _check_for_tensorrt(model: ir.Model) -> None:
    used = {node.op_type for node in model.graph.all_nodes()}
    if refused := sorted(name for name in used if name.startswith(("Bitwise", "BitShift"))):
        raise ExportError(
            f"Outside its Engram layers the module uses {listing(refused)}, which TensorRT lacks."
        )
