import json

import pytest
import torch
import transformers

import engram_deploy as ed
from engram_deploy.checkpoints import read_checkpoint
from tests.huggingface_models import SMOL, VOCABULARY, save_model
from tests.small_models import assert_close, random_ids

VARIANTS = {
    "llama": {},
    "tied": {"tie_word_embeddings": True},
    "own_settings": {"head_dim": 20, "rms_norm_eps": 1e-2, "rope_theta": 321.0},
    "llama3": {
        "rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0}
        | {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
    },
    "mistral": {"model_type": "mistral", "sliding_window": None},
    "qwen2": {"model_type": "qwen2", "sliding_window": 8},  # unused, as in released configs
    "qwen3": {"model_type": "qwen3", "head_dim": 12, "rms_norm_eps": 1e-2},
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_equals_transformers(tmp_path, target, variant):
    original = save_model(tmp_path / "source", **VARIANTS[variant])
    ed.export(tmp_path / "source", tmp_path / "bundle", target=target)
    ids = random_ids(2, 100, vocab=VOCABULARY)
    with torch.no_grad():
        expected = original(torch.tensor(ids)).logits.numpy()
    assert_close(ed.load(tmp_path / "bundle", "cpu").logits(ids), expected)


def test_tokenizer_and_stop_ids_travel_with_the_bundle(tmp_path):
    save_model(tmp_path / "source")
    (tmp_path / "source/generation_config.json").write_text('{"eos_token_id": [2, 7]}')
    ed.export(tmp_path / "source", tmp_path / "bundle", verify=False)
    model = ed.load(tmp_path / "bundle")
    assert model.stop_ids == (2, 7)
    assert model.decode(model.encode("The café 猫")) == "The café 猫"
    assert model.decode(model.encode("猫")[:2]) == "\ufffd"


def test_a_live_model_brings_its_config(tmp_path):
    original = save_model(tmp_path / "source")
    assert ed.export(original, tmp_path / "bundle").manifest.verification.status == "passed"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gemma"}, "model_type is 'gemma'"),
        ({"model_type": "mistral", "max_position_embeddings": 5000}, "sliding_window"),
        (
            {
                "model_type": "qwen2",
                "use_sliding_window": True,
                "max_window_layers": 1,
                "sliding_window": 8,
            },
            "--max-length 8",
        ),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "yarn"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 4}}, "linear"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"auto_map": {"AutoModel": "custom.Model"}}, "auto_map"),
        ({"tie_word_embeddings": False}, "Missing tensors: lm_head.weight"),
        ({"intermediate_size": 64}, "model.layers.0.mlp.gate_proj.weight has shape"),
    ],
)
def test_refusals_name_the_cause(tmp_path, change, message):
    save_model(tmp_path, tie_word_embeddings=True)
    with pytest.raises(ed.CheckpointError, match=message):
        read_checkpoint(tmp_path, json.loads((tmp_path / "config.json").read_text()) | change)


@pytest.mark.parametrize(
    ("settings", "max_length"),
    [
        ({"model_type": "mistral", "sliding_window": 40}, 40),
        (
            {
                "model_type": "qwen2",
                "use_sliding_window": True,
                "sliding_window": 40,
                "max_window_layers": 1,
            },
            40,
        ),
        ({"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 8}, 128),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}}, 128),
    ],
)
def test_a_setting_that_never_acts_is_accepted(tmp_path, settings, max_length):
    original = save_model(tmp_path / "source", **settings)
    bundle = ed.export(tmp_path / "source", tmp_path / "b", max_length=max_length, verify=False)
    report = ed.verify(bundle.path, original, backend="cpu")
    assert report.passed and (report.reference, report.length) == ("your module", max_length)
    assert not bundle.manifest.model.traced
    with pytest.raises(ed.EngramDeployError, match=f"{max_length}"):  # a config rules tracing out
        longer = {"max_length": max_length + 1, "config": tmp_path / "source/config.json"}
        ed.export(tmp_path / "source", tmp_path / "b", **longer)


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        "repetition_penalty",
        "suppress_tokens",
        "begin_suppress_tokens",
        "bad_words_ids",
        "eos_token_id",
    ],
)
def test_generation_settings_act_as_in_transformers(tmp_path, name, live):
    original, prompt = save_model(tmp_path / "source"), [[5, 6, 7]]

    def greedy():
        return original.generate(torch.tensor(prompt), max_new_tokens=40)[0, 3:].tolist()

    plain = greedy()
    values = {
        "repetition_penalty": 1.5,
        "bad_words_ids": [[plain[1]]],
        "eos_token_id": [2, plain[4]],
    }
    setattr(original.generation_config, name, values.get(name, plain[:2]))
    original.save_pretrained(tmp_path / "source")
    ed.export(original if live else tmp_path / "source", tmp_path / "b", verify=False)
    model = ed.load(tmp_path / "b", "cpu")
    assert model.generate(prompt, 40) == [greedy()] != [plain]
    own = {"repetition_penalty": 1, "stop_ids": [2], "logit_bias": dict.fromkeys(plain, 0)}
    assert model.generate(prompt, 40, **own) == [plain]


def test_a_setting_that_is_not_kept_is_named(tmp_path):
    original = save_model(tmp_path / "source")
    original.generation_config.no_repeat_ngram_size = 3
    with pytest.warns(UserWarning, match="no_repeat_ngram_size"):
        ed.export(original, tmp_path / "b", verify=False)


@pytest.mark.hub
def test_smollm2_by_id_writes_what_transformers_writes(tmp_path, cli):
    prompt = "The three primary colours are"
    assert cli("export", SMOL, "-o", tmp_path / "bundle", "--no-verify").status == 0
    ours = cli("generate", tmp_path / "bundle", "--prompt", prompt, "--max-new-tokens", 32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    original = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    inputs = tokenizer(prompt, return_tensors="pt")
    ids = original.generate(**inputs, max_new_tokens=32, do_sample=False)[0]
    assert prompt + ours.out == tokenizer.decode(ids, skip_special_tokens=True) + "\n"


@pytest.mark.hub
def test_a_published_encoder_by_id_embeds_as_transformers_does(tmp_path, cli):
    name, fasta = "sentence-transformers/all-MiniLM-L6-v2", tmp_path / "r.fasta"
    assert cli("export", name, "-o", tmp_path / "bundle", "--no-verify").status == 0
    fasta.write_text(">a\nGATTACA\n")
    inputs = transformers.AutoTokenizer.from_pretrained(name)("GATTACA", return_tensors="pt")
    states = transformers.AutoModel.from_pretrained(name)(**inputs).last_hidden_state.detach()
    (ours,) = ed.embed(ed.load(tmp_path / "bundle", "cpu"), fasta)
    assert_close(ours.embedding, states[0, 1:-1].mean(0))
