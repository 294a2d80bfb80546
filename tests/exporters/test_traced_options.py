"""Each export option on a traced module, and faults that its rounding must not hide."""

import numpy as np
import onnx_ir as ir
import pytest
import torch
from torch import nn

import engram_deploy as ed
from engram_deploy.checkpoints import spec_from_config
from engram_deploy.models.backbone import randomize
from engram_deploy.models.engram import Engram
from tests.encoder_models import MASK, letter_tokenizer
from tests.genomics.genomes import GENOME, write_fasta
from tests.hooked_models import DIM, Direct, Memory, modern_bert
from tests.small_models import assert_close, config, random_ids
from tests.tampering import change_weight

IDS = torch.tensor([[1, 5, 6, 2]])
HALF, TENSORRT = {"precision": "fp16"}, {"target": "tensorrt"}
ANY_COST = {"max_kl": 10, "min_top1": 0}  # of untrained weights, in int4


class Tagger(Direct):
    """Its matrices are stored both ways round, and its head is its embedding."""

    def __init__(self, memory=None):
        super().__init__(self.head, memory or Memory(mlp=True))
        self.widen, self.narrow = nn.Linear(DIM, 80), nn.Parameter(torch.empty(80, DIM))
        self.tokens = nn.Embedding(4 * DIM, DIM)
        randomize(self)

    def head(self, h):
        return (h + self.widen(h).relu() @ self.narrow) @ self.tokens.weight.T


@pytest.mark.parametrize(
    ("options", "stored"),
    [
        ({"weights": "int4", "tables": "int8"}, "module.narrow.codes"),
        (
            HALF | {"weights": "int8", "tables": "int4", "tables_on": "host"},
            "module.widen.weight.codes",
        ),
        (TENSORRT | HALF | {"weights": "int4", "hash": "plugin"}, "module.tokens.weight.codes"),
        (TENSORRT | {"precision": "bf16", "tables": "fp16"}, "module.widen.weight"),
    ],
    ids=range(4),
)
def test_options_round_what_verification_expects_and_nothing_else(tmp_path, options, stored):
    module, path = Tagger(), tmp_path / "b"
    bundle = ed.export_module(module, IDS, path, **options, **ANY_COST)
    assert "Parity passed" in bundle.manifest.verification.detail
    assert ("tables.bin" in bundle.manifest.files) == ("tables_on" in options)
    weights = ir.load(path / "model.onnx").graph.initializers
    (name,) = (name for name in weights if name.endswith(stored))
    assert weights[name].dtype.bitwidth <= 16
    with torch.no_grad():  # far less than the rounding moves them
        module.widen.bias += 2e-3
    assert ed.verify(path, module, backend="cpu").first_divergence.case.startswith(("exact", "1 x"))


def test_an_fp16_encoder_builds_with_fused_attention(tmp_path):
    module, example = modern_bert(layers=3).half(), {"input_ids": IDS, "attention_mask": IDS > 0}
    sample = write_fasta(tmp_path / "g.fa", GENOME)
    options = TENSORRT | HALF | {"tokenizer": letter_tokenizer(), "fasta": sample}
    bundle = ed.export_module(module, example, tmp_path / "b", **options)
    assert module.dtype == torch.float16 and bundle.manifest.model.head.mask_id == MASK
    assert "positions of your sample" in bundle.manifest.verification.detail
    pytest.importorskip("tensorrt_rtx")
    kernels = ed.build_engine(bundle.path, library="tensorrt-rtx", max_batch=2).kernels
    assert sum("_mha_" in kernel for kernel in kernels) == 3


def test_an_activation_beyond_fp16_is_found_though_a_cpu_hides_it(tmp_path):
    module = Tagger()
    module.widen.weight.data *= 2e4
    module.places.weight.data *= 30
    module.narrow.data /= 2e4
    with pytest.raises(ed.EngramDeployError, match=r"overflow.*bf16"):
        ed.export_module(module, IDS, tmp_path / "b", **HALF)


def test_a_bare_encoder_has_a_budget_too(tmp_path):
    module = Direct(lambda h: {"last_hidden_state": h})
    with pytest.raises(ed.ParityError, match=r"Rounding costs KL \S+ \(budget 1.0e-06"):
        ed.export_module(module, IDS, tmp_path / "b", tables="int4", max_kl=1e-6)


def test_short_ngrams_are_folded_into_one_table(tmp_path):
    engram = {"table_size_targets": {"2": 53, "3": 101, "5": 50021}, "pad_id": 7}
    module = Direct(memory=Engram(spec_from_config(config(engram)).engram, 1, DIM))
    path = ed.export_module(
        module, IDS, tmp_path / "b", alphabet={"A": 5}, labels=list(map(str, range(DIM)))
    ).path
    name = "engram/engrams.0.folded.ngrams"
    assert ir.load(path / "model.onnx").graph.initializers[name].shape == (11**3, 2 * DIM)
    model, ids = ed.load(path, "cpu"), random_ids(30, 50)
    assert_close(model.logits(ids), module.eval()(torch.tensor(ids)).detach().numpy(), 2e-3)
    assert model.encode("aA") == [5, 5]
    model.close()
    change_weight(path, name, lambda table: np.roll(table, 1, 0))
    assert not ed.verify(path, module, backend="cpu")


class Shifted(Memory):
    def __call__(self, hidden_states, input_ids):
        return super().__call__(hidden_states, input_ids + 1)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: nn.Embedding(11, 4), {"tables": "int8"}, "no Engram layer"),
        (lambda: Direct(memory=Shifted()), {"tables_on": "host"}, "hashes other ids"),
        (Direct, {"labels": ["one", "two"]}, "2 labels"),
        (Direct, {"mask_id": 4}, "masked model needs"),
        (Direct, {"alphabet": {"A": 11}}, "below 11"),
        (Direct, {"tokenizer": "nowhere"}, "no tokenizer at"),
    ],
)
def test_options_that_do_not_fit_are_refused(tmp_path, make, options, message):
    with pytest.raises(ed.EngramDeployError, match=message):
        ed.export_module(make(), IDS, tmp_path / "b", **options)
