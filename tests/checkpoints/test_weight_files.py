import argparse
import collections
import dataclasses
import enum
import json
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import engram_deploy as ed
from engram_deploy.checkpoints import read_checkpoint, spec_from_config
from tests.small_models import assert_close, config, logits_of, random_ids

IDS = random_ids(1, 24)
TABLE = "engrams.0.embedding.emb.weight"


@pytest.fixture
def state(small):
    return {name: tensor.clone() for name, tensor in small.reference.state_dict().items()}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config()))
    return tmp_path


@pytest.fixture
def assert_same(small):
    def check(source, **options):
        model = read_checkpoint(source, **options).reference()
        assert_close(logits_of(model, IDS), logits_of(small.reference, IDS), 1e-6)

    return check


@pytest.mark.parametrize("key", [None, "state_dict", "model", "model_state_dict", "module"])
@pytest.mark.parametrize("name", ["last.pt", "pytorch_model.bin"])
def test_torch_files(folder, state, assert_same, key, name):
    optimiser = {"state": {0: {"exp_avg": torch.zeros(3)}}, "param_groups": [{"lr": 0.1}]}
    torch.save({key: state, "optimizer": optimiser, "step": 7} if key else state, folder / name)
    torch.save(optimiser, folder / "optimizer.pt")
    assert_same(folder / name)
    assert_same(folder)


def test_the_format_before_zip_is_refused_with_a_step_that_works(folder, state, assert_same):
    torch.save(state, path := folder / "old.pt", _use_new_zipfile_serialization=False)
    with pytest.raises(ed.CheckpointError, match=r"before PyTorch 1\.6.*save it again"):
        read_checkpoint(path)
    torch.save(torch.load(path, weights_only=False), path)
    assert_same(path)


@pytest.mark.parametrize(
    ("stem", "suffix", "save"),
    [("model", "safetensors", save_file), ("pytorch_model", "bin", torch.save)],
)
def test_shards(folder, state, assert_same, stem, suffix, save):
    weight_map = {name: f"{stem}-{i % 2}.{suffix}" for i, name in enumerate(state)}
    for shard in set(weight_map.values()):
        save({name: state[name] for name in state if weight_map[name] == shard}, folder / shard)
    (folder / f"{stem}.{suffix}.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert_same(folder)
    (folder / f"{stem}-1.{suffix}").unlink()
    with pytest.raises(ed.CheckpointError, match=f"{stem}-1"):
        read_checkpoint(folder)


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: f"module._orig_mod.{name}",
        lambda name: f"_orig_mod.module.{name}",
        lambda name: f"net.model.{name}",
        lambda name: name.replace("layers.1.", "layers.1._orig_mod."),
        lambda name: name.replace("engrams.0", "layers.0.engram").replace(
            "engrams.1", "layers.1.engram"
        ),
    ],
)
def test_names(folder, state, assert_same, rename):
    save_file({rename(name): tensor for name, tensor in state.items()}, folder / "m.safetensors")
    assert_same(folder)


@pytest.mark.parametrize("absent", ["output.weight", "token_emb.weight", "embedding.offsets"])
def test_tensors_that_may_be_absent(folder, state, assert_same, absent):
    torch.save({n: t for n, t in state.items() if not n.endswith(absent)}, folder / "m.pt")
    assert_same(folder)


def test_a_head_that_differs_from_the_embedding_is_kept(folder, state, small):
    state["output.weight"] *= 2
    torch.save(state, folder / "m.pt")
    ed.export(folder, folder / "bundle")
    assert_close(ed.load(folder / "bundle").logits(IDS), 2 * logits_of(small.reference, IDS))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_weights_are_widened_exactly(folder, state, small, dtype):
    rounded = {n: t.to(dtype) if t.is_floating_point() else t for n, t in state.items()}
    save_file(rounded, folder / "model.safetensors")
    ed.export(folder, folder / "bundle")
    truth = type(small.reference)(small.reference.spec)
    truth.load_state_dict(rounded)
    assert_close(ed.load(folder / "bundle").logits(IDS), logits_of(truth, IDS))


