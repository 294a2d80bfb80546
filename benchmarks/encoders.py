"""A genomic encoder: its forward pass beside the peers, and its jobs beside PyTorch scripts."""

import sys
import time
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np

import engram_deploy as ed
from benchmarks import encoder_model, scripts
from benchmarks.encoder_model import FIRST_BASE
from benchmarks.genomes import write_reads, write_sites
from benchmarks.run import Run, Worker, megabytes
from engram_deploy.bench.encoder import race_forward

_LENGTHS = 128, 512, 1009, 2048, 5003, 8192
_LONG, _LONG_ROUNDS = 4096, 2  # the peers take half a minute for one pass
_SITES, _WINDOW, _BATCHES = 200, 512, (4, 32)
_RECORDS = 300, 3000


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
    table, fasta = write_sites(run.work, _SITES)
    model, module = ed.load(_bundle(run.work), "cpu", run.threads), encoder_model.encoder()
    start = time.perf_counter()
    scores = np.reshape([variant.score for variant in ed.variants(model, table, fasta)], (-1, 3))
    ours = time.perf_counter() - start
    yield ["`variants`", f"{ours:.0f}", "", ""]
    for batch in _BATCHES:
        start = time.perf_counter()
        batches = partial(scripts.batched, tokens=batch * (_WINDOW + 2))
        true = scripts.variants(module, table, fasta, _WINDOW, batches).numpy()
        seconds = time.perf_counter() - start
        cells = f"{seconds:.0f}", f"{seconds / ours:.2f}", f"{np.abs(scores - true).max():.0e}"
        yield [f"PyTorch, batches of {batch}", *cells]


def _embed(run: Run) -> Iterator[list[str]]:
    for count in _RECORDS:
        fasta, output = write_reads(run.work, count), run.work / "reads.npz"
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


@cache
def _bundle(work: Path) -> Path:
    module, example, path = encoder_model.encoder(), encoder_model.example(), work / "encoder"
    return ed.export_module(
        module, example, path, tokenizer=encoder_model.tokenizer(), verify=False
    ).path


def _stock_export(work: Path) -> Path:
    scripts.export(encoder_model.encoder(), path := work / "stock-encoder.onnx")
    return path
