"""Hugging Face decoders whose graphs are not written by hand."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

import engram_deploy as ed
from tests.checkpoints.test_peft import restore
from tests.decoder_models import nano
from tests.huggingface_models import save_model
from tests.small_models import BACKBONE, assert_close, random_ids

OWN_CODE = """
from transformers import GPT2Config, GPT2LMHeadModel

class OwnConfig(GPT2Config):
    model_type = "own"

class OwnForCausalLM(GPT2LMHeadModel):
    config_class = OwnConfig

    def forward(self, input_ids, use_cache=True, return_dict=True):
        result = super().forward(input_ids, use_cache=use_cache)
        result.logits = 2 * result.logits
        return result
"""


def change_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_a_folder_is_traced_and_export_says_so(cli, tmp_path):
    source, path = tmp_path / "source", tmp_path / "b"
    module = save_model(source, "mistral", sliding_window=6, num_hidden_layers=1)
    result = cli("export", source, "-o", path)
    assert "a sliding window, so the model is traced" in result.err, result.err
    assert "Parity passed" in result.out
    with ed.load(path, "cpu") as model:
        ids = torch.tensor([model.encode("The cat sat on")])
        expected = module.generate(ids, max_new_tokens=20, do_sample=False)[0, ids.shape[1] :]
        assert model.generate(ids, 20)[0] == [i for i in expected.tolist() if i != 2]
        assert model.bundle.manifest.text.stop_ids == (2,)
    timed = json.loads(cli("bench", path, "--source", source, "--rounds", 1, "--json").out)
    assert timed["speeds"]["transformers"]["difference"] < 1e-4
    change_config(source, sliding_window=7)
    assert cli("verify", path, "--source", source).status == 1


def test_own_code_runs_only_if_trusted(cli, tmp_path):
    source = tmp_path / "source"
    module = save_model(source, "gpt2", num_hidden_layers=1)
    (source / "own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    change_config(source, auto_map=classes, model_type="own", architectures=["OwnForCausalLM"])
    assert "--trust-remote-code" in cli("export", source, "-o", tmp_path / "b").err
    ed.export(source, tmp_path / "b", trust_remote_code=True, verify=False)
    ids = torch.tensor(random_ids(2, 9))
    assert_close(ed.load(tmp_path / "b", "cpu").logits(ids), 2 * module(ids).logits.detach())


def test_an_adapter_on_a_traced_base_equals_the_library(cli, tmp_path):
    base, adapter, recorded = restore(tmp_path)
    # A window that is longer than the recording has this Llama traced, and changes no logit.
    ids = recorded["input_ids"]
    change_config(base, model_type="mistral", sliding_window=ids.shape[1], architectures=None)
    bundle = ed.export(base, tmp_path / "b", adapter=adapter)
    assert bundle.manifest.model.traced and bundle.manifest.verification.status == "passed"
    batch = ed.load(bundle.path, "cpu").batch(2)
    steps = [batch.feed(ids[:, i : i + 1]) for i in range(ids.shape[1])]
    assert_close(np.stack(steps, axis=1)[..., :11], recorded["logits"])
    timed = cli(
        "bench", bundle.path, "--source", base, "--adapter", adapter, "--rounds", 1, "--json"
    )
    assert json.loads(timed.out)["speeds"]["transformers"]["difference"] < 1e-3
    change_config(adapter, layer_container_path="transformer.h")
    assert (
        "another base model" in cli("export", base, "--adapter", adapter, "-o", tmp_path / "c").err
    )


@pytest.mark.parametrize("config", [None, {"n_embd": 32}, "native"])
def test_tensors_of_another_kind_point_to_export_module(cli, tmp_path, config):
    save_file(
        {n: t.clone() for n, t in nano().state_dict().items()}, tmp_path / "model.safetensors"
    )
    if config:
        (tmp_path / "config.json").write_text(
            json.dumps(BACKBONE if config == "native" else config)
        )
    assert "export_module(..., cache=True)" in cli("export", tmp_path, "-o", tmp_path / "b").err


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"n_layer": 1}, "has no place: transformer.h.1"),
        ({"engram": {"d_mem": 4}}, "export_module"),
        ({"model_type": "t5"}, "does not load as a decoder"),
    ],
)
def test_a_folder_that_would_lose_weights_is_refused(tmp_path, changes, message):
    save_model(tmp_path / "source", "gpt2")
    change_config(tmp_path / "source", **changes)
    with pytest.raises(ed.CheckpointError, match=message):
        ed.export(tmp_path / "source", tmp_path / "b")


@pytest.mark.hub
def test_gpt2_by_id_writes_the_text_of_transformers(tmp_path):
    name, prompt = "openai-community/gpt2", "A memory is"
    ed.export(name, tmp_path / "b", verify=False, max_length=64)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer(prompt, return_tensors="pt")
    expected = transformers.AutoModelForCausalLM.from_pretrained(name).generate(
        **ids, max_new_tokens=16
    )
    with ed.load(tmp_path / "b", "cpu") as model:
        (new,) = model.generate([model.encode(prompt)], 16)
        assert prompt + model.decode(new) == tokenizer.decode(expected[0])
