"""What the manifest says of a traced module: its ports, and what its outputs mean."""

import onnx_ir as ir

from engram_deploy.bundle.manifest import Encoder, EncoderInput, ExportOptions, Head
from engram_deploy.bundle.ports import (
    LOGIT_POSITIONS,
    LOGITS,
    OUTPUT_POSITIONS,
    ROW_LENGTHS,
    TABLE_ROWS,
    UNMASKED,
)
from engram_deploy.checkpoints.encoders import LiveEncoder
from engram_deploy.checkpoints.live_layers import LiveLayer
from engram_deploy.errors import ExportError, listing
from engram_deploy.exporters.tracing.example import Example
from engram_deploy.exporters.tracing.trace import Trace, element_type
from engram_deploy.models.spec import EngramSpec

_OWN_INPUTS = {OUTPUT_POSITIONS, LOGIT_POSITIONS, TABLE_ROWS, ROW_LENGTHS, UNMASKED}
_KEEP_VALUES = {"Cast", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"}


def describe(
    source: LiveEncoder,
    example: Example,
    traced: Trace,
    layers: list[LiveLayer],
    defaults: dict[str, int | None],
    options: ExportOptions,
) -> Encoder:
    if taken := sorted(_OWN_INPUTS & example.tensors.keys()):
        raise ExportError(
            f"A bundle has its own input named {listing(taken)}. Rename the module's."
        )
    inputs: list[EncoderInput] = []
    pairs = zip(traced.model.graph.inputs, example.tensors.items(), strict=True)
    for value, (name, tensor) in pairs:
        limit = embedding_rows(value) or (None if inputs else _stated_vocabulary(example, layers))
        if limit and not inputs:  # a layer's map may be shorter than the embedding
            limit = min([limit, *(len(x.spec.id_map) for x in layers if x.spec.id_map)])
        inputs.append(
            EncoderInput(
                name=name,
                dtype=element_type(name, tensor),
                shape=(*example.axes(name), *tensor.shape[len(example.axes(name)) :]),
                limit=limit,
                default=defaults.get(name),
                example_range=(float(tensor.min()), float(tensor.max())),
            )
        )
    encoder = Encoder(
        module=type(example.module).__name__,
        engram_layers=tuple(layer.name for layer in layers),
        inputs=tuple(inputs),
        arguments=example.arguments,
        positional=example.positional,
        outputs=traced.outputs,
        hidden_from=example.hidden_from,
        picked=traced.per_token,
        engram=joint_spec(layers, "--tables-on host") if options.tables_on == "host" else None,
    )
    for letter, token in (source.text.spec.alphabet or {}).items():
        if len(letter) != 1 or token >= encoder.vocab_size:
            raise ExportError(
                f"The alphabet maps {letter!r} to {token}. It must map single characters to ids "
                f"below {encoder.vocab_size}."
            )
    return encoder.model_copy(update={"head": _head(source, encoder)})


def _head(source: LiveEncoder, encoder: Encoder) -> Head:
    head, logits = source.head, encoder.output(LOGITS)
    width = logits.shape[-1] if logits and len(logits.shape) > 1 else None
    if head.labels:
        labelled = logits and logits.shape[:-1] in (("batch",), ("batch", "length"))
        if not labelled or width != len(head.labels):
            raise ExportError(
                f"There are {len(head.labels)} labels, but the module does not return logits with "
                "as many values for each row or for each token."
            )
        return head.model_copy(update={"mask_id": None})
    predicts_tokens = LOGITS in encoder.picked and width == encoder.vocab_size
    if head.mask_id is not None and predicts_tokens and head.mask_id < encoder.vocab_size:
        return head
    if source.is_masked:
        raise ExportError(
            f"A masked model needs a mask id below {encoder.vocab_size}, and logits with as many "
            "values for each token."
        )
    return Head()


def have_joint_spec(layers: list[LiveLayer]) -> bool:
    return (
        len({(s.pad_id, s.id_map, s.d_mem, s.heads, s.span) for s in (x.spec for x in layers)}) < 2
    )


def joint_spec(layers: list[LiveLayer], user: str) -> EngramSpec:
    """For `user`, which hashes for all layers at once, and reads their rows side by side."""
    if not have_joint_spec(layers):
        raise ExportError(
            f"{user} needs Engram layers with the same heads, span, d_mem and pad_id."
        )
    constants = {index: layer.spec.layers[index] for index, layer in enumerate(layers)}
    return layers[0].spec.model_copy(update={"layers": constants})


def embedding_rows(value: ir.Value) -> int | None:
    """The fewest rows among the tables that `value` indexes."""
    sizes = []
    for node, slot in value.uses():
        table = node.inputs[0]
        if node.op_type in _KEEP_VALUES and slot == 0:
            sizes.append(embedding_rows(node.outputs[0]))
        elif node.op_type == "Gather" and table and table.const_value is not None:
            sizes.append(table.const_value.shape.numpy()[node.attributes.get_int("axis", 0)])
    return min(filter(None, sizes), default=None)


def _stated_vocabulary(example: Example, layers: list[LiveLayer]) -> int:
    """For ids that reach no embedding directly. Too low a bound refuses ids, and misreads none."""
    configs = [getattr(example.module, "config", None)]
    configs += [getattr(layer.module, "cfg", None) for layer in layers]
    stated = next((c.vocab_size for c in configs if c and hasattr(c, "vocab_size")), 0)
    return max(stated, int(next(iter(example.tensors.values())).max()) + 1)
