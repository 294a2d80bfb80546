"""The graphs of a bundle's tails, in standard operators, for every backend alike."""

import math
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import onnx_ir as ir

from engram_deploy.bundle import tails
from engram_deploy.bundle.manifest import Decoder, Encoder
from engram_deploy.bundle.ports import INPUT_IDS, PAST_LENGTHS, RECENT_IDS, Ports
from engram_deploy.bundle.tails import MAX_LISTED, NEXT, RESULT, RUN_STEPS, VALUES, TailName
from engram_deploy.exporters.graph import Graph
from engram_deploy.exporters.weights import onnx_type

Values = Mapping[str, ir.Value]
# From `[B, vocab]` scores to `[B, 1]` tokens and, unless all are sure, which of them are.
Choose = Callable[[Graph, Values, ir.Value, int], tuple[ir.Value, ir.Value | None]]


def tail_graphs(
    model: Decoder | Encoder, host_tables: bool
) -> dict[TailName, tuple[Ports, ir.Model]]:
    """Those that this model's jobs can use."""
    vocab_size, parts = model.vocab_size, dict[TailName, tuple[Ports, Callable[..., Values]]]()
    if hidden := model.hidden_state:
        parts["pool"] = tails.pool_ports(hidden[1]), _pool
    if model.decodes or model.head.mask_id is not None:
        parts["pick"] = tails.pick_ports(vocab_size), _pick
    if model.decodes and not host_tables:  # or else the host must hash each token
        recent = model.engram.span - 1 if model.engram else 0
        choices: dict[TailName, Choose] = {"greedy": _likeliest, "draw": _drawn}
        for name, choose in choices.items():
            ports = tails.choice_ports(vocab_size, recent, draws=name == "draw")
            parts[name] = ports, partial(_choice, choose=choose, vocab_size=vocab_size)
    return {name: (ports, _graph(ports, lower)) for name, (ports, lower) in parts.items()}


def _graph(ports: Ports, lower: Callable[[Graph, Values], Values]) -> ir.Model:
    g = Graph()
    outputs = lower(g, {p.name: g.input(p.name, onnx_type(p.dtype), p.shape) for p in ports.inputs})
    for port in ports.outputs:
        outputs[port.name].dtype = onnx_type(port.dtype)
        g.output(outputs[port.name], port.name, port.shape)
    return g.finish()


def _pool(g: Graph, x: Values) -> Values:
    return {RESULT: g.op.MatMul(x[tails.WEIGHTS], x[VALUES])}


def _pick(g: Graph, x: Values) -> Values:
    flat = g.op.Reshape(g.op.LogSoftmax(x[VALUES], axis=-1), [0, -1])
    return {RESULT: g.op.GatherElements(flat, x[tails.PICKS], axis=1)}


def _choice(g: Graph, x: Values, choose: Choose, vocab_size: int) -> Values:
    op, logits, biased = g.op, g.op.Reshape(x[VALUES], [-1, vocab_size]), x[tails.BIASED_IDS]
    raised = op.Add(op.GatherElements(logits, biased, axis=1), x[tails.BIAS])
    token, is_sure = choose(g, x, op.ScatterElements(logits, biased, raised, axis=1), vocab_size)
    # A NaN among the logits, or an infinity, leaves no log-probability finite.
    logprob = op.GatherElements(op.LogSoftmax(logits, axis=-1), token, axis=1)
    if is_sure is not None:
        logprob = op.Where(is_sure, logprob, -math.inf)

    def shifted(name: str, last: ir.Value) -> ir.Value:
        return op.Slice(op.Concat(x[name], last, axis=1), [1], [1 << 30], [1])

    carried = {
        INPUT_IDS: token,
        PAST_LENGTHS: op.Add(x[PAST_LENGTHS], 1),
        tails.CHOSEN: shifted(tails.CHOSEN, token),
        tails.LOGPROBS: shifted(tails.LOGPROBS, logprob),
    }
    if RECENT_IDS in x:
        carried[RECENT_IDS] = shifted(RECENT_IDS, x[INPUT_IDS])
    if tails.UNIFORMS in x:
        turned = g.constant(np.roll(np.arange(RUN_STEPS), -1))
        carried[tails.UNIFORMS] = op.Gather(x[tails.UNIFORMS], turned, axis=1)
    return {NEXT + name: value for name, value in carried.items()}


