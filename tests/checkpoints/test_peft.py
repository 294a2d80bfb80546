import json
import shutil
import zlib

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

import engram_deploy as ed
from engram_deploy.checkpoints import read_checkpoint
from engram_deploy.models.peft_recipe import merged_ids
from tests.conftest import DATA
from tests.huggingface_models import SMOL
from tests.small_models import assert_close, named_weight

WEIGHTS = "engram_adapters.safetensors"


def restore(root, name="defaults"):
    """The base model and the adapter that a recording was made with."""
    arrays = dict(np.load(DATA / f"peft/{name}.npz"))
    saved = json.loads(str(arrays.pop("description")))
    offsets = {name: torch.tensor(values) for name, values in saved["offsets"].items()}
    for folder, config, file, shapes, extra in [
        (root / "base", saved["base"], "model.safetensors", saved["base_shapes"], {}),
        (root / "adapter", saved["config"], WEIGHTS, saved["shapes"], offsets),
    ]:
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        save_file({n: named_weight(n, shape) for n, shape in shapes.items()} | extra, folder / file)
    shutil.copy(DATA / "peft/tokenizer.json", root / "base")
    return root / "base", root / "adapter", arrays


@pytest.mark.parametrize("name", ["defaults", "own_settings", "one_branch_unmerged"])
def test_equals_the_uncached_forward_of_the_library(cli, tmp_path, target, name):
    base, adapter, recorded = restore(tmp_path, name)
    result = cli("export", base, "--adapter", adapter, "-o", tmp_path / "b", "--target", target)
    assert result.status == 0, result.err
    model, ids = ed.load(tmp_path / "b", "cpu"), recorded["input_ids"]
    assert_close(model.logits(ids)[..., :11], recorded["logits"])
    batch = model.batch(2)
    steps = [batch.feed(ids[:, i : i + 1]) for i in range(ids.shape[1])]
    assert_close(np.stack(steps, axis=1)[..., :11], recorded["logits"])
    layers = model.spec.engram.layers.items()
    rows = np.concatenate([recorded[f"hash_{i}"] + c.offsets for i, c in layers], axis=-1)
    np.testing.assert_array_equal(model.batch(2).feed_hash_rows(ids), rows)
    if "id_map" in recorded:
        assert model.spec.engram.id_map == (*recorded["id_map"], *range(310, 320))


def test_verify_needs_the_adapter_too(cli, tmp_path):
    base, adapter, _ = restore(tmp_path)
    torch.save(load_file(adapter / WEIGHTS), adapter / "engram_weights.pt")
    (adapter / WEIGHTS).unlink()
    ed.export(base, tmp_path / "b", adapter=adapter, verify=False)
    assert cli("verify", tmp_path / "b", "--source", base, "--adapter", adapter).status == 0
    assert cli("verify", tmp_path / "b", "--source", base).status == 1


def test_an_untrained_layer_past_the_last_block_is_left_out(tmp_path):
    base, adapter, _ = restore(tmp_path)
    first, last = (whole := read_checkpoint(base, adapter=adapter).spec.engram).layers
    fields, tensors = (
        json.loads((base / "config.json").read_text()),
        load_file(base / "model.safetensors"),
    )
    (base / "config.json").write_text(json.dumps(fields | {"num_hidden_layers": last}))
    kept = {n: t for n, t in tensors.items() if ".layers." not in n or int(n.split(".")[2]) < last}
    save_file({name: tensor.clone() for name, tensor in kept.items()}, base / "model.safetensors")
    with pytest.raises(ed.CheckpointError, match="another base model"):
        read_checkpoint(base, adapter=adapter)
    weights = {name: tensor.clone() for name, tensor in load_file(adapter / WEIGHTS).items()}
    weights[f"{last}.short_conv.conv.weight"].zero_()
    save_file(weights, adapter / WEIGHTS)
    assert read_checkpoint(base, adapter=adapter).spec.engram.layers == {first: whole.layers[first]}


