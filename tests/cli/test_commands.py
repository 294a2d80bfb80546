import json
import math
import os
import signal
import subprocess
import sys

import pytest

import engram_deploy as ed
from engram_deploy.runtimes.doctor import clashes
from tests.parity.faults import rope_offset
from tests.small_models import checkpoint, config
from tests.tampering import copy_of


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "engram_deploy", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported and not imported & {"torch", "numpy", "onnxruntime", "pydantic"}
    assert "export" in result.stdout


def test_demo(cli, tmp_path):
    result = cli("demo", tmp_path)
    assert result.status == 0
    assert all(text in result.out for text in ("untrained", "Parity passed", "->", "times"))
    assert cli("inspect", tmp_path / "bundle").status == 0


def test_demo_leaves_other_files_alone(cli, tmp_path):
    checkpoint(tmp_path / "checkpoint")
    result = cli("demo", tmp_path)
    assert result.status == 2 and "another folder" in result.err


def test_export_then_inspect(cli, small, tmp_path):
    result = cli("export", small.source, "-o", tmp_path / "b", "--max-length", 64, "--json")
    assert json.loads(result.out)["verification"]["status"] == "passed"
    assert json.loads(cli("inspect", tmp_path / "b", "--json").out)["options"]["max_length"] == 64
    assert "before blocks 0, 1" in cli("inspect", tmp_path / "b").out


def test_verify_exits_1_on_a_difference(cli, small, tmp_path):
    bundle = copy_of(small.bundle, tmp_path)
    assert cli("verify", bundle, "--source", small.source).status == 0
    rope_offset(bundle)
    result = cli("verify", bundle, "--source", small.source)
    assert result.status == 1 and "position 16" in result.out
    report = json.loads(cli("verify", bundle, "--source", small.source, "--json").out)
    assert report["passed"] is False and report["first_divergence"]["position"] == 16


def test_generate_prints_what_python_returns(cli, small):
    model = ed.load(small.bundle)
    (ids,) = model.generate([[5, 6]], 12, top_p=0.9, seed=4)
    options = ["--max-new-tokens", 12, "--top-p", 0.9, "--seed", 4]
    for spelling in "5,6", "[5, 6]", " 5 6,":
        result = cli("generate", small.bundle, "--ids", spelling, *options)
        assert result.out == ",".join(map(str, ids)) + "\n"
    assert "Backend: " in result.err
    assert cli("generate", small.bundle, "--prompt", "AC", *options).out == model.decode(ids) + "\n"
    assert (
        json.loads(cli("generate", small.bundle, "--ids", "5,6", *options, "--json").out)["ids"]
        == ids
    )


def test_generate_has_every_control(cli, small, tmp_path):
    (tmp_path / "rules.py").write_text("def no_t(ids, logits):\n    logits[8] = -1e9\n")
    flags = [
        *("--prompt", "AC", "--max-new-tokens", 400, "--keep-last", 50, "--min-new-tokens", 350),
        *("--min-p", 0.05, "--seed", 1, "--logit-bias", "0=-inf,1=-inf", "--logit-bias", "5=2"),
        *("--stop", "A", "--logits-processor", f"{tmp_path}/rules.py:no_t", "--logprobs"),
    ]
    bias = {0: -math.inf, 1: -math.inf, 5: 2, 8: -1e9}
    options = {"keep_last": 50, "min_new_tokens": 350, "min_p": 0.05, "seed": 1, "stop": "A"}
    model = ed.load(small.bundle)
    expected = model.submit([5, 6], 400, logit_bias=bias, logprobs=True, **options).result()
    result = json.loads(cli("generate", small.bundle, *flags, "--json").out)
    assert (result["ids"], result["text"]) == (expected.ids, expected.text)
    assert result["finish_reason"] == "stop" and len(expected.ids) > 350
    lines = [line.split("\t") for line in cli("generate", small.bundle, *flags).out.splitlines()]
    assert [int(line[0]) for line in lines] == expected.ids
    assert [float(line[1]) for line in lines] == pytest.approx(expected.logprobs, abs=1e-5)


