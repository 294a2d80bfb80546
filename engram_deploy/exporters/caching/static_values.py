"""Evaluating the values of a trace that do not depend on the ids: positions, angles and masks."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from engram_deploy.errors import ExportError
from engram_deploy.exporters.caching.layouts import B, T, axes_with, shape_of
from engram_deploy.exporters.caching.refusals import refusal
from engram_deploy.exporters.graph import INT64, IR_VERSION, Graph
from engram_deploy.exporters.tracing.values import operands
from engram_deploy.runtimes.backends.ort_session import session_options

_SHORT_LENGTHS = 2, 3, 20, 97
_ROUNDING = 1e-6  # a vectorised cosine and a scalar one differ in their last digit

# From a batch size, a length and some positions, to arrays.
Evaluate = Callable[[int, int, np.ndarray], list[np.ndarray]]


class StaticValues:
    def __init__(self, graph: Graph, context: int) -> None:
        self.context, self._graph, self._ids = context, graph, graph.main.inputs[0]
        self.queries = ir.val("asked_queries", INT64, ["asked"])  # for masks
        self.table = cache(self._table_once)

    @property
    def probes(self) -> list[tuple[int, int]]:
        """Batch sizes and lengths below the context, at which a value must not be another."""
        short = [(2, length) for length in _SHORT_LENGTHS]
        long = [(1, self.context // 2), (1, self.context - 1)]
        return [(batch, length) for batch, length in short + long if 1 < length < self.context]

    def evaluator(self, values: Sequence[ir.Value]) -> Evaluate:
        op = self._graph.op
        outputs, inputs = [op.Identity(value) for value in values], [self._ids, self.queries]
        nodes = ancestors(outputs)
        fixed = {x: None for node in nodes for x in operands(node) if x.const_value is not None}
        view = ir.GraphView(inputs, outputs, nodes=nodes, initializers=list(fixed), name="static")
        view.opset_imports[""] = self._graph.model.opset_imports[""]
        proto = ir.to_proto(ir.Model(view, ir_version=IR_VERSION))  # type: ignore[arg-type]
        del proto.graph.value_info[:]  # a mask's shape no longer holds for some of its rows
        for output in proto.graph.output:
            output.type.tensor_type.ClearField("shape")
        options = session_options(1)
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_mem_reuse = options.enable_cpu_mem_arena = False
        session = cache(
            lambda: ort.InferenceSession(
                proto.SerializeToString(), options, ["CPUExecutionProvider"]
            )
        )

        def evaluate(batch: int, length: int, queries: np.ndarray) -> list[np.ndarray]:
            arrays = np.zeros((batch, length), np.int64), queries
            try:
                return session().run(None, {x.name: a for x, a in zip(inputs, arrays, strict=True)})
            except Exception as error:  # the library's errors derive from Exception directly
                raise self.too_long(length, " ".join(str(error).split())[-300:]) from error

        return evaluate

    def too_long(self, length: int, reason: str) -> ExportError:
        return ExportError(
            f"The module's positions or masks cannot be worked out for {length:,} tokens. If that "
            f"is more than it takes, export with a lower max_length. The cause: {reason}"
        )

    def _table_once(self, value: ir.Value) -> np.ndarray:
        """`value` for one row of the whole context, of which any shorter row's is the start."""
        shape, maker = shape_of(value), [node for node in [value.producer()] if node]
        axes = axes_with(T, shape or ())
        if (
            shape is None
            or len(axes) > 1
            or any(size not in (B, T) and size >= B for size in shape)
        ):
            raise refusal(
                maker, "depends on the length, or on pairs of positions outside attention"
            )
        evaluate, nothing = self.evaluator([value]), np.zeros(0, np.int64)
        (whole,) = evaluate(1, self.context, nothing)
        if whole.shape != shape_of(value, 1, self.context):
            raise self.too_long(self.context, f"it has a table of the shape {list(whole.shape)}")
        for batch, length in self.probes:
            (part,) = evaluate(batch, length, nothing)
            start = whole.take(np.arange(length), axes[0]) if axes else whole
            if part.shape != shape_of(value, batch, length) or not np.allclose(
                part, start, _ROUNDING, _ROUNDING
            ):
                raise refusal(
                    maker,
                    "gives a scale or another value that depends on the length, or on the row. "
                    "Each new token would change the earlier ones. If that starts only at some "
                    "length, export with a lower max_length",
                )
        return whole


def ancestors(
    values: Sequence[ir.Value], stop: Callable[[ir.Node], bool] = lambda node: False
) -> list[ir.Node]:
    """The nodes that `values` are made by, in no order. Those at which to `stop` are left out."""
    found: dict[ir.Node, None] = {}
    waiting = list(values)
    while waiting:
        node = waiting.pop().producer()
        if node is not None and node not in found and not stop(node):
            found[node] = None
            waiting += operands(node)
    return list(found)
