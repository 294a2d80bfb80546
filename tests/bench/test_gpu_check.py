import time

import numpy as np
import pytest
import torch

from benchmarks.gpu_check.__main__ import main
from benchmarks.gpu_check.agreement import token_error, value_error
from benchmarks.gpu_check.kernels import summary
from benchmarks.gpu_check.plan import Row, subjects
from benchmarks.gpu_check.report import TOLERANCE, Measurement, Report
from benchmarks.gpu_check.sides import Side
from benchmarks.scripts import generate
from engram_deploy.bench.timing import Rate
from engram_deploy.runtimes.doctor import Diagnosis

MACHINE = Diagnosis(platform="", gpus=[], driver=None, versions={}, clashes=[], backends={})


@pytest.fixture
def path(tmp_path):
    return tmp_path / "report.md"


def rehearse(path, *options):
    return main(["--rehearse", "dna", "--without=compiled", f"--report={path}", *options])


def test_a_rehearsal_agrees_with_pytorch_and_reports_every_row(path):
    pytest.importorskip("pysam")
    status, rows = rehearse(path, "--rounds=1"), subjects(rehearsal=True)["dna"].rows
    text = path.read_text()
    assert status == 0 and f"Passed. {len(rows)} passed, 0 failed, 1 skipped" in text, text
    assert "rehearsal on the CPU" in text and "| compiled | skipped |" in text
    for row in rows:  # ours is timed, and then profiled
        assert text.count(f"| {row} | engram-deploy `cpu` |") == 2
        assert text.count(f"| {row} | PyTorch eager |") == 1


def test_a_check_with_no_time_lists_what_it_left_out_and_fails(path):
    assert rehearse(path, "--minutes=0") == 1
    assert "nothing ran" in path.read_text()
    assert "| dna, cpu; dna, eager | skipped | There was no time left. |" in path.read_text()


def test_a_side_is_stopped_at_its_deadline(path):
    side = Side("dna", "eager", Report(path, MACHINE, True, 1))
    side.prepare({0: Row("embed", 1)}, path.parent, "cpu", np.inf, time.monotonic() + 0.2)
    assert not side.ready and "stopped at its deadline" in path.read_text()


@pytest.mark.parametrize("fault", [np.flipud, lambda x: x * np.nan, lambda x: x[1:]])
def test_wrong_results_fail_the_check(path, fault):
    report, row = Report(path, MACHINE, False, 1), Row("score", 8, 2000)
    scores = np.random.default_rng(0).normal(-3000, 30, 8)
    for side, found in ("cuda", scores + 0.5), ("tensorrt", fault(scores)):
        report.add(Measurement("dna", "", row, side, Rate.of([1]), value_error(found, scores)))
        assert report.passed == (side == "cuda")
    assert path.read_text().count("WRONG") == 1


@pytest.mark.parametrize("sampled", [False, True])
def test_a_token_that_could_not_be_chosen_is_found(small, sampled):
    model, row = small.reference, Row("generate", 5, 8, sampled)
    prompts = row.prompts(model.spec.vocab_size)
    tokens = generate(model, prompts, row.length).numpy().copy()
    assert token_error(tokens, row, model) < 1e-3
    tokens[4, -1] = model(torch.tensor([[*prompts[4], *tokens[4, :-1]]]))[0, -1].argmin()
    assert token_error(tokens, row, model) > TOLERANCE


def test_the_gpu_is_busy_once_while_its_streams_overlap(path):
    spans = [
        ("kernel", "void gemm<half>", 0, 40),
        ("gpu_memcpy", "Memcpy DtoH", 10, 20),
        ("cuda_runtime", "cudaLaunchKernel", 40, 500),
        ("kernel", "void gemm<half>", 90, 20),
    ]
    events = [dict(zip(("cat", "name", "ts", "dur"), span, strict=True)) for span in spans]
    profile, rate = summary([*events, {"name": "process_name"}]), Rate.of([1 / 120e-6])
    report = Report(path, MACHINE, False, 1)
    report.add(Measurement("dna", "", Row("embed", 1), "cuda", rate, 0, profile))
    assert "| 50% | 3 | `gemm<half>` 75%; `Memcpy DtoH` 25% |" in path.read_text()
