"""Whether a GPU may pad an encoder's rows, so that rows of different lengths share a step.

Attention and Engram are told where each row ends, but the module's own code is not. So each graph
that a GPU runs is tried in exact arithmetic.
"""

from itertools import count

import numpy as np

from engram_deploy.bundle import Bundle
from engram_deploy.bundle.manifest import CUDA_GRAPH_FILE, GRAPH_FILE, Encoder
from engram_deploy.errors import BackendError
from engram_deploy.parity.exact_graph import open_exact, read_graph
from engram_deploy.parity.references import Outputs
from engram_deploy.runtimes import Model

_WIDEST = 1024
_LENGTHS = (1, 2, 5, 37)
# CUDA's graph takes one branch at multiples of 8, and another at all other widths.
_ALIGNED_WIDTH, _ODD_WIDTH = 48, 43
_SPECIAL_SHARE = 0.4
_NOISE = 1e-4  # as a share of an output's largest value
# Where the score of Engram's gate is near 0, rounding alone exceeds that. It is rare, whereas a
# module that sees its padding differs whatever the ids.
_DRAWS = 3


def padded_length(bundle: Bundle, encoder: Encoder) -> int:
    """The widest step in which each padded row gets what it gets alone. It is 0 if one does not."""
    options = bundle.manifest.options
    if any(port.default is None for port in encoder.inputs[1:]):
        return 0
    for port in encoder.outputs:
        is_per_row = all(isinstance(size, int) for size in port.shape[1:])
        if port.shape[:1] != ("batch",) or not (is_per_row or port.name in encoder.picked):
            return 0
    widest, special = min(options.max_length, _WIDEST), _special_ids(bundle, encoder.vocab_size)
    for graph in [CUDA_GRAPH_FILE, *[GRAPH_FILE] * (options.target == "tensorrt")]:
        try:
            with open_exact(bundle, graph, None) as model:
                trial = _Trial(model, encoder, widest, special)
                if trial.reads_padding() or not any(trial.agrees() for _ in range(_DRAWS)):
                    return 0
        except BackendError:  # saying what is wrong with a graph is left to verification
            return 0
    return widest


def _special_ids(bundle: Bundle, vocab_size: int) -> list[int]:
    """Ids that the module may treat apart, and that a draw from a large vocabulary would miss."""
    nodes = read_graph(bundle, CUDA_GRAPH_FILE).graph.all_nodes()
    tensors = (x.const_value for node in nodes if node.op_type == "Equal" for x in node.inputs if x)
    compared = {
        int(x.numpy().item()) for x in tensors if x and x.size == 1 and x.dtype.is_integer()
    }
    return sorted(compared & {*range(vocab_size)} | {0, vocab_size - 1})


class _Trial:
    def __init__(self, model: Model, encoder: Encoder, widest: int, special: list[int]) -> None:
        self._model, self._encoder, self._widest = model, encoder, widest
        self._lengths = np.unique(np.minimum(_LENGTHS, widest))
        self._rng, self._special = np.random.default_rng(0), special

    def reads_padding(self) -> bool:
        """Whether other ids in the padding change a single bit of a row's outputs."""
        lengths, width = self._lengths, min(_ALIGNED_WIDTH, self._widest)
        ids = self._draw(width)
        others = np.where(np.arange(width) < lengths[:, None], ids, self._draw(width))
        first, second = (self._padded(x, lengths, range(width)) for x in (ids, others))
        return not all(
            np.array_equal(one[name], other[name])
            for one, other in zip(first, second, strict=True)
            for name in one
        )

    def agrees(self) -> bool:
        """Whether new rows get what they get alone, at several widths and at picked positions."""
        lengths, ids = self._lengths, self._draw(self._widest)
        alone = [self._alone(row[:length]) for row, length in zip(ids, lengths, strict=True)]
        middle = int(lengths[-1]) // 2
        steps = [
            (slice(None), _ALIGNED_WIDTH, None),
            (slice(None), _ODD_WIDTH, None),
            (slice(-1, None), _ALIGNED_WIDTH, range(middle, middle + 1)),
            (slice(-1, None), self._widest, None),
        ]
        for rows, width, picked in steps:
            asked = picked or range(min(width, self._widest))
            found = self._padded(ids[rows, :width], lengths[rows], asked)
            for padded, whole in zip(found, alone[rows], strict=True):
                for name, values in self._at(whole, slice(asked.start, asked.stop)).items():
                    noise = _NOISE * np.abs(whole[name]).max(initial=0) * (values.dtype.kind == "f")
                    if not np.allclose(padded[name], values, rtol=0, atol=noise):
                        return False
        return True

    def _alone(self, ids: np.ndarray) -> Outputs:
        """The mask is given, so that CUDA's graph takes the branches that verification checks."""
        mask = self._encoder.mask
        given = {mask.name: np.full((1, len(ids)), mask.default)} if mask else {}
        return {name: x[0] for name, x in self._model.outputs_at(None, ids[None], **given).items()}

    def _padded(self, ids: np.ndarray, lengths: np.ndarray, asked: range) -> list[Outputs]:
        """Each row's outputs, without those at its padding."""
        outputs = self._model.padded_outputs(ids, lengths, asked)
        return [
            self._at({name: x[row] for name, x in outputs.items()}, slice(length - asked.start))
            for row, length in enumerate(lengths)
        ]

    def _at(self, outputs: Outputs, tokens: slice) -> Outputs:
        return {
            name: x[tokens] if name in self._encoder.picked else x for name, x in outputs.items()
        }

    def _draw(self, width: int) -> np.ndarray:
        rng, shape = self._rng, (len(self._lengths), width)
        usual = rng.integers(self._encoder.vocab_size, size=shape)
        ids = np.where(rng.random(shape) < _SPECIAL_SHARE, rng.choice(self._special, shape), usual)
        # A row of nothing but special ids may have no result: ESM divides by its unmasked share.
        ids[:, 0] = next(i for i in count() if i not in self._special) % self._encoder.vocab_size
        return ids
