"""Runs of decode steps whose tokens the device chooses and feeds back, with one wait for all."""

from time import perf_counter

import numpy as np

from engram_deploy.bundle import tails
from engram_deploy.bundle.tails import RUN_STEPS, TailName
from engram_deploy.errors import BackendError
from engram_deploy.runtimes.decoding.cache import Cache
from engram_deploy.runtimes.decoding.sampling import Sampler
from engram_deploy.runtimes.decoding.sequence import Sequence

_COLDEST = 1e30  # as good as greedy, and within fp32
_GREEDY = 1, 1, 1, 0
_SHORT_RUN = 8  # steps, where someone reads each token, or a stop may waste the rest
_REST = 64  # steps on the host, after a run that lost half of its tokens


class Runs:
    def __init__(self) -> None:
        self._rest = 0

    def suit(self, running: list[Sequence]) -> bool:
        """Whether the next tokens are to come from a run. If not, the host makes one step's."""
        if self._rest:
            self._rest -= 1
            return False
        return not any(sequence.sampler.needs_host for sequence in running)

    def make(self, cache: Cache, running: list[Sequence], last: list[list[int]]) -> float:
        """Gives each sequence its next tokens. Returns the seconds that a step took."""
        room = cache.max_length - max(map(len, cache.histories[: len(running)]))
        is_short = any(s.on_piece or s.settings.stop_ids or s.settings.stop for s in running)
        steps = min(_SHORT_RUN if is_short else RUN_STEPS, room, max(s.left for s in running))
        tail, inputs = _tail_inputs([sequence.sampler for sequence in running])
        start = perf_counter()
        try:
            made = cache.run_ahead(last, steps, tail, inputs)
        except BackendError as error:
            made = []
            for sequence in running:
                sequence.finish(error)
        seconds = perf_counter() - start
        lost = 0
        for row, (sequence, (tokens, logprobs)) in enumerate(zip(running, made, strict=False)):
            # How many of its ids the row lacks: the last, and any that the context has slid past.
            lacking = len(sequence.ids) + len(tokens) - len(cache.histories[row])
            try:
                sequence.extend(tokens, logprobs)
            except Exception as error:  # from its own text
                sequence.finish(error)
            if sequence.finished:  # what ran past its end is cut off
                cache.rewind(row, len(sequence.ids) - lacking)
            else:
                lost += steps - len(tokens)
        # The host chooses what the device could not: from a large nucleus, or after an overflow.
        self._rest = _REST if 2 * lost > steps * len(running) else int(lost > 0)
        return seconds / steps


def _tail_inputs(samplers: list[Sampler]) -> tuple[TailName, dict[str, np.ndarray]]:
    most = max(len(sampler.settings.logit_bias) for sampler in samplers)
    shape = len(samplers), 1 << max(most - 1, 0).bit_length()
    ids, bias = np.zeros(shape, np.int64), np.zeros(shape, np.float32)
    for row, sampler in enumerate(samplers if most else ()):
        if sampler.settings.logit_bias:
            # An id that is repeated gets the same score each time.
            ids[row], values = (np.resize(own, shape[1]) for own in sampler.bias)
            bias[row] = np.where(values < -_COLDEST, -np.inf, values)
    inputs: dict[str, np.ndarray] = {tails.BIASED_IDS: ids, tails.BIAS: bias}
    if not any(sampler.settings.temperature for sampler in samplers):
        return "greedy", inputs
    filters = np.array([s.filters if s.settings.temperature else _GREEDY for s in samplers], float)
    filters[:, 0] = 1 / filters[:, 0].clip(1 / _COLDEST, _COLDEST)
    names = tails.COLDNESS, tails.TOP_K, tails.TOP_P, tails.MIN_P
    inputs |= dict(zip(names, filters.T[..., None], strict=True))
    uniforms = [
        s.uniforms(RUN_STEPS) if s.settings.temperature else [0] * RUN_STEPS for s in samplers
    ]
    return "draw", inputs | {tails.UNIFORMS: np.array(uniforms)}
