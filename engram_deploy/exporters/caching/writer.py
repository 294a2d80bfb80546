"""Writing the bundle of a live decoder: one trace, and from it a graph for each runtime."""

from pathlib import Path

from engram_deploy.bundle import Bundle
from engram_deploy.bundle.manifest import GRAPH_FILE, Decoder, ExportOptions, TracedFrom
from engram_deploy.checkpoints.decoders import LiveDecoder
from engram_deploy.checkpoints.deepseek_layer import mapping_every_id
from engram_deploy.checkpoints.live_layers import LiveLayer
from engram_deploy.checkpoints.widening import in_fp32
from engram_deploy.errors import ExportError, listing
from engram_deploy.exporters.caching.example import DecoderExample
from engram_deploy.exporters.caching.lowering import TracedLowering
from engram_deploy.exporters.caching.refusals import untraceable
from engram_deploy.exporters.caching.rewrite import StepTrace, step_trace
from engram_deploy.exporters.lowering.dialects import dialects
from engram_deploy.exporters.tracing.description import embedding_rows, joint_spec
from engram_deploy.exporters.tracing.trace import Trace, trace
from engram_deploy.exporters.tracing.traced_module import TracedModule, cut_context
from engram_deploy.models.spec import TracedSpec
from engram_deploy.progress import progress


def write_cached(
    source: LiveDecoder, options: ExportOptions, exact_length: bool, folder: Path
) -> Bundle:
    """Unless `exact_length`, the context is cut down to what the module itself allows."""
    with in_fp32(source.module):
        example = DecoderExample(source.module, source.example)
    text = source.text(example.vocab_size)
    with mapping_every_id(source.module, example.vocab_size):
        with progress("Tracing the module"):
            module = TracedModule(example, options, exact_length)
            _check_causal(module.layers)
            engram = joint_spec(module.layers, "A decoder") if module.layers else None
            module.check_layers(example.vocab_size)
            step = _step(module, example, exact_length)
        spec = TracedSpec(
            module=source.name,
            vocab_size=example.vocab_size,
            dim=step.dim,
            n_layers=len(step.attention),
            n_heads=max((heads.count for heads, _ in step.attention), default=0),
            engram=engram,
        )
        lowerings = {
            name: TracedLowering(step, module.layers, dialect, module.options, spec)
            for name, dialect in dialects(module.options).items()
        }
        stored, *_ = [lowering.write(module.parameters) for lowering in lowerings.values()]
        if not (main := lowerings[GRAPH_FILE].step).states:
            raise ExportError("The module has no attention and no Engram fusion: nothing to cache.")
        names, matrices = tuple(x.name for x in module.layers), module.matrices(stored)
        decoder = Decoder(
            spec=spec,
            traced=TracedFrom(call=example.call, engram_layers=names, matrices=matrices),
            states=tuple(main.states),
            capacity=main.capacity,
            graphs={name: lowering.ports for name, lowering in lowerings.items()},
        )
        graphs = {name: (x.graph, x.dialect.runtime) for name, x in lowerings.items()}
        return module.write(folder, decoder, matrices, graphs, text)


def _check_causal(layers: list[LiveLayer]) -> None:
    if names := [layer.name for layer in layers if layer.spec.lookahead]:
        raise ExportError(
            f"The module cannot decode with a cache: the conv of {listing(names)} is not causal "
            "(conv_causal is false), so it sees later tokens."
        )


def _step(module: TracedModule, example: DecoderExample, exact_length: bool) -> StepTrace:
    """Also sets the context of `module`."""
    traced, context = _trace(module, example, module.length), module.options.max_length
    # Code often applies a window only to rows that are longer. That path holds for all rows.
    while traced.longest and traced.longest + 1 < context:
        try:
            traced = _trace(module, example, traced.longest + 1)
        except ExportError:  # the module itself fails there
            break
    module.set_context(cut_context(traced, context, exact_length))
    if (rows := embedding_rows(traced.model.graph.inputs[0])) and rows < example.vocab_size:
        raise ExportError(
            f"The module has {example.vocab_size:,} logits, but takes only {rows:,} different ids."
        )
    names = [layer.name for layer in module.layers]
    step = step_trace(traced.model, module.options.max_length, names)
    length = max(module.length, traced.shortest)
    with in_fp32(example.module):
        example.check_prefixes(length, [1, 2, 3, traced.shortest - 1, module.length, length - 1])
    return step


def _trace(module: TracedModule, example: DecoderExample, length: int) -> Trace:
    try:
        with in_fp32(example.module):
            return trace(example, module.layers, length)
    except ExportError as error:
        raise untraceable(example.module, error) from error.__cause__
