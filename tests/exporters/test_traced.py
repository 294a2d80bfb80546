import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import engram_deploy as ed
from engram_deploy.checkpoints import spec_from_config
from engram_deploy.models.engram import Engram
from tests.hooked_models import DIM, Direct, Memory, modern_bert
from tests.small_models import assert_close, config, random_ids
from tests.tampering import change_weight, copy_of
from tests.traces import traced_once

IDS = torch.tensor([[1, 5, 6, 2]])


def state_of(module):
    """Every module's attributes, and what their dicts hold, by identity."""
    owners = [*module.modules(), *(m.hasher for m in module.modules() if hasattr(m, "hasher"))]
    return [
        (name, id(value), [(k, id(v)) for k, v in value.items()] if isinstance(value, dict) else 0)
        for owner in owners
        for name, value in vars(owner).items()
    ]


@pytest.fixture(scope="module")
def bert(tmp_path_factory, target):
    module, bundle = modern_bert().train(), tmp_path_factory.mktemp("bert") / "b"
    module.head.eval()
    before = state_of(module)
    example = {"input_ids": IDS, "attention_mask": torch.ones_like(IDS)}
    with traced_once("bert with hidden states"):
        ed.export_module(module, example | {"output_hidden_states": True}, bundle, target=target)
    assert state_of(module) == before and not module.shared
    return module.eval(), bundle


def test_padding_changes_real_tokens_just_as_in_the_module(bert):
    module, bundle = bert
    ids, mask = random_ids(3, 45), np.arange(45) < np.c_[[45, 20, 3]]
    with torch.no_grad():
        inputs = {"input_ids": torch.tensor(ids), "attention_mask": torch.tensor(mask)}
        expected = module(**inputs, output_hidden_states=True)
    model = ed.load(bundle, "cpu")
    logits = model.logits(ids, attention_mask=mask)
    assert_close(logits[mask], expected.logits.numpy()[mask])
    hidden = model.outputs(**inputs)["hidden_states.2"]
    assert_close(hidden[mask], expected.hidden_states[2].numpy()[mask])
    assert_close(model.logits(ids[:1]), logits[:1])  # the mask defaults as the module's does
    assert np.abs(model.logits(ids[1:2, :20]) - logits[1:2, :20]).max() > 0.01


def test_it_cannot_decode_and_says_why(cli, bert):
    with pytest.raises(ed.InputError, match="keeps no state"):
        ed.load(bert[1], "cpu").batch(1)
    for arguments in ["generate", "--ids", "1"], ["generate", "--prompt", "A"]:
        result = cli(*arguments, bert[1])
        assert result.status == 2 and "keeps no state" in result.err
    assert "hidden_states.2, float32 [batch, length, 32]" in cli("inspect", bert[1]).out


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"input_ids": [[-1]]}, "out of range"),
        ({"input_ids": [[11]]}, "out of range"),
        ({"input_ids": [[1, 2], [1]]}, "one length"),
        ({"input_ids": [[1] * 701]}, "holds 700"),
        ({"attention_mask": [[1]]}, "missing"),
        ({"input_ids": [[1, 2]], "attention_mask": [[1]]}, r"not \[1, 2\]"),
        ({"input_ids": [[1]], "attention_mask": [[0.5]]}, "not int64"),
        ({"input_ids": [[1]], "mask": [[1]]}, "attention_mask, and not mask"),
        ({"input_ids": [[1]], "names": ["pooled"]}, "no output pooled"),
    ],
)
def test_bad_inputs(bert, inputs, message):
    with pytest.raises(ed.InputError, match=message):
        ed.load(bert[1], "cpu").outputs(**inputs)


def test_verify_takes_the_module_or_a_recording_and_can_fail(cli, bert, tmp_path):
    module, bundle = bert[0], copy_of(bert[1], tmp_path)
    with torch.no_grad():
        np.savez(tmp_path / "e.npz", input_ids=IDS, logits=module(input_ids=IDS).logits)
    assert cli("verify", bundle, "--expected", tmp_path / "e.npz", "--save", tmp_path).status == 0
    replay = ["--load-inputs", "inputs.json", "--load-outputs", "outputs.json", "--atol", "1e-4"]
    command = [
        Path(sys.executable).with_name("polygraphy"),
        "run",
        bundle / "model.onnx",
        "--onnxrt",
    ]
    assert subprocess.run([*command, *replay], cwd=tmp_path, capture_output=True).returncode == 0
    assert "--expected" in cli("verify", bundle, "--source", tmp_path).err
    change_weight(bundle, "engram/engrams.1.conv.weight", lambda weight: weight[::-1])
    assert ed.verify(bundle, module, backend="cpu").first_divergence
    assert cli("verify", bundle, "--expected", tmp_path / "e.npz").status == 1


