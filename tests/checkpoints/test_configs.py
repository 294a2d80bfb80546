import json

import pytest

import engram_deploy as ed
from engram_deploy.checkpoints import read_checkpoint, spec_from_config
from tests.small_models import config


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (config({"sead": 1}), "'sead'.*did you mean 'seed'"),
        (config({"fusion_type": "lstm"}), "engram.fusion_type"),
        (config({"layer_inject_ids": [0, 2]}), "layer_inject_ids names block 2"),
        (config({"hidden_size": 64}), "hidden_size is 64, but dim is 32"),
        (config({"gate_temp": 0}), "gate_temp"),
        (config({"gate_temp": float("nan")}), "gate_temp"),
        (config({"seed": 1.5}), "seed"),
        (config({"ngram_orders": []}), "0 heads"),
        (config({"ngram_orders": [10**6]}), "ngram_orders"),
        (config({"n_heads_per_order": 10**5}), "heads"),
        (config({"table_size_targets": {"2": 10**18}}), "table_size_targets"),
        (config({"gapped_patterns": "oXo"}), "gapped_patterns"),
        (config(n_layers=10**9), "n_layers"),
        (config(n_heads=4, n_kv_heads=3), "multiple of n_kv_heads"),
        (config(dim=30), "even head size"),
        (config(rope_scaling={"type": "yarn"}), "rope_scaling"),
        (config(sliding_window=64), "sliding_window"),
        ({k: v for k, v in config().items() if k != "rope_theta"}, "rope_theta"),
    ],
)
def test_bad_fields_are_named(fields, message):
    with pytest.raises(ed.CheckpointError, match=message):
        spec_from_config(fields)


def test_training_settings_are_ignored():
    settings = {"lr": 3e-4, "dropout": 0.1, "seed": 42, "model_type": "mine", "wandb": {"a": 1}}
    assert spec_from_config(config(**settings)) == spec_from_config(config())


def test_table_sizes_survive_json():
    assert spec_from_config(config()).engram.layers[0].primes == (53, 59, 101, 103, 211, 223)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_as_windows_saves_it(small, tmp_path, encoding):
    path = tmp_path / "my config.JSON"
    path.write_text(json.dumps(config(note="é"), indent="\t") + "\n\n", encoding, newline="\r\n")
    assert read_checkpoint(small.source, path).spec == small.reference.spec


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"dim": 32,\n}', "comma.*line 1"),
        ('{"engram": {"seed": 1, "seed": 2}}', "'seed' is given twice"),
        ("[]", "JSON object"),
        ("", "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
    ],
    ids=["comma", "twice", "list", "empty", "deep"],
)
def test_bad_json(small, tmp_path, text, message):
    (tmp_path / "c.json").write_text(text)
    with pytest.raises(ed.CheckpointError, match=message):
        read_checkpoint(small.source, tmp_path / "c.json")


@pytest.mark.parametrize("alphabet", [{"A": 11}, {"AC": 1}, {"A": -1}, "ACGT"])
def test_bad_alphabet(small, tmp_path, alphabet):
    with pytest.raises(ed.CheckpointError, match="alphabet"):
        ed.export(small.source, tmp_path / "b", config=config(alphabet=alphabet))