def test_bench_beside_pytorch(cli, small):
    sizes = ["--batch", 2, "--prompt-tokens", 20, "--new-tokens", 8, "--rounds", 1]
    result = json.loads(cli("bench", small.bundle, "--source", small.source, *sizes, "--json").out)
    assert result["peak_memory_bytes"] > 0
    assert result["speeds"]["PyTorch eager"]["difference"] < 1e-4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "--ids", "1,x"], "'x'"),
        (["generate", "--ids", "1,99"], "out of range"),
        (["generate", "--ids", ""], "empty"),
        (["generate", "--prompt", ""], "empty"),
        (["generate"], "--prompt and --ids"),
        (["generate", "--ids", "1", "--threads", "0"], "threads"),
        (["generate", "--ids", "1", "--logit-bias", "3"], "ID=BIAS"),
        (["generate", "--ids", "1", "--logits-processor", "absent.py:f"], "absent.py"),
        (["generate", "--prompt", "A\udc80"], "position 2"),
        (["generate", "--ids", "1", "--chat-variable", "a=1"], "need --chat"),
        (["verify", "--expected", "~nobody-here/e.npz"], "e.npz"),
        (["verify", "--expected", "e.npz", "--check-length", "0"], "check_length"),
        (["verify"], "--source or --expected"),
        (["verify", "--expected", "absent.npz"], "absent.npz"),
        (["bench", "--prompt-tokens", "300"], "context holds 320"),
    ],
)
def test_bad_input_exits_2(cli, small, arguments, message):
    result = cli(arguments[0], small.bundle, *arguments[1:])
    assert (result.status, result.out) == (2, "") and message in result.err


def test_a_bug_is_no_parity_failure_and_no_traceback(cli, small, monkeypatch):
    monkeypatch.setattr(ed.Model, "submit", lambda *_, **__: 1 / 0)
    result = cli("generate", small.bundle, "--ids", "1")
    assert (
        result.status == 3 and "ZeroDivisionError" in result.err and "Traceback" not in result.err
    )


def test_a_closed_pipe_is_no_parity_failure(small):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "engram_deploy", "inspect", small.bundle]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")


@pytest.mark.parametrize("library", ["typer", "pydantic", "numpy.linalg", "torch.nn"])
def test_ctrl_c_while_a_library_loads(small, tmp_path, library):
    script = (
        "import signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler);"
        f"meets = lambda event, arguments: event == 'import' and arguments[0] == {library!r};"
        "sys.addaudithook(lambda *event: meets(*event) and signal.raise_signal(signal.SIGINT));"
        "from engram_deploy.cli import main; main()"
    )
    command = [sys.executable, "-c", script, "export", small.source, "-o", tmp_path / "b"]
    result = subprocess.run(command, capture_output=True)
    assert (result.returncode, result.stderr) == (128 + signal.SIGINT, b"")
    assert not list(tmp_path.iterdir())


def test_text_cannot_drive_the_terminal(cli, tmp_path):
    checkpoint(tmp_path / "source", vocab_size=2, alphabet={"\x1b": 0, "\x9b": 1})
    ed.export(tmp_path / "source", tmp_path / "bundle", verify=False)
    (tmp_path / "c.json").write_text(json.dumps(config({"\x1b[2J": 1})))
    for result in [
        cli("generate", tmp_path / "bundle", "--prompt", "\x1b"),
        cli("generate", tmp_path / "bundle", "--prompt", "\x1b", "--json"),
        cli("inspect", tmp_path / "bundle"),
        cli("inspect", tmp_path / "\x1b[2J"),
        cli("export", tmp_path / "source", "--config", tmp_path / "c.json", "-o", tmp_path / "b"),
    ]:
        text = result.out + result.err
        assert "\\" in text and not {"\x1b", "\x9b"} & set(text)


def test_doctor(cli):
    found = json.loads(cli("doctor", "--json").out)
    assert found["backends"]["cpu"]["works"] and found["versions"]["polygraphy"]
    assert all(b["works"] or "`" in b["problem"] for b in found["backends"].values())
    assert "Backend cpu: works" in cli("doctor").out


def test_doctor_finds_clashes():
    versions = {"onnxruntime": "1.32", "onnxruntime-gpu": "1.32", "nvidia-cuda-nvrtc": "13.5.1"}
    first, second = clashes(versions, (13, 0))
    assert "pip uninstall" in first and "nvidia-cuda-nvrtc==13.0.*" in second
    assert not clashes(versions | {"onnxruntime": None}, (13, 5))
