"""Every kind of bundle, small, for the dry run."""

from functools import partial

import torch

import engram_deploy as ed
from benchmarks.models import CONFIGS
from engram_deploy.bundle.manifest import ExportOptions
from engram_deploy.checkpoints import spec_from_config
from engram_deploy.checkpoints.checkpoint import check_tensors
from engram_deploy.checkpoints.demo import save_random_checkpoint
from engram_deploy.exporters.writer import write_bundle
from engram_deploy.models.backbone import Transformer, randomize
from tests.decoder_models import capped, family, nano
from tests.hooked_models import Direct, modern_bert, stock_encoder
from tests.small_models import checkpoint, config
from tests.traces import traced_once

# Sizes that CUDA's fast kernels take, and a vocabulary from which the graph picks the likeliest.
# The context is one that TensorRT's cache must round up.
USUAL = {"dim": 128, "hidden_dim": 64, "vocab_size": 1536, "max_seq_len": 630}
SOURCES = {
    "usual": {"engram": {"d_mem": 32}, **USUAL},
    "odd": {"engram": {"fusion_type": "mlp", "gate_temp": 0.5}, "dim": 24, "vocab_size": 1031},
    "non-causal": {"engram": {"conv_causal": False}},
    "small": {"tie_word_embeddings": False},
}
HALF, TENSORRT = {"precision": "fp16"}, {"target": "tensorrt"}
DECODERS = {
    "fp32": ("usual", {}),
    "fp16": ("usual", HALF),
    "bf16": ("usual", {"precision": "bf16"}),
    "fp32-int8": ("usual", {"weights": "int8", "tables": "fp16"}),
    "fp16-int8": ("usual", HALF | {"weights": "int8", "tables": "int4"}),
    "bf16-int4": ("usual", {"precision": "bf16", "weights": "int4", "tables": "int8"}),
    "fp16-host": ("usual", HALF | {"tables_on": "host"}),
    "odd-fp32": ("odd", {}),
    "odd-fp16-int4": ("odd", HALF | {"weights": "int4"}),
    "tensorrt-fp32": ("usual", TENSORRT),
    "tensorrt-fp16-int4": ("usual", TENSORRT | HALF | {"weights": "int4", "tables": "int8"}),
    "tensorrt-bf16-int8": ("usual", TENSORRT | {"precision": "bf16", "weights": "int8"}),
    "tensorrt-plugin": ("usual", TENSORRT | HALF | {"hash": "plugin"}),
}
# Between them: learned and rotary positions, a window, a cap on the scores and padded heads.
# They are for TensorRT, whose bundles have CUDA's graph as well, so that they also build.
TRACED = {
    "traced-fp32": (nano, TENSORRT),
    "traced-fp16-int4": (partial(family, "gemma3_text"), TENSORRT | HALF | {"weights": "int4"}),
    "traced-bf16": (capped, TENSORRT | {"precision": "bf16", "tables": "int8"}),
}
ENCODERS = {
    "bert-fp32": {},
    "bert-fp16": HALF,
    "bert-fp16-int4": HALF | {"weights": "int4", "tables": "int8", "tables_on": "host"},
    "bert-tensorrt-bf16": TENSORRT | {"precision": "bf16", "tables": "int4"},
}
# RoBERTa counts its positions from the ids, and ESM its mask tokens. The rest of both is BERT's.
_ESM = {"position_embedding_type": "rotary", "token_dropout": True, "mask_token_id": 4}
STOCK_ENCODERS = {
    "roberta": (partial(stock_encoder, "roberta", "SequenceClassification"), HALF),
    "esm": (partial(stock_encoder, "esm", pad_token_id=1, **_ESM), {"precision": "bf16"}),
}
STATELESS = ["non-causal", *ENCODERS]
# With real engines, for the stand-in of TensorRT.
ENGINES = {
    "engine": ("small", {}),
    "engine-top": ("odd", {}),
    "engine-host": ("small", {"tables": "int8", "tables_on": "host"}),
    "engine-non-causal": ("non-causal", {}),
}
# The depth and heads of two real models, which decide their launches, with narrow layers.
SHAPES = {
    "dna": CONFIGS["dna"]
    | {"hidden_dim": 64, "engram": {"table_size_targets": dict.fromkeys("2345678", 99)}},
    "smollm2": config(None, **USUAL | {"dim": 192, "n_heads": 3, "n_layers": 30})
    | {"vocab_size": 49152},
}


def traced_module():
    return Direct(lambda h: (h, h.sum(-1)))


def export_all(folder):
    for name, settings in SOURCES.items():
        checkpoint(folder / "sources" / name, **settings)
    for name, fields in SHAPES.items():
        save_random_checkpoint(fields, folder / "sources" / name)
    others = {name: (name, HALF) for name in [*SHAPES, "non-causal"]}
    engines = {name: (source, options | TENSORRT) for name, (source, options) in ENGINES.items()}
    for name, (source, options) in (DECODERS | others | engines).items():
        ed.export(folder / "sources" / source, folder / name, verify=False, **options)
    export_adapter_like(folder / "branches")
    ids = torch.tensor([[1, 2]])
    for name, (make, options) in TRACED.items():
        ed.export_module(make(), ids, folder / name, cache=True, verify=False, **options)
    example = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    for name, (make, options) in STOCK_ENCODERS.items():
        ed.export_module(make(), example, folder / name, verify=False, **options)
    for name, options in ENCODERS.items():
        with traced_once("bert"):
            ed.export_module(modern_bert(), example, folder / name, verify=False, **options)
    ed.export_module(traced_module(), ids, folder / "engine-traced", max_length=24, **TENSORRT)
    for name in [*ENGINES, "engine-traced"]:
        ed.build_engine(folder / name, max_batch=3, max_chunk=24, library="tensorrt-rtx")


def export_adapter_like(folder):
    """What only Hugging Face models and engram-peft adapters have. Returns the model."""
    spec = spec_from_config(config(**SOURCES["usual"]))
    changes = {"branches": 2, "fusion": "normed_conv", "id_map": tuple(range(spec.vocab_size))}
    spec = spec.model_copy(
        update={"qk_norm": True, "qkv_bias": True, "engram": spec.engram.model_copy(update=changes)}
    )
    randomize(model := Transformer(spec))
    folder.mkdir()
    source = check_tensors(spec, model.state_dict(), str, may_tie=True)
    write_bundle(source, ExportOptions(max_length=630, precision="fp16"), folder)
    return model