def test_it_builds_into_an_engine(tmp_path):
    pytest.importorskip("tensorrt_rtx")
    base, adapter, _ = restore(tmp_path, "own_settings")
    options = {"target": "tensorrt", "precision": "fp16", "verify": False}
    ed.export(base, tmp_path / "b", adapter=adapter, **options)
    assert ed.build_engine(tmp_path / "b", library="tensorrt-rtx", max_chunk=16).kernels


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"engine": "qwen_ple"}, "qwen_ple"),
        ({"table_spec": "PLE_QWEN_V1"}, "PLE_QWEN_V1"),
        ({"table_source": "engramdb:store"}, "table_source"),
        ({"wrap_peft": True}, "LoRA"),
        ({"layer_container_path": "model.vision"}, "layer_container_path"),
        ({"compressed_vocab_size": 250}, "another tokenizer"),
        ({"seed": None}, "seed"),
        ({"hidden_size": 64}, "another base model"),
        ({"target_layers": [1, 3]}, "another base model"),
        ({"hc_mult": 3}, r"Unexpected tensors: 1\.gating\.norm_h\.3"),
        ({"engram_vocab_size_per_ngram": [800, 400]}, "offsets contradicts"),
    ],
)
def test_refusals_name_the_cause(tmp_path, change, message):
    base, adapter, _ = restore(tmp_path)
    config = adapter / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(ed.CheckpointError, match=message):
        read_checkpoint(base, adapter=adapter)


def test_an_adapter_whose_base_was_trained_needs_the_users_word(cli, tmp_path):
    base, adapter, _ = restore(tmp_path)
    config = adapter / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"train_mode": "full_finetune"}))
    command = "export", base, "--adapter", adapter, "-o", tmp_path / "b", "--no-verify"
    refused = cli(*command)
    assert refused.status == 2 and "--trained-base" in refused.err
    assert cli(*command, "--trained-base").status == 0


@pytest.mark.parametrize(
    ("own", "template", "stop_ids"),
    [
        (None, "base", (1, 2)),
        ({}, "base", (1, 2)),
        ({"chat_template": "adapter", "eos_token": 2}, "adapter", (1, 2)),
        ({"chat_template": "adapter", "eos_token": 0}, "adapter", (0,)),
    ],
)
def test_text_settings_are_the_adapters_if_it_has_them(tmp_path, own, template, stop_ids):
    base, adapter, _ = restore(tmp_path)
    (base / "tokenizer_config.json").write_text('{"chat_template": "base"}')
    (base / "generation_config.json").write_text('{"eos_token_id": [1, 2]}')
    if own is not None:
        tokenizer = Tokenizer.from_file(shutil.copy(base / "tokenizer.json", adapter))
        settings = {k: tokenizer.id_to_token(v) if k == "eos_token" else v for k, v in own.items()}
        (adapter / "tokenizer_config.json").write_text(json.dumps(settings))
    text = read_checkpoint(base, adapter=adapter).text.spec
    assert (text.chat.template, text.stop_ids) == (template, stop_ids)


def test_a_live_base_is_held_to_its_config(tmp_path):
    base, adapter, _ = restore(tmp_path)
    shutil.copy(base / "tokenizer.json", adapter)
    module = transformers.AutoModelForCausalLM.from_pretrained(base)
    bundle = ed.export(module, tmp_path / "b", adapter=adapter)
    assert "your module, with the adapter" in bundle.manifest.verification.detail
    module.model.norm.variance_epsilon = 0.1
    assert "what its config describes" in str(ed.verify(bundle.path, module, adapter=adapter))


def test_mixed_up_folders_are_explained(tmp_path):
    base, adapter, _ = restore(tmp_path)
    with pytest.raises(ed.CheckpointError, match="--adapter"):
        read_checkpoint(adapter)
    with pytest.raises(ed.CheckpointError, match="not an engram-peft config"):
        read_checkpoint(base, adapter=base)
    (base / "tokenizer.json").unlink()
    with pytest.raises(ed.CheckpointError, match=r"needs the tokenizer\.json"):
        read_checkpoint(base, adapter=adapter)
    (adapter / "adapter_model.safetensors").touch()
    with pytest.raises(ed.CheckpointError, match=r"LoRA.*adapter_model"):
        read_checkpoint(base, adapter=adapter)


@pytest.mark.hub
def test_smollm2_ids_merge_as_in_the_library():
    merged = merged_ids(Tokenizer.from_file(hf_hub_download(SMOL, "tokenizer.json")))
    assert (len(merged), len(set(merged))) == (49152, 32873)
    assert zlib.crc32(np.array(merged, "<i8").tobytes()) == 3332000938
