"""The n-gram hash in NumPy, from a spec's constants."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from engram_deploy.models.spec import EngramSpec


class Hasher:
    """Every head of every layer side by side, in the order of the layers."""

    def __init__(self, spec: EngramSpec) -> None:
        layers = spec.layers.values()
        self.span, self.pad_id = spec.span, spec.pad_id
        self.multipliers = np.array([m for layer in layers for m in layer.multipliers], np.int64).T
        self.primes = np.array([p for layer in layers for p in layer.primes], np.int64)
        self.offsets = np.array([o for layer in layers for o in layer.offsets], np.int64)
        self.id_map = None if spec.id_map is None else np.array(spec.id_map, np.int64)

    def rows(self, ids: np.ndarray) -> np.ndarray:
        """`[..., span - 1 + T]` ids, oldest first, to `[..., T, all heads]` table rows."""
        if self.id_map is not None:
            ids = self.id_map[ids]
        one_token = ids.shape[-1] == self.span  # a decode step: the general view is slow to make
        windows = ids[..., None, :] if one_token else sliding_window_view(ids, self.span, axis=-1)
        mix = np.bitwise_xor.reduce(windows[..., None] * self.multipliers, axis=-2)
        return mix % self.primes + self.offsets

    def rows_from_start(self, ids: np.ndarray) -> np.ndarray:  # [..., T] -> [..., T, all heads]
        start = np.full((*ids.shape[:-1], self.span - 1), self.pad_id)
        return self.rows(np.concatenate([start, ids], axis=-1))
