"""Trains a small masked DNA model with Engram, and draws its score for every substitution.

python examples/train_masked.py genome.fasta out/masked --start 1000 --length 120
"""

import argparse
import math
import sys
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from transformers import AutoModelForMaskedLM, ModernBertConfig

import engram_deploy as ed
from engram_deploy.genomics.fasta import read_fasta
from engram_deploy.models.engram import Engram
from engram_deploy.models.upstream_recipe import UpstreamConfig

BASES = "ACGT"
PAD, MASK, WIDTH = 0, 1, 64
ALPHABET = {letter: index for index, letter in enumerate(BASES + "N", start=2)}
CONTEXT, BATCH, MASKED_SHARE, HELD_OUT = 128, 32, 0.15, 0.1
MAX_BASES = 5_000_000  # more than a few minutes of training can see


class MaskedDna(nn.Module):
    """ModernBERT, with an Engram layer hooked in before its second block."""

    def __init__(self) -> None:
        super().__init__()
        fields: dict[str, Any] = {f"{n}_token_id": PAD for n in ("pad", "bos", "eos", "cls", "sep")}
        config = ModernBertConfig(
            vocab_size=len(ALPHABET) + 2,
            hidden_size=WIDTH,
            intermediate_size=2 * WIDTH,
            num_hidden_layers=3,
            num_attention_heads=4,
            local_attention=16,
            max_position_embeddings=CONTEXT,
            **fields,
        )
        self.bert = AutoModelForMaskedLM.from_config(config)
        sizes = {3: 251, 4: 1009, 6: 4099}
        spec = UpstreamConfig(ngram_orders=(3, 4, 6), table_size_targets=sizes, d_mem=16).spec()
        assert spec is not None
        self.engram = Engram(spec, layer=1, dim=WIDTH)
        self.bert.model.layers[1].register_forward_pre_hook(self._add_memory)

    def forward(self, input_ids: Tensor) -> Tensor:
        self._ids = input_ids
        return self.bert(input_ids=input_ids).logits

    def _add_memory(self, block: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return inputs[0] + self.engram(inputs[0], self._ids), *inputs[1:]


def first_record(fasta: Path) -> tuple[str, str]:
    record = next(read_fasta(fasta))
    return record.name, "".join(islice(chain.from_iterable(record.pieces), MAX_BASES)).upper()


def masked_loss(model: MaskedDna, rows: Tensor) -> Tensor:
    """In bits a base. Half of the rows are read from the other strand, as `variants` reads them."""
    other = torch.where(rows == ALPHABET["N"], rows, ALPHABET["A"] + ALPHABET["T"] - rows).flip(1)
    rows = torch.where(torch.rand(len(rows), 1) < 0.5, rows, other)
    hidden = torch.rand(rows.shape) < MASKED_SHARE
    logits = model(rows.masked_fill(hidden, MASK))
    return nn.functional.cross_entropy(logits[hidden], rows[hidden]) / math.log(2)


def train(letters: str, steps: int) -> MaskedDna:
    torch.manual_seed(0)
    ids = torch.tensor([ALPHABET.get(letter, ALPHABET["N"]) for letter in letters])
    split = len(ids) - int(len(ids) * HELD_OUT) // CONTEXT * CONTEXT
    if split == len(ids):
        raise ed.InputError(f"Training needs {CONTEXT / HELD_OUT:,.0f} bases, not {len(ids):,}.")
    model, pieces = MaskedDna(), ids[:split].unfold(0, CONTEXT, 1)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps)
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        (loss := masked_loss(model, pieces[torch.randint(len(pieces), (BATCH,))])).backward()
        optimizer.step()
        schedule.step()
        if step % 100 == 0:
            print(f"step {step} of {steps}: {loss.item():.3f} bits a masked base", flush=True)
    model.eval().requires_grad_(False)
    held_out = ids[split:].view(-1, CONTEXT)[:256].repeat(8, 1)
    print(f"Held out: {masked_loss(model, held_out):.3f} bits a masked base.")
    return model


def draw(scores: np.ndarray, name: str, start: int, region: str, path: Path) -> None:
    """`scores` is `[bases, positions]`. A dot marks the reference's base."""
    figure = Figure((max(6, len(region) / 10), 2.4), layout="constrained")
    axes, limit = figure.subplots(), np.abs(scores).max() or 1
    extent = start - 0.5, start + len(region) - 0.5, len(BASES) - 0.5, -0.5
    image = axes.imshow(scores, "RdBu", aspect="auto", extent=extent, vmin=-limit, vmax=limit)
    own = [(start + i, BASES.index(base)) for i, base in enumerate(region) if base in BASES]
    axes.plot(*zip(*own, strict=True), ".", color="black", markersize=3)
    axes.set_yticks(range(len(BASES)), list(BASES))
    axes.set_xlabel(f"Position in {name}", parse_math=False)
    figure.colorbar(image, label="logit(alt) - logit(ref)")
    figure.savefig(path, dpi=120)


def main(fasta: Path, folder: Path, start: int, length: int, steps: int) -> None:
    if folder.exists() and any(folder.iterdir()):
        raise ed.InputError(f"{folder} is not empty. Choose a new folder.")
    name, letters = first_record(fasta)
    region = letters[start - 1 : start - 1 + length]
    if start < 1 or len(region) != length or not set(region) & set(BASES):
        raise ed.InputError(f"The region must be of known bases among the first {len(letters):,}.")
    model, bundle, table = train(letters, steps), folder / "bundle", folder / "substitutions.tsv"
    example = torch.full((1, 8), MASK)
    exported = ed.export_module(model, example, bundle, alphabet=ALPHABET, mask_id=MASK)
    print(exported.manifest.verification)

    rows = (
        f"{name}\t{position}\t{ref}\t{alt}\n"
        for position, ref in enumerate(region, start)
        for alt in BASES
        if ref in BASES and alt != ref
    )
    table.write_text("chrom\tpos\tref\talt\n" + "".join(rows), "utf-8")
    scores = np.zeros((len(BASES), length))
    with ed.load(bundle) as deployed:
        for variant in ed.variants(deployed, table, fasta):
            scores[BASES.index(variant.alt), variant.pos - start] = variant.score
    draw(scores, name, start, region, folder / "substitutions.png")
    print(f"Wrote {folder / 'substitutions.png'}. For the scores as a table, run:")
    print(f"engram-deploy variants {bundle} {table} --reference {fasta}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fasta", type=Path, help="its first record is used")
    parser.add_argument("folder", type=Path, nargs="?", default=Path("out/masked"))
    parser.add_argument("--start", type=int, default=1000, help="of the region, counted from 1")
    parser.add_argument("--length", type=int, default=120)
    parser.add_argument("--steps", type=int, default=1000)
    try:
        main(**vars(parser.parse_args()))
    except ed.EngramDeployError as error:
        sys.exit(f"error: {error}")
