"""The benchmark models. Their weights are random, which does not affect speed."""

import json
import math
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.run import Run

_COMMON = {"max_seq_len": 2048, "rope_theta": 10000.0, "n_heads": 8, "n_kv_heads": 4}
CONFIGS: dict[str, dict[str, Any]] = {
    # 5M dense weights: a step is bound by overhead.
    "music": _COMMON
    | {"vocab_size": 512, "dim": 256, "n_layers": 6, "hidden_dim": 704}
    | {
        "engram": {
            "d_mem": 32,
            "ngram_orders": [2, 3, 4],
            "table_size_targets": dict.fromkeys(["2", "3", "4"], 65537),
            "layer_inject_ids": [1, 4],
        }
    },
    # 26M dense weights and upstream's default Engram: a step is bound by memory bandwidth.
    "dna": _COMMON | {"vocab_size": 9, "dim": 512, "n_layers": 8, "hidden_dim": 1408, "engram": {}},
}
CONFIGS["dna-bare"] = CONFIGS["dna"] | {"engram": None}
# With the encoder's letters, so that the genome jobs can read FASTA.
CONFIGS["dna-letters"] = CONFIGS["dna"] | {"alphabet": {"A": 5, "C": 6, "G": 7, "T": 8}}


def checkpoint(name: str, work: Path) -> Path:
    """The model's folder under `work`, written on first use."""
    from engram_deploy.checkpoints.demo import save_random_checkpoint

    folder = work / name
    if not (folder / "model.safetensors").exists():
        save_random_checkpoint(CONFIGS[name], folder)
    return folder


def large_checkpoint(folder: Path, config: dict[str, Any]) -> Path:
    """Written piece by piece, as safetensors' own writer needs every tensor in memory."""
    import torch

    from engram_deploy.checkpoints import spec_from_config
    from engram_deploy.models.backbone import Transformer

    with torch.device("meta"):
        shapes = {n: p.shape for n, p in Transformer(spec_from_config(config)).named_parameters()}
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 4 * math.prod(shape)
        header[name] = {"dtype": "F32", "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    generator = torch.Generator().manual_seed(0)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for shape in shapes.values():
            for start in range(0, shape[0], 1 << 16):
                noise = torch.randn(min(1 << 16, shape[0] - start), *shape[1:], generator=generator)
                file.write((noise / shape[-1] ** 0.5 + (len(shape) == 1)).numpy().data)
    return folder


def trained_example(run: Run) -> Path | None:
    """What `examples/train_dna.py` writes, made on first use."""
    if run.fasta is None:
        run.say("The trained DNA model was left out: name a genome with --fasta.")
        return None
    trained, script = run.work / "trained", Path(__file__).parents[1] / "examples/train_dna.py"
    if not trained.exists():
        subprocess.run([sys.executable, script, run.fasta, trained], check=True, stdout=sys.stderr)
    return trained
