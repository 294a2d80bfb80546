"""Greedy `generate` on SmolLM2-135M, beside onnxruntime-genai and the other routes."""

import shutil
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

import engram_deploy as ed
from benchmarks import llama_cpp
from benchmarks.prompts import ORDINARY, REPETITIVE
from benchmarks.run import SMOL, Run, Worker, folder_size, megabytes
from benchmarks.stock import StockBenchmark, stock_export
from engram_deploy.bench.eager import EagerBenchmark
from engram_deploy.bench.timing import SETTLE_SECONDS, BenchmarkRunner, Rate
from engram_deploy.checkpoints import Checkpoint, read_checkpoint
from engram_deploy.checkpoints.hub import locate
from engram_deploy.parity.comparison import log_softmax

NEW_TOKENS = 128
GENAI = "onnxruntime-genai"
_CONVERTERS = "transformers", "onnx", "onnxscript", "sentencepiece"  # for llama.cpp's script too


@dataclass(frozen=True)
class Peer:
    rival: str  # the peer that its speed is a ratio to
    size: int
    generate: Callable[[list[int]], list[float]]  # the clock at the start, and at each new token
    logits: Callable[[list[int]], np.ndarray] | None = None


def peers(run: Run) -> None:
    source, ours = read_checkpoint(SMOL), run.load(SMOL)
    prompts = {
        kind: [ours.encode_chat([{"role": "user", "content": text}]) for text in texts]
        for kind, texts in (("ordinary", ORDINARY), ("repetitive", REPETITIVE))
    }
    with ExitStack() as workers:
        field = _field(run, source, workers)
        divergences = _divergences(field, source, ours, prompts["ordinary"])
        gguf = llama_cpp.write_models(source, run.work) if shutil.which("llama-bench") else {}
        for kind, rows in prompts.items():
            decode, whole = _race(run, field, rows, gguf if kind == "ordinary" else {})
            table = [
                (
                    *(name, megabytes(peer.size), divergences.get(name, ""), decode[name]),
                    *(rates[name].over(rates[peer.rival]) for rates in (decode, whole)),
                )
                for name, peer in field.items()
            ]
            for label, path in gguf.items():
                rival = decode[f"{GENAI} {'fp32' if label == 'fp32' else 'int4'}"]
                if rate := decode.get(name := f"llama.cpp {label}"):
                    table.append(
                        (name, megabytes(path.stat().st_size), "", rate, rate.over(rival), "")
                    )
            header = ["", "Size", "KL", "Decode, tokens a second", "Over genai", "With prefill"]
            run.table(f"SmolLM2-135M, {kind} prompts:", header, table)
            run.bars[f"SmolLM2-135M, {kind} prompts"] = {
                name: rate for name, rate in decode.items() if "--no-" not in name
            }
    if not gguf:
        run.say("llama.cpp was left out: llama-bench is not on the PATH.")


def genai_model(run: Run, precision: str) -> tuple[Path, Path]:
    """The Python of its environment, and SmolLM2 as its own builder writes it."""
    python = run.environment(GENAI, f"{GENAI}==0.18.0", *_CONVERTERS)
    folder = run.work / f"genai-{precision}"
    if not (folder / "genai_config.json").exists():
        builder = [str(python), "-m", "onnxruntime_genai.models.builder", "-e", "cpu"]
        paths = [f"--input={locate(SMOL).parent}", f"--output={folder}", f"--cache_dir={run.work}"]
        subprocess.run([*builder, "-p", precision, *paths], check=True, capture_output=True)
    return python, folder