def test_config_inside_the_file(tmp_path, state, assert_same):
    torch.save({"model": state, "config": config()}, tmp_path / "a.pt")
    save_file(state, tmp_path / "b.safetensors", metadata={"config": json.dumps(config())})
    assert_same(tmp_path / "a.pt")
    assert_same(tmp_path / "b.safetensors")


def test_two_configs_that_disagree(folder, state, assert_same):
    torch.save({"model": state, "config": config({"seed": 5})}, folder / "m.pt")
    with pytest.raises(ed.CheckpointError, match="disagree on engram"):
        read_checkpoint(folder)
    assert_same(folder, config=folder / "config.json")


def test_no_config(tmp_path, state):
    torch.save({"model": state, "config": {"lr": 0.1}}, tmp_path / "m.pt")
    with pytest.raises(ed.CheckpointError, match="--config"):
        read_checkpoint(tmp_path)


def test_live_module(small, assert_same):
    assert_same(small.reference, config=config())
    fields = config() | {"engram": SimpleNamespace(**config()["engram"])}
    assert_same(torch.nn.DataParallel(small.reference), config=SimpleNamespace(**fields))
    with pytest.raises(ed.CheckpointError, match="config"):
        read_checkpoint(small.reference)


class Fusion(enum.Enum):
    CONV = "conv"


class Attributes(dict):
    pass


class Items(list):
    pass


@dataclasses.dataclass(slots=True)
class Slotted:
    model: object


@dataclasses.dataclass
class Settings:
    def __init__(self, **fields):
        vars(self).update(fields)

    def __setstate__(self, state):
        pytest.fail("its code ran")


def with_numpy(fields):
    engram = {"seed": np.int64(3), "ngram_orders": np.array([2, 3, 5]), "fusion_type": Fusion.CONV}
    return fields | {"rope_theta": np.float64(1e4), "engram": fields["engram"] | engram}


@pytest.mark.parametrize(
    "extras",
    [
        lambda c: {"config": Settings(**c | {"engram": Settings(**c["engram"])})},
        lambda c: {"args": argparse.Namespace(**c, out=Path("runs"))},
        lambda c: {"cfg": Slotted(SimpleNamespace(**with_numpy(c)))},
        lambda c: {"hyper_parameters": Attributes(lr=1, config=Attributes(c))},
        lambda c: {"cfg": {"engram": c.pop("engram"), "model": c}},
    ],
    ids=range(5),
)
def test_objects_beside_the_weights_are_read_as_data(tmp_path, state, extras):
    seeded = config({"seed": 3})
    others = {
        "types": [int, str, dict],
        "best": np.float32(0.5),
        "rng": np.random.RandomState(0).get_state(),
        "counts": collections.defaultdict(list, a=Items([1, 2])),
    }
    saved = {"model": state, **others, **extras(dict(seeded))}
    torch.save(saved, tmp_path / "m.pt")
    allowed = torch.serialization.get_safe_globals()
    assert read_checkpoint(tmp_path).spec == spec_from_config(seeded)
    assert set(torch.serialization.get_safe_globals()) == set(allowed)


def test_inner_configs_that_cannot_be_told_apart_or_have_no_end(folder, state, assert_same):
    endless = Settings()
    vars(endless).update(dict.fromkeys("abcdefgh", endless))
    for extra, message in [
        ({"student": config(), "teacher": config(dim=64)}, "several configs"),
        (endless, "too large"),
    ]:
        torch.save({"model": state, "config": extra}, folder / "m.pt")
        with pytest.raises(ed.CheckpointError, match=message):
            read_checkpoint(folder)
        assert_same(folder, config=config())


def test_a_call_in_the_file_is_not_made(folder, state, assert_same):
    class Runs:
        def __reduce__(self):
            return subprocess.call, (["touch", str(folder / "ran")],)

    torch.save({"model": state, "extra": Runs()}, folder / "m.pt")
    assert_same(folder)
    assert not (folder / "ran").exists()


