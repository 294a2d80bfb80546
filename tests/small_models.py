"""Small models for the tests. Every weight is random."""

import zlib

import numpy as np
import torch

from engram_deploy.checkpoints.demo import save_random_checkpoint

ENGRAM = {
    "d_mem": 4,
    "n_heads_per_order": 2,
    "ngram_orders": [2, 3, 5],
    "table_size_targets": {"2": 53, "3": 101, "5": 211},
    "layer_inject_ids": [0, 1],
}
BACKBONE = {
    "vocab_size": 11,
    "dim": 32,
    "n_layers": 2,
    "n_heads": 2,
    "n_kv_heads": 1,
    "hidden_dim": 48,
    "max_seq_len": 320,
    "rope_theta": 10000.0,
}


def config(engram=(), **backbone):
    """The default test config with these changes. `engram=None` leaves Engram out."""
    return BACKBONE | backbone | ({} if engram is None else {"engram": ENGRAM | dict(engram)})


def checkpoint(folder, engram=(), **backbone):
    """Writes a checkpoint to `folder` and returns its model."""
    return save_random_checkpoint(config(engram, **backbone), folder)


def scaled(model, **factors):
    """Multiplies the weights of every layer with one of these names."""
    for name, weight in model.named_parameters():
        weight.data *= factors.get(name.split(".")[-2], 1)
    return model


def logits_of(model, ids):
    with torch.no_grad():
        return model(torch.as_tensor(np.asarray(ids))).numpy()


def random_ids(*shape, vocab=11, seed=0):
    return np.random.default_rng(seed).integers(vocab, size=shape)


def named_weight(name, shape):
    """A weight that depends on its name alone, so that recordings need no checkpoint."""
    noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    if len(shape) == 1:
        noise = 1 + 0.2 * noise
    elif name.endswith(("conv.weight", "embedding.emb.weight", "embedding.embedding.weight")):
        noise = 0.5 * noise
    else:
        noise = noise / np.sqrt(shape[1])
    return torch.from_numpy(noise.astype(np.float32))


def assert_close(actual, expected, tolerance=1e-4):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, equal_nan=False)