def _likeliest(g: Graph, x: Values, scores: ir.Value, vocab_size: int) -> tuple[ir.Value, None]:
    return g.op.ArgMax(scores, axis=1), None


def _drawn(g: Graph, x: Values, scores: ir.Value, vocab_size: int) -> tuple[ir.Value, ir.Value]:
    """As the host's sampler draws: by inverse CDF in the order of the ids.

    Only the best `MAX_LISTED` are sorted, so a larger nucleus is left to the host.
    """
    op, count = g.op, min(vocab_size, MAX_LISTED)
    best, best_ids = op.TopK(scores, [count], axis=1, _outputs=2)  # of equals, the lowest id first
    peak = op.Slice(best, [0], [1], [1])

    def weights_of(values: ir.Value) -> ir.Value:
        return op.Exp(op.Mul(op.Sub(values, peak), x[tails.COLDNESS]))

    ranks = g.constant(np.arange(count), np.float32)
    ranked = op.Where(op.Less(ranks, x[tails.TOP_K]), weights_of(best), 0.0)
    total = listed = op.ReduceSum(ranked, [1])
    others = scores  # if all are listed, each of these is overwritten
    if count < vocab_size:
        others, has_top_k = weights_of(scores), op.LessOrEqual(x[tails.TOP_K], float(count))
        total = op.Where(has_top_k, listed, op.ReduceSum(others, [1]))
        lists_all = op.Or(has_top_k, op.Less(x[tails.TOP_P], 1.0))
        others = op.Where(op.Or(lists_all, op.Less(others, x[tails.MIN_P])), 0.0, others)
    nucleus = op.Mul(total, x[tails.TOP_P])
    in_nucleus = op.Less(op.CumSum(ranked, 1, exclusive=1), nucleus)
    kept = op.Where(op.And(in_nucleus, op.GreaterOrEqual(ranked, x[tails.MIN_P])), ranked, 0.0)
    weights = op.ScatterElements(others, best_ids, kept, axis=1)
    uniform = op.Slice(x[tails.UNIFORMS], [0], [1], [1])
    token, is_sure = _inverse_cdf(g, weights, uniform, vocab_size)
    if count < vocab_size:
        is_sure = op.And(is_sure, op.Not(op.And(lists_all, op.Less(listed, nucleus))))
    return token, is_sure


def _inverse_cdf(
    g: Graph, weights: ir.Value, uniform: ir.Value, size: int
) -> tuple[ir.Value, ir.Value]:
    """The `[B, 1]` place in `[B, size]` weights, and whether rounding has left one."""
    op = g.op
    if size <= MAX_LISTED:
        totals = op.CumSum(weights, 1)
    else:  # in blocks, since one long sum is serial on a GPU, and loses digits
        block = math.isqrt(size - 1) + 1
        blocks = op.Reshape(op.Pad(weights, [0, 0, 0, block**2 - size]), [-1, block, block])
        within = op.CumSum(blocks, 2)
        before = op.CumSum(op.Slice(within, [block - 1], [block], [2]), 1, exclusive=1)
        totals = op.Slice(op.Reshape(op.Add(within, before), [-1, block**2]), [0], [size], [1])
    target = op.Mul(op.Slice(totals, [size - 1], [size], [1]), uniform)
    # Rounding may lift the total at a token of no weight, which must never be drawn.
    hits = op.Where(op.Greater(totals, target), op.Sign(weights), 0.0)
    place = op.ArgMax(hits, axis=1)
    return place, op.Greater(op.GatherElements(hits, place, axis=1), 0.0)