def test_a_whole_pickled_module_is_refused(folder, small):
    for saved in small.reference, {"model": small.reference}:
        torch.save(saved, folder / "m.pt")
        with pytest.raises(ed.CheckpointError, match=r"Transformer.*state_dict"):
            read_checkpoint(folder)


def test_trainers_wrappers(folder, small, assert_same):
    averaged = torch.optim.swa_utils.AveragedModel(small.reference)
    outer = torch.nn.ModuleDict({"model": small.reference})
    outer.register_buffer("steps", torch.tensor(3))
    for saved in averaged.state_dict(), {"state_dict": outer.state_dict(), "epoch": 3}:
        torch.save(saved, folder / "last.ckpt")
        assert_same(folder)
    assert_same(averaged, config=config())
    for extra, message in (averaged, "several models"), (torch.nn.Linear(2, 2), "extra.bias"):
        outer["extra"] = extra
        torch.save(outer.state_dict(), folder / "last.ckpt")
        with pytest.raises(ed.CheckpointError, match=message):
            read_checkpoint(folder)


@pytest.mark.parametrize("name", ["optimized.pt", "scaler.pt", "BEST.PT", "a.pth.tar", "weights"])
@pytest.mark.parametrize("save", [torch.save, save_file])
def test_a_folders_only_weights_have_any_name(folder, state, assert_same, name, save):
    save(state, folder / "file")
    (folder / "file").rename(folder / name)
    (folder / "notes.txt").write_text("mine")
    assert_same(folder)


def test_pickled_code_is_refused_and_not_run(folder, state):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(folder / "ran"),)

    torch.save({"model": state, "extra": MakesAFolder()}, folder / "m.pt")
    with pytest.raises(ed.CheckpointError, match=r"pickled.*mkdir.*state_dict"):
        read_checkpoint(folder)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s.pop("layers.1.norm2.weight"), "Missing tensors: layers.1.norm2.weight"),
        (lambda s: s.update({"head.bias": torch.ones(1)}), "Unexpected tensors: head.bias"),
        (lambda s: s.update({"norm.weight": torch.ones(3)}), r"norm.weight has shape \[3\]"),
        (lambda s: s[TABLE][-1].fill_(float("nan")), f"{TABLE} holds non-finite"),
        (lambda s: s["norm.weight"][:1].fill_(-float("inf")), "norm.weight holds non-finite"),
        (lambda s: s["engrams.1.embedding.offsets"][2:].add_(2), "engrams.1.embedding.offsets"),
        (lambda s: s.update({TABLE: s[TABLE].to(torch.int8)}), f"{TABLE} is a torch.int8"),
        (lambda s: s.update({f"module.{TABLE}": s[TABLE]}), "name the same tensor"),
    ],
)
def test_bad_tensors_are_named(folder, state, change, message):
    change(state)
    torch.save(state, folder / "m.pt")
    with pytest.raises(ed.CheckpointError, match=message):
        read_checkpoint(folder)


@pytest.mark.parametrize(("name", "save"), [("m.pt", torch.save), ("m.safetensors", save_file)])
@pytest.mark.parametrize("kept", [0, 5, 2000, -10])
def test_truncated_files(folder, state, name, save, kept):
    save(state, folder / name)
    (folder / name).write_bytes((folder / name).read_bytes()[:kept])
    with pytest.raises(ed.CheckpointError, match=name):
        read_checkpoint(folder)


def test_a_torch_file_too_large_to_map_is_not_called_damaged(folder, state, monkeypatch):
    def refuse(*arguments, **keywords):
        raise RuntimeError("unable to mmap 27018869541 bytes from file: Cannot allocate memory")

    torch.save(state, folder / "model.pt")
    monkeypatch.setattr(torch.UntypedStorage, "from_file", refuse)
    with pytest.raises(ed.CheckpointError, match="saved as safetensors"):
        read_checkpoint(folder)


def test_several_checkpoints_are_not_guessed_between(folder, state):
    for name in "best.pt", "last.pt":
        torch.save(state, folder / name)
    with pytest.raises(ed.CheckpointError, match=r"best\.pt, last\.pt"):
        read_checkpoint(folder)
