"""What a user would write without this package, with the reference model as their own.

`python -m benchmarks.scripts FUNCTION FOLDER ARGUMENTS` runs one as a whole script, on the model in
that folder. The arguments and the result are JSON. Each imports only what it needs.
"""

import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from benchmarks.encoder_model import CLS, FIRST_BASE, MASK, SEP, example
from engram_deploy.bench.eager import EagerBenchmark
from engram_deploy.checkpoints.native import spec_from_config
from engram_deploy.models.backbone import Transformer
from engram_deploy.models.past import Past

if TYPE_CHECKING:
    from engram_deploy.bench.timing import BenchmarkRunner

File = Path | str
Step = Callable[[Any, Tensor], Tensor]  # from a model and `[B, T]` ids to a result for each row
Batches = Callable[[Step, Any, list[Tensor]], Tensor]  # runs a step on rows, as `batched` does
_BATCH_TOKENS = 4 * 514  # four windows of `variants`: larger batches are slower on a CPU
_LETTERS = bytes.maketrans(b"[]ACGT", bytes([CLS, SEP, *range(FIRST_BASE, FIRST_BASE + 4)]))


def load(folder: File) -> Any:
    config = json.loads(Path(folder, "config.json").read_text())
    if "architectures" in config:
        import transformers

        kind = getattr(transformers, config["architectures"][0])
        return kind.from_pretrained(folder, dtype=torch.float32)
    stored = load_file(Path(folder, "model.safetensors"))
    tensors = {name: tensor for name, tensor in stored.items() if tensor.is_floating_point()}
    if "token_emb.weight" not in tensors:  # a tied matrix is saved under one of its names
        tensors["token_emb.weight"] = tensors["output.weight"]
    return Transformer.from_tensors(spec_from_config(config), tensors)


def export(model: Any, path: File) -> None:
    """A decoder gets its cache. An encoder gets no padding mask, which is its fastest case."""
    from benchmarks.stock import stock_export
    from engram_deploy.checkpoints.preservation import preserve_state

    if isinstance(model, Transformer):
        stock_export(model, Path(path))
        return
    free = torch.export.Dim.DYNAMIC
    with preserve_state(model):
        torch.onnx.export(
            model,
            f=path,
            kwargs={"input_ids": example()["input_ids"]},
            dynamic_shapes={"input_ids": {0: free, 1: free}},
            verbose=False,
        )


def verify(model: Transformer, path: File) -> bool:
    """One row that fills the context, through the stock export: a prompt, and then 64 steps."""
    from benchmarks.stock import StockBenchmark

    ids = np.random.default_rng(0).integers(model.spec.vocab_size, size=(1, model.spec.max_seq_len))
    found = feed(StockBenchmark(Path(path), 0, torch.get_num_threads()), ids, 64)
    return np.allclose(found, logits(model, ids)[:, -65:], atol=1e-3)


def feed(runner: "BenchmarkRunner", ids: np.ndarray, steps: int) -> np.ndarray:
    """The logits after a prompt, and after each of the last `steps` ids: `[B, 1 + steps, V]`."""
    runner.start(*ids.shape)
    parts = np.split(ids, range(ids.shape[1] - steps, ids.shape[1]), axis=1)
    return np.stack([runner.feed(np.ascontiguousarray(part)) for part in parts], 1)


@torch.inference_mode()
def logits(model: Any, ids: Any, **inputs: Tensor) -> Tensor:
    result = model(input_ids=torch.as_tensor(ids), **inputs)
    return getattr(result, "logits", result)


@torch.inference_mode()
def generate(model: Any, prompts: list[list[int]], count: int, **sampling: Any) -> Tensor:
    """It is greedy, unless given `top_k` and `top_p`."""
    ids = torch.tensor(prompts)
    if not isinstance(model, Transformer):
        options = sampling | {"min_new_tokens": count, "max_new_tokens": count}
        mask = torch.ones_like(ids)
        ids = model.generate(ids, attention_mask=mask, do_sample=bool(sampling), **options)
        return ids[:, -count:]
    runner, new = EagerBenchmark(model, None), []
    for _ in range(count):
        values, ids = torch.from_numpy(runner.feed(ids.numpy())).topk(sampling.get("top_k", 1))
        if sampling:
            shares = values.softmax(1)
            shares[shares.cumsum(1) - shares >= sampling["top_p"]] = 0
            ids = ids.gather(1, shares.multinomial(1))
        new.append(ids)
    return torch.cat(new, 1)


