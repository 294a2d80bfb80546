"""The inputs of one decoder step, and the state that it updates in place."""

import copy
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
import onnx_ir as ir

from engram_deploy.bundle import ports
from engram_deploy.bundle.manifest import StateSpec
from engram_deploy.exporters.graph import FLOAT, PRECISION, Graph
from engram_deploy.exporters.weights import onnx_type


class StepInputs:
    """`T` new tokens for each of `B` rows, each row at its own position."""

    def __init__(
        self, graph: Graph, declared: ports.Ports, capacity: int | None, branching: bool
    ) -> None:
        self.graph, self.branching = graph, branching
        self.capacity = capacity  # None leaves the state's length to whoever runs the graph
        self.inputs = {
            port.name: graph.input(port.name, onnx_type(port.dtype), port.shape)
            for port in declared.inputs
        }
        self.ids, self.past_lengths = self.inputs[ports.INPUT_IDS], self.inputs[ports.PAST_LENGTHS]
        self.states: list[StateSpec] = []
        self.single = False  # true in the branch that runs when T is 1
        self._made: dict[str, ir.Value] = {}
        if capacity and (window := self.inputs.get(ports.CACHE_WINDOW)):
            # With this default, a program that gives no window reads the whole cache.
            graph.defaults[window] = ir.tensor(np.zeros(capacity, np.int32), name=window.name)

    def by_width(self, lower: Callable[[Self], Sequence[ir.Value]]) -> Sequence[ir.Value]:
        """Lowers a part twice if the graph branches: for one token a row, and for any number.

        The If is decided on the host from a shape, so a captured step holds one branch alone.
        """
        if not self.branching:
            return lower(self)
        g = self.graph
        single = self.once("single", lambda: g.op.Equal(g.size(self.ids, 1), [1]))

        def branch(is_single: bool) -> Sequence[ir.Value]:
            inner = copy.copy(self)
            inner.single, inner._made = is_single, {}
            return lower(inner)

        return g.choose(single, branch)

    @property
    def token_indices(self) -> ir.Value | None:
        """0 to T - 1, unless T is known to be 1."""
        g = self.graph
        return None if self.single else self.once("indices", lambda: g.arange(g.size(self.ids, 1)))

    @property
    def positions(self) -> ir.Value:  # [B, T]
        def lower() -> ir.Value:
            starts = self.graph.op.Unsqueeze(self.past_lengths, [1])
            return starts if self.single else self.graph.op.Add(starts, self.token_indices)

        return self.once("positions", lower)

    def pick(self, *values: ir.Value) -> Sequence[ir.Value]:
        """Each `[B, T, ...]` value, cut down to the positions whose logits are wanted."""

        def lower(step: Self) -> list[ir.Value]:
            op = self.graph.op
            if step.single:
                return [op.Identity(x) for x in values]
            wanted = op.Unsqueeze(self.inputs[ports.LOGIT_POSITIONS], [2])
            return [op.GatherND(x, wanted, batch_dims=1) for x in values]

        return self.by_width(lower)

    def past(self, state: StateSpec) -> ir.Value:
        self.states.append(state)
        value = self.graph.input(state.input, FLOAT, self._shape(state))
        value.meta[PRECISION] = "full" if state.dtype == "fp32" else "half"
        return value

    def present(self, state: StateSpec, value: ir.Value) -> ir.Value:
        self.graph.output(value, state.output, self._shape(state))
        value.meta[PRECISION] = "full" if state.dtype == "fp32" else "half"
        return value

    def write(self, state: StateSpec, new: ir.Value) -> ir.Value:
        """The state with `new` ([B, heads, T, width]) written at each row's position."""
        op, start = self.graph.op, self.past_lengths
        if state.lead:
            start = self.once(f"lead {state.lead}", lambda: op.Add(start, [state.lead]))
        return self.present(state, op.TensorScatter(self.past(state), new, start, axis=-2))

    def once(self, name: str, lower: Callable[[], ir.Value]) -> ir.Value:
        """A value that later layers share, as far as they are in the same branch."""
        if name not in self._made:
            self._made[name] = lower()
        return self._made[name]

    def _shape(self, state: StateSpec) -> list[int | str]:
        symbol = f"capacity_plus_{state.lead}" if state.lead else "capacity"
        length = symbol if self.capacity is None else self.capacity + state.lead
        return ["batch", state.heads, length, state.width]
