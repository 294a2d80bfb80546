"""A genomic encoder: its forward pass beside the peers, and its jobs beside PyTorch scripts."""

import sys
import time
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import engram_deploy as ed
from benchmarks import encoder_model
from benchmarks.encoder_model import CLS, FIRST_BASE, MASK, SEP
from benchmarks.run import Run, Worker, megabytes
from engram_deploy.bench.encoder import race_forward
from engram_deploy.checkpoints.preservation import preserve_state

_LENGTHS = 128, 512, 1009, 2048, 5003, 8192
_LONG, _LONG_ROUNDS = 4096, 2  # the peers take half a minute for one pass
_SITES, _WINDOW, _BATCHES = 200, 512, (4, 32)
_RECORDS, _READ_LENGTHS = (300, 3000), (80, 151)


def encoder(run: Run) -> None:
    python, bundle, stock = Path(sys.executable), _bundle(run.work), _stock_export(run.work)
    peers = {
        "PyTorch eager": (python, "eager", ""),
        "Stock export": (python, "stock", stock),
        "OpenVINO": (run.environment("openvino", "openvino"), "openvino", stock),
    }
    rows = []
    for length in _LENGTHS:
        ids = np.random.default_rng(length).integers(FIRST_BASE, FIRST_BASE + 4, size=(1, length))
        rounds, cells, seconds = _LONG_ROUNDS if length > _LONG else run.rounds, [], []
        peaks: dict[Worker, int] = {}
        with Worker(python, "forward.py", "bundle", bundle, run.threads) as ours:
            for environment, *arguments in peers.values():
                with Worker(Path(environment), "forward.py", *arguments, run.threads) as peer:
                    sides = {"ours": ours, "peer": peer}
                    runners = {n: partial(_forward, w, run.work, peaks) for n, w in sides.items()}
                    try:
                        own, other = race_forward(runners, ids, rounds).values()
                    except RuntimeError:
                        if not peer.was_killed():
                            raise
                        cells.append("killed for lack of memory")
                        continue
                seconds += [length / rate for rate in own.forward.rounds]
                ratio, peak = own.forward.over(other.forward), megabytes(peaks[peer])
                cells.append(f"{ratio}; {peak}; {other.difference:.0e}")
        rows.append(
            [f"{length:,}", f"{np.median(seconds):.2f} s; {megabytes(peaks[ours])}", *cells]
        )
    title = "For each peer: our speed over its speed; its peak memory; how far its logits are off."
    run.table(title, ["Tokens", "Ours", *peers], rows)


def jobs(run: Run) -> None:
    run.table(
        f"{_SITES} sites, each with three alleles.",
        ["", "Seconds", "Ours over it", "Scores differ by"],
        _variants(run),
    )
    run.table(
        "`embed` of short reads, as a command.", ["Records", "Seconds", "Peak memory"], _embed(run)
    )


def _variants(run: Run) -> Iterator[list[str]]:
    rng, table, fasta = np.random.default_rng(0), run.work / "sites.tsv", run.work / "genome.fasta"
    genome = rng.integers(4, size=200_000)
    sites = rng.choice(np.arange(_WINDOW, len(genome) - _WINDOW), _SITES, replace=False)
    fasta.write_text(f">1\n{_letters(genome)}\n")
    alts = (genome[sites, None] + np.arange(1, 4)) % 4
    lines = (
        f"1\t{p + 1}\t{'ACGT'[genome[p]]}\t{','.join(_letters(a))}\n"
        for p, a in zip(sites, alts, strict=True)
    )
    table.write_text("".join(lines))
    model, module = ed.load(_bundle(run.work), "cpu", run.threads), encoder_model.encoder()
    start = time.perf_counter()
    scores = np.reshape([variant.score for variant in ed.variants(model, table, fasta)], (-1, 3))
    ours = time.perf_counter() - start
    yield ["`variants`", f"{ours:.0f}", "", ""]
    for batch in _BATCHES:
        start = time.perf_counter()
        logits = _site_logits(module, genome, sites, batch)
        seconds = time.perf_counter() - start
        true = np.take_along_axis(logits, alts, 1) - np.take_along_axis(
            logits, genome[sites, None], 1
        )
        cells = f"{seconds:.0f}", f"{seconds / ours:.2f}", f"{np.abs(scores - true).max():.0e}"
        yield [f"PyTorch, batches of {batch}", *cells]


@torch.inference_mode()
def _site_logits(module: Any, genome: np.ndarray, sites: np.ndarray, batch: int) -> np.ndarray:
    """The script that a user would write: one pass for each site and strand. `[sites, ACGT]`."""
    windows, strands = genome[sites[:, None] - _WINDOW // 2 + np.arange(_WINDOW)], []
    for bases, middle in (windows, _WINDOW // 2), (3 - windows[:, ::-1], (_WINDOW - 1) // 2):
        ids = torch.tensor(np.pad(bases + FIRST_BASE, [(0, 0), (1, 1)], constant_values=(CLS, SEP)))
        ids[:, middle + 1] = MASK
        parts = [module(input_ids=rows).logits[:, middle + 1] for rows in ids.split(batch)]
        strands.append(torch.cat(parts)[:, FIRST_BASE:])
    return ((strands[0] + strands[1].flip(1)) / 2).numpy()


def _embed(run: Run) -> Iterator[list[str]]:
    rng, fasta, output = np.random.default_rng(0), run.work / "reads.fasta", run.work / "reads.npz"
    for count in _RECORDS:
        reads = (rng.integers(4, size=size) for size in rng.integers(*_READ_LENGTHS, size=count))
        fasta.write_text("".join(f">r{i}\n{_letters(read)}\n" for i, read in enumerate(reads)))
        command = ["embed", _bundle(run.work), fasta, "-o", output, "--threads", run.threads]
        start = time.perf_counter()
        with Worker(Path(sys.executable), "forward.py") as worker:
            peak = worker.ask(command=[*map(str, command), "--backend", "cpu"])["peak"]
        seconds = time.perf_counter() - start
        yield [f"{len(np.load(output)['ids']):,}", f"{seconds:.1f}", megabytes(peak)]


def _forward(worker: Worker, work: Path, peaks: dict[Worker, int], ids: np.ndarray) -> np.ndarray:
    np.save(file := work / "ids.npy", ids)
    peaks[worker] = worker.ask(ids=str(file))["peak"]
    return np.load(file)


def _letters(bases: np.ndarray) -> str:
    return "".join("ACGT"[base] for base in bases)


@cache
def _bundle(work: Path) -> Path:
    module, example, path = encoder_model.encoder(), encoder_model.example(), work / "encoder"
    return ed.export_module(
        module, example, path, tokenizer=encoder_model.tokenizer(), verify=False
    ).path


def _stock_export(work: Path) -> Path:
    """With no padding mask, which is the peers' fastest case."""
    module, path, free = (
        encoder_model.encoder(),
        work / "stock-encoder.onnx",
        torch.export.Dim.DYNAMIC,
    )
    with preserve_state(module):
        torch.onnx.export(
            module,
            f=path,
            kwargs={"input_ids": encoder_model.example()["input_ids"]},
            dynamic_shapes={"input_ids": {0: free, 1: free}},
            verbose=False,
        )
    return path