@torch.inference_mode()
def batched(
    step: Step, model: Any, rows: list[Tensor], tokens: int = _BATCH_TOKENS, multiple: int = 1
) -> Tensor:
    """Rows of like length share a batch, whose length is padded to a `multiple`.

    Padding is on the right, where Engram does not look.
    """
    order = np.argsort([-len(row) for row in rows], kind="stable")

    def results() -> Iterator[Tensor]:
        left = [rows[index] for index in order]
        while left:
            padding = -len(left[0]) % multiple
            count = max(1, tokens // (len(left[0]) + padding))
            ids, left = pad_sequence(left[:count], batch_first=True), left[count:]
            yield step(model, F.pad(ids, (0, padding)))

    return torch.cat(list(results())).cpu()[torch.from_numpy(np.argsort(order))]


def score(model: Any, fasta: File, batches: Batches = batched) -> Tensor:
    if isinstance(model, Transformer):
        return batches(_likelihood, model, _records(fasta, False))
    return torch.stack([_pseudo_likelihood(model, ids, batches) for ids in _records(fasta, True)])


def embed(model: Any, fasta: File, batches: Batches = batched) -> Tensor:
    return batches(_mean_state, model, _records(fasta, not isinstance(model, Transformer)))


def predict(model: Any, fasta: File) -> Tensor:
    rows = _records(fasta, True)
    return batched(lambda m, ids: logits(m, ids, attention_mask=ids > 0), model, rows).softmax(1)


def variants(
    model: Any, table: File, fasta: File, window: int, batches: Batches = batched
) -> Tensor:
    """`[sites, alleles]`. A masked model takes a pass for each site and strand."""
    (genome,) = _records(fasta, False)
    lines = [line.split() for line in Path(table).read_text().splitlines()]
    starts = torch.tensor([int(line[1]) - 1 - window // 2 for line in lines])
    alleles = torch.stack([_ids(ref + alts.replace(",", "")) for *_, ref, alts in lines])
    windows, flip = genome[starts[:, None] + torch.arange(window)], 2 * FIRST_BASE + 3
    strands = (
        (windows, alleles, window // 2),
        (flip - windows.flip(1), flip - alleles, (window - 1) // 2),
    )
    total = torch.zeros(alleles.shape, dtype=torch.float64)
    for ids, bases, middle in strands:
        if isinstance(model, Transformer):
            ids = ids.repeat_interleave(bases.shape[1], 0)
            ids[:, middle] = bases.flatten()
            total += batches(_likelihood, model, list(ids)).view(bases.shape)
        else:
            ids = F.pad(F.pad(ids, (1, 0), value=CLS), (0, 1), value=SEP)
            ids[:, middle + 1] = MASK
            total += batches(_logits_at_mask, model, list(ids)).gather(1, bases)
    return (total[:, 1:] - total[:, :1]) / 2


def _likelihood(model: Transformer, ids: Tensor) -> Tensor:
    values = model(ids[:, :-1]).float().log_softmax(2).gather(2, ids[:, 1:, None])[:, :, 0]
    return (values.double() * (ids[:, 1:] > 0)).sum(1)


def _pseudo_likelihood(model: Any, ids: Tensor, batches: Batches) -> Tensor:
    copies = ids.repeat(len(ids), 1).fill_diagonal_(MASK)[1:-1]
    found = batches(_logits_at_mask, model, list(copies))
    return found.log_softmax(1).gather(1, ids[1:-1, None]).double().sum()


def _logits_at_mask(model: Any, ids: Tensor) -> Tensor:
    """The rows are of one length, so they need no padding mask. Each has one mask token."""
    return (model(input_ids=ids).logits.float() * (ids == MASK)[:, :, None]).sum(1)


def _mean_state(model: Any, ids: Tensor) -> Tensor:
    if isinstance(model, Transformer):
        states = model.norm(model.hidden(ids, Past()))
    else:
        result = model(input_ids=ids, attention_mask=ids > 0, output_hidden_states=True)
        states = result.hidden_states[-1]
    own = (ids >= FIRST_BASE)[:, :, None]
    return (states * own).sum(1, dtype=torch.float32) / own.sum(1)


def _records(fasta: File, framed: bool) -> list[Tensor]:
    records = Path(fasta).read_text().split(">")[1:]
    letters = (record.partition("\n")[2].replace("\n", "") for record in records)
    return [_ids(f"[{row}]" if framed else row) for row in letters]


def _ids(letters: str) -> Tensor:
    ids = np.frombuffer(letters.encode().translate(_LETTERS), np.uint8)
    return torch.from_numpy(ids.astype(np.int64))


if __name__ == "__main__":
    function, source, arguments = sys.argv[1:]
    print(
        json.dumps(globals()[function](load(source), *json.loads(arguments)), default=Tensor.tolist)
    )