def _field(run: Run, source: Checkpoint, workers: ExitStack) -> dict[str, Peer]:
    field = {}
    for precision, flag in ("fp32", "--no-speculate"), ("int4", "--speculate"):
        (python, folder), rival = genai_model(run, precision), f"{GENAI} {precision}"
        worker = workers.enter_context(Worker(python, "genai.py", folder, run.threads))
        model = run.load(SMOL, **({"weights": "int4"} if precision == "int4" else {}))
        name, size = f"engram-deploy {precision}", model.bundle.size
        field[name] = Peer(rival, size, partial(_ours, model, None), partial(_our_logits, model))
        field[rival] = Peer(
            rival,
            folder_size(folder),
            partial(_genai, worker),
            partial(_genai_logits, worker, run.work / "logits.npy"),
        )
        field[f"{name} {flag}"] = Peer(rival, size, partial(_ours, model, flag == "--speculate"))
    reference, stock = source.reference(), run.work / "stock" / "smol" / "model.onnx"
    if not stock.exists():
        stock_export(reference, stock)
    weights = 4 * sum(tensor.numel() for tensor in source.tensors.values())
    baselines: list[tuple[str, int, BenchmarkRunner]] = [
        ("stock ONNX export", folder_size(stock.parent), StockBenchmark(stock, 0, run.threads)),
        ("PyTorch eager", weights, EagerBenchmark(reference, run.threads)),
    ]
    for name, size, runner in baselines:
        field[name] = Peer(
            f"{GENAI} fp32", size, partial(_greedy, runner, source.text.spec.stop_ids)
        )
    return field


def _race(
    run: Run, field: dict[str, Peer], prompts: list[list[int]], gguf: dict[str, Path]
) -> tuple[dict[str, Rate], dict[str, Rate]]:
    """New tokens a second: after the first one, and over the whole call."""
    decode: dict[str, list[float]] = {}
    whole: dict[str, list[float]] = {}
    for peer in field.values():
        peer.generate(prompts[0])  # to warm up
    for _ in range(run.rounds):
        clocks: dict[str, list[list[float]]] = {name: [] for name in field}
        for prompt in prompts:
            for name, peer in field.items():
                time.sleep(SETTLE_SECONDS)
                clocks[name].append(peer.generate(prompt))
        for name, calls in clocks.items():
            for rates, first in (decode, 1), (whole, 0):
                tokens = sum(len(times) - 1 - first for times in calls)
                rates.setdefault(name, []).append(tokens / sum(t[-1] - t[first] for t in calls))
        for label, path in gguf.items():
            rate = llama_cpp.decode_rate(path, len(prompts[0]), NEW_TOKENS, run.threads)
            decode.setdefault(f"llama.cpp {label}", []).append(rate)
    return {n: Rate.of(r) for n, r in decode.items()}, {n: Rate.of(r) for n, r in whole.items()}


def _divergences(
    field: dict[str, Peer], source: Checkpoint, writer: ed.Model, prompts: list[list[int]]
) -> dict[str, str]:
    """Mean KL from PyTorch, over answers sampled from the unquantised model."""
    reference = source.reference()
    values: dict[str, list[float]] = {name: [] for name, peer in field.items() if peer.logits}
    for prompt, answer in zip(prompts, writer.generate(prompts, 256, seed=0), strict=True):
        ids, part = prompt + answer, slice(len(prompt) - 1, -1)
        truth = log_softmax(reference(torch.tensor([ids]))[0, part].numpy())
        for name, peer in field.items():
            if peer.logits:
                values[name] += list(
                    (np.exp(truth) * (truth - log_softmax(peer.logits(ids)[part]))).sum(-1)
                )
    return {name: f"{np.mean(found):.1e}" for name, found in values.items()}


def _clocked(tokens: Iterable[object]) -> list[float]:
    return [time.perf_counter(), *(time.perf_counter() for _ in tokens)]


def _ours(model: ed.Model, speculate: bool | None, prompt: list[int]) -> list[float]:
    times = _clocked(model.stream([prompt], NEW_TOKENS, speculate=speculate))
    model.clear_cache()  # or the next round would find its prompt cached, as no peer's does
    return times


def _our_logits(model: ed.Model, ids: list[int]) -> np.ndarray:
    return model.logits([ids])[0]


def _genai(worker: Worker, prompt: list[int]) -> list[float]:
    return list(worker.ask(ids=prompt, count=NEW_TOKENS))


def _genai_logits(worker: Worker, path: Path, ids: list[int]) -> np.ndarray:
    worker.ask(ids=ids, count=1, logits=str(path))
    return np.load(path)


def _greedy(runner: BenchmarkRunner, stop_ids: tuple[int, ...], prompt: list[int]) -> list[float]:
    def tokens() -> Iterator[int]:
        runner.start(1, len(prompt) + NEW_TOKENS)
        ids = prompt
        for _ in range(NEW_TOKENS):
            ids = [int(runner.feed(np.array([ids]))[0].argmax())]
            yield ids[0]
            if ids[0] in stop_ids:
                return

    return _clocked(tokens())
