"""DeepSeek's layer, and layers that only look like an original."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import engram_deploy as ed
from engram_deploy.checkpoints import spec_from_config
from engram_deploy.models.backbone import Transformer, randomize
from tests import deepseek_model
from tests.decoder_models import IDS, Decoder
from tests.deepseek_model import LAYERS, RECORDED
from tests.hooked_models import Direct, Memory
from tests.small_models import assert_close, config


def test_deepseek_layers_equal_the_reference_file(tmp_path, target):
    module, ids = deepseek_model.Model(), RECORDED["input_ids"]
    options = {"target": target, "max_length": 64}
    bundle = ed.export_module(module, ids, tmp_path / "b", cache=True, **options)
    model = ed.load(bundle.path, "cpu")
    batch = model.batch(2)
    steps = [batch.feed(ids[:, i : i + 1]) for i in range(ids.shape[1])]
    assert_close(np.stack(steps, axis=1)[..., :11], RECORDED["logits"])
    layers = zip(LAYERS, model.spec.engram.layers.values(), strict=True)
    rows = np.concatenate([RECORDED[f"hash_{i}"] + hashed.offsets for i, hashed in layers], axis=-1)
    np.testing.assert_array_equal(model.batch(2).feed_hash_rows(ids), rows)
    # Ids that the tokenizer lacks can be sampled, and the user's own map stays as it was.
    assert np.isfinite(model.logits([[319, 5]])).all()
    assert (
        module.blocks[0].engram.hash_mapping.compressed_tokenizer.lookup_table is RECORDED["id_map"]
    )


def test_deepseek_layers_in_a_quantised_encoder(tmp_path):
    options = {"weights": "int8", "tables": "int8", "max_length": 64}
    bundle = ed.export_module(deepseek_model.Model(), IDS, tmp_path / "b", **options)
    assert bundle.manifest.verification.status == "passed"
    assert "blocks.2.engram.key_projs.1.weight" in bundle.manifest.model.matrices
    with pytest.raises(ed.InputError, match="319"):  # as the module itself refuses it
        ed.load(bundle.path, "cpu").logits([[319]])


def _changed(change):
    class Changed(Memory):
        def forward(self, hidden_states, input_ids):
            return change(super().forward, hidden_states, input_ids)

    return Changed(causal=True)


def _with_bias():
    memory = Memory(causal=True)
    memory.value_proj.bias = torch.nn.Parameter(torch.ones(32))
    return memory


def _with_another_eps():
    memory = Memory(causal=True)
    memory.norm_k.eps = 1e-2
    return memory


@pytest.mark.parametrize(
    "memory",
    [
        _changed(lambda own, h, ids: h + own(h, ids)),
        _changed(lambda own, h, ids: own(h, ids) * 1.001),
        _changed(lambda own, h, ids: own(h, ids) * (ids != 10)[..., None]),
        _changed(lambda own, h, ids: own(h.clamp(-30, 30), ids)),
        _changed(lambda own, h, ids: own(h, F.pad(ids, (1, -1)))),
        _with_bias(),
        _with_another_eps(),
    ],
    ids=["residual", "scale", "one id", "clamp", "shift", "bias", "eps"],
)
def test_a_changed_layer_is_refused_with_the_difference(tmp_path, memory):
    with pytest.raises(ed.ParityError, match=r"memory holds .* differs by up to \d"):
        ed.export_module(Direct(memory=memory), IDS, tmp_path / "b", cache=True, verify=False)


def test_a_changed_deepseek_layer_is_refused(tmp_path):
    module = deepseek_model.Model()
    module.blocks[2].engram.activation = F.gelu
    with pytest.raises(ed.ParityError, match=r"blocks\.2\.engram .* differs by up to \d"):
        ed.export_module(module, IDS, tmp_path / "b", cache=True, verify=False, max_length=64)


def test_a_layer_that_reads_a_further_argument_is_refused(tmp_path):
    class Masked(Memory):
        def forward(self, hidden_states, input_ids, mask):
            return super().forward(hidden_states, input_ids) * mask[..., None]

    module = Decoder(lambda h: h + module.memory(h, module.seen, module.seen >= 0))
    module.register_forward_pre_hook(lambda _, args: setattr(module, "seen", args[0]))
    module.memory = Masked(causal=True)
    with pytest.raises(ed.ParityError, match="differs by up to"):
        ed.export_module(module, IDS, tmp_path / "b", cache=True, verify=False)


def test_a_changed_layer_is_refused_where_the_graph_is_written_too(tmp_path):
    randomize(module := Transformer(spec_from_config(config())))
    module.engrams["1"].conv.register_forward_hook(lambda *call: F.silu(call[-1]))
    with pytest.raises(ed.ParityError, match=r"engrams\.1 .* differs by up to"):
        ed.export(module, tmp_path / "b", config=config(), verify=False)