def test_it_builds_into_an_engine(bert, target):
    pytest.importorskip("tensorrt_rtx")
    if target == "tensorrt":
        built = ed.build_engine(bert[1], library="tensorrt-rtx", max_batch=2)
        assert built.record.max_chunk == 700 and built.kernels
    else:
        with pytest.raises(ed.InputError, match="--target tensorrt"):
            ed.build_engine(bert[1])


def test_direct_calls_with_other_inputs_and_output_shapes(tmp_path):
    module = Direct(lambda h: (h, h.mean(1), h[:, ::2], h.argmax(-1)), Memory(mlp=True))
    example = IDS.int(), torch.tensor([[0.5, 1, 2, 1]]), torch.zeros(1, 7)
    bundle = ed.export_module(torch.compile(module), example, tmp_path / "b")
    assert module.calls == 0 and not hasattr(module, "last_ids")
    assert bundle.manifest.options.max_length == 50  # the rows of its position table
    ids, weights = torch.tensor(random_ids(2, 7)), torch.linspace(0, 1, 14).view(2, 7)
    outputs = ed.load(bundle.path, "cpu").outputs(ids, weights=weights)
    assert list(outputs) == ["logits", "output.1", "output.2", "output.3"]
    for actual, expected in zip(outputs.values(), module.eval()(ids, weights), strict=True):
        assert_close(actual, expected.detach().numpy())


def test_the_reference_layer_traces_too(tmp_path):
    layer = Engram(spec_from_config(config()).engram, 1, DIM)
    bundle = ed.export_module(Direct(lambda h: {"states": h}, layer), IDS, tmp_path / "b")
    assert bundle.manifest.verification.status == "passed"


def _idle():
    module = Direct()
    module.spare = Memory()
    return module


def _changed_layer():
    class Doubled(Memory):
        def forward(self, hidden_states, input_ids):
            return 2 * super().forward(hidden_states, input_ids)

    return Direct(memory=Doubled())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (_idle, "never ran on the example: spare"),
        (_changed_layer, "Parity FAILED"),
        (lambda: Direct(lambda h: h if h.sum() > 0 else -h), "cannot trace"),
        (lambda: Direct(lambda h: h[h > 0]), "depends on the inputs' values"),
        (lambda: Direct(lambda h: h @ h), "fails on the example"),
    ],
)
def test_a_failure_is_explained_and_changes_nothing(tmp_path, make, message):
    module = make()
    before = state_of(module)
    with pytest.raises(ed.EngramDeployError, match=message):
        ed.export_module(module, IDS, tmp_path / "b")
    assert state_of(module) == before and not list(tmp_path.iterdir())


LOG, LATEST = [], {}


def test_globals_lose_our_tensors_and_keep_what_other_threads_wrote(tmp_path):
    module, written = Direct(), []

    def other_thread():
        written.append(entry := (len(written), torch.ones(1)))
        LOG.append(entry)
        LATEST["theirs"] = entry

    def hook(layer, inputs, output):
        LOG.append({"states": output})
        LATEST["states"] = LATEST["new"] = output
        (thread := threading.Thread(target=other_thread)).start()
        thread.join()

    LATEST["states"] = None
    module.log = LOG
    module.tokens.register_forward_hook(hook)
    ed.export_module(module, IDS, tmp_path / "b")
    assert list(map(id, LOG)) == list(map(id, written)) != []
    assert list(LATEST.items()) == [("states", None), ("theirs", written[-1])]


def test_the_whole_context_is_checked_in_any_type_of_the_module(bert):
    report = ed.verify(bert[1], bert[0], backend="cpu")
    assert report.passed and (report.length, report.rows) == (700, 32)
    assert ed.verify(bert[1], modern_bert().double(), backend="cpu", check_length=9).length == 9
