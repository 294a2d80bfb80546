import csv
import gzip
import io
import json
import re
import subprocess
import sys
import tracemalloc
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, processors

import engram_deploy as ed
from tests import tokenizer_kinds
from tests.conftest import ALPHABET
from tests.small_models import assert_close, checkpoint, logits_of

CLEAN = ">one first record\nACGTNACGTA\nCCGT\n>two\nG\n>none\n>three\nTTGACA\n"


def bgzip(text):
    """One block of a bgzip file."""
    body = gzip.compress(text.encode())[10:]
    header = bytes.fromhex("1f8b08040000000000ff060042430200")
    return header + (len(body) + 17).to_bytes(2, "little") + body


def true_values(reference, ids, window):
    """Token by token, each from the start of the first window that holds it."""
    values, stride = [], window // 2
    for position in range(1, len(ids)):
        start = next(s for s in range(0, position, stride) if position < s + window)
        logits = torch.tensor(logits_of(reference, [ids[start:position]]))
        values.append(float(logits[0, -1].log_softmax(-1)[ids[position]]))
    return np.array(values)


@given(st.lists(st.text("ACGTN", max_size=30), min_size=1, max_size=4), st.integers(2, 12))
def test_every_base_is_scored_once_as_pytorch_does(model, exported, sequences, window):
    path = exported.source.parent / "random.fa"
    path.write_text("".join(f">r{i}\n{s[:7]}\n{s[7:]}\n" for i, s in enumerate(sequences)))
    seen = {f"r{i}": [] for i in range(len(sequences))}
    scores = ed.score(
        model, path, window=window, per_token=lambda n, s, v: seen[n].extend(np.c_[s, v])
    )
    for (name, rows), letters, result in zip(seen.items(), sequences, list(scores), strict=True):
        expected = true_values(exported.reference, [ALPHABET[c] for c in letters], window)
        assert (result.id, result.length) == (name, len(letters))
        assert result.scored == len(expected)
        total = pytest.approx(expected.sum(), abs=1e-3) if len(expected) else None
        assert result.log_likelihood == total
        starts = np.arange(1, len(letters))
        assert_close(np.reshape(rows, (-1, 3)), np.c_[starts, starts + 1, expected], 1e-3)


@pytest.fixture
def run(cli, small, tmp_path):
    def scored(content, *options, name="input.txt"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return cli("score", small.bundle, tmp_path / name, *options)

    return scored


def test_the_table_json_and_bedgraph_agree(run, tmp_path):
    result = run(CLEAN, "-o", tmp_path / "out.tsv", "--bedgraph", tmp_path / "out.bg")
    assert (result.status, result.out) == (0, "")
    header, *rows = [line.split("\t") for line in (tmp_path / "out.tsv").read_text().splitlines()]
    assert header == ["id", "length", "log_likelihood", "scored"]
    assert [row[2:] for row in rows[1:3]] == [["", "0"]] * 2
    assert [row[:2] for row in rows] == [["one", "14"], ["two", "1"], ["none", "0"], ["three", "6"]]
    track = [line.split("\t") for line in (tmp_path / "out.bg").read_text().splitlines()]
    assert [line[:3] for line in track[-5:]] == [["three", str(i), str(i + 1)] for i in range(1, 6)]
    assert sum(float(line[3]) for line in track[:13]) == pytest.approx(float(rows[0][2]), abs=1e-4)
    listed = json.loads(run(CLEAN, "--json").out)
    values = [entry["log_likelihood"] for entry in listed]
    assert ["" if value is None else f"{value:.6f}" for value in values] == [row[2] for row in rows]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.lower(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(">", "\ufeff>"),
        "\n" + CLEAN.replace("\n", " \t\n\n"),
        CLEAN.replace("ACG", " ACG ").replace(">", "> ").rstrip(),
        CLEAN.replace("first", "x" * 10_000).replace("CCGT", "CC" + " " * 10_000 + "GT"),
        CLEAN.replace("first", "première").encode("cp1252"),
        gzip.compress(CLEAN[:20].encode()) + gzip.compress(CLEAN[20:].encode()),
        bgzip(CLEAN[:30]) + bgzip(CLEAN[30:]) + bgzip(""),
    ],
    ids=range(10),
)
def test_files_as_people_save_them(run, content):
    assert run(content).out == run(CLEAN, name="plain.gz").out != ""


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("CCGT", "CC7T"), "Record 'one', position 13: '7' is not in"),
        (">protein\nMKVLLIDEQHPSWFYGA\n", "kind of sequence"),
        (bgzip(CLEAN[:30]) + bgzip(CLEAN[30:]), "bgzip file that was cut short"),
        (CLEAN.replace("CCGT\n", "CCGT"), "Record 'one', position 15: '>'"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        (CLEAN.encode("utf-16-le"), "UTF-8"),
        (">é\nA".encode("cp1252"), "UTF-8"),
        ("ACGT\n", "should be a header"),
        ("@read\nACGT\n+\nIIII\n", "should be a header"),
        (">a\nA\n>\nA\n", "line 3: the header has no name"),
        (">" + "x" * 2_000_000, "the header is over"),
        ("\n", "empty"),
        (gzip.compress(CLEAN.encode())[:-9], "Cannot read"),
    ],
    ids=range(13),
)
def test_bad_files_are_explained_and_keep_earlier_results(run, tmp_path, content, message):
    (tmp_path / "out.tsv").write_text("earlier")
    result = run(content, "-o", tmp_path / "out.tsv")
    assert result.status == 2 and message in result.err
    assert (tmp_path / "out.tsv").read_text() == "earlier" and len(list(tmp_path.iterdir())) == 2


def test_an_input_is_never_overwritten(run, small, tmp_path):
    for path in tmp_path / "input.txt", small.bundle / "model.onnx":
        before = path.read_bytes() if path.exists() else CLEAN.encode()
        assert run(CLEAN, "--bedgraph", path).status == 2 and path.read_bytes() == before


def test_names_stay_text(run):
    names = ["=1+1", "@SUM(A1)", "-2", '"=3"', "a\x1b[2J", "plain"]
    result = run("".join(f">{name}\nAC\n" for name in names))
    cells = [row[0] for row in csv.reader(io.StringIO(result.out), delimiter="\t")]
    assert cells[1:] == ["'=1+1", "'@SUM(A1)", "'-2", '\'"=3"', "a\\x1b[2J", "plain"]


def test_memory_does_not_grow_with_a_record(small, tmp_path):
    model, peaks = ed.load(small.bundle, "cpu", threads=1), []
    for size in 20_000, 80_000:
        (tmp_path / "long.fa").write_text(">long\n" + "ACGT" * size)
        tracemalloc.start()
        assert next(ed.score(model, tmp_path / "long.fa", window=256)).length == 4 * size
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


@pytest.mark.parametrize("unknown", ["<?>", None])
def test_a_tokenizer_gives_the_ids_and_hides_no_letter(cli, tmp_path, unknown):
    reference = checkpoint(tmp_path / "source")
    vocabulary = {token: i for i, token in enumerate(["<s>", "<?>", *"ACGT", "AC"])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("A", "C")], unk_token=unknown))
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    tokenizer.save(str(tmp_path / "source/tokenizer.json"))
    ed.export(tmp_path / "source", tmp_path / "b", verify=False)
    (tmp_path / "x.fa").write_text(">x\nga\nCT\n")
    result = cli("score", tmp_path / "b", tmp_path / "x.fa", "--bedgraph", tmp_path / "x.bg")
    expected = true_values(reference, [0, 4, 6, 5], 320)
    assert_close(
        np.loadtxt(io.StringIO(result.out), skiprows=1, usecols=(1, 2)), [4, sum(expected)]
    )
    track = np.loadtxt(tmp_path / "x.bg", usecols=(1, 2, 3))
    assert_close(track, np.c_[[0, 1, 3], [1, 3, 4], expected / [1, 2, 1]])
    (tmp_path / "x.fa").write_text(">x\nGACNT\n")
    assert "position 4: 'N'" in cli("score", tmp_path / "b", tmp_path / "x.fa", "--strict").err


@pytest.mark.parametrize(
    ("settings", "message"),
    [({}, "no tokenizer or alphabet"), ({"engram": {"conv_causal": False}}, "non-causal")],
)
def test_models_that_cannot_score_say_why(cli, tmp_path, settings, message):
    checkpoint(tmp_path / "source", **settings)
    ed.export(tmp_path / "source", tmp_path / "b", verify=False)
    assert message in cli("score", tmp_path / "b", tmp_path / "any.fa").err


@pytest.fixture(scope="module", params=["alphabet", "codons", "spaced codons", "merges"])
def without_n(request, tmp_path_factory):
    """A model with no id for N, its PyTorch source, and the ids of a stretch of ACGT."""
    folder = tmp_path_factory.mktemp("without-n")
    if request.param == "alphabet":
        reference = checkpoint(folder, alphabet=dict(zip("ACGT", range(4), strict=True)))
        return (
            deployed(folder),
            reference,
            lambda text: (list(map("ACGT".index, text)), len(text) - 1),
        )
    tokenizer = tokenizer_kinds.KINDS[request.param]()
    reference = checkpoint(folder, vocab_size=70)
    tokenizer.save(str(folder / "tokenizer.json"))

    def ids_and_scored(text):
        if request.param == "merges":  # its start token lets every letter be scored
            return tokenizer.encode(text).ids[:-1], len(text)
        codons = re.findall("...", text)
        return list(map(tokenizer.token_to_id, codons)), 3 * len(codons) - 3

    return deployed(folder), reference, ids_and_scored


def deployed(source):
    return ed.load(ed.export(source, source / "bundle", verify=False).path, "cpu", threads=1)


@given(st.lists(st.text("ACGTacgt", max_size=14), max_size=4), st.sampled_from(["N", "nnn", "NR-"]))
def test_each_stretch_between_gaps_is_scored_from_empty_state(without_n, stretches, gap):
    model, reference, ids_and_scored = without_n
    stretches = ["ACGTTGACGTTGACGTTG", *stretches]
    path, spans = model.bundle.path.parent / "gaps.fa", []
    path.write_text(f">x\n{gap.join(stretches)}{gap}\n")
    with pytest.warns(UserWarning, match="Left out"):
        (result,) = ed.score(model, path, window=8, per_token=lambda n, s, v: spans.extend(s))
    parts = [ids_and_scored(text.upper()) for text in stretches if text]
    expected = sum(true_values(reference, ids, 8).sum() for ids, _ in parts)
    assert result.log_likelihood == pytest.approx(expected, abs=1e-3)
    assert result.scored == sum(max(0, count) for _, count in parts)
    assert result.length == len(letters := path.read_text().split()[1])
    assert set("".join(letters[start:end] for start, end in spans).upper()) <= set("ACGT")


def test_n_is_never_too_much_unless_it_is_all(without_n, tmp_path):
    (tmp_path / "y.fa").write_text(">gap\nNNNN\n>y\n" + "N" * 40_000 + "ACGTTG\n")
    with pytest.warns(UserWarning, match="Left out 40,004 of 40,010 letters"):
        gap, chromosome = ed.score(without_n[0], tmp_path / "y.fa")
    assert (gap.log_likelihood, gap.scored) == (None, 0) and chromosome.log_likelihood < 0
    for content, message in (">gap\nNNNN\n", "none of this"), (">p\nMKVLACG\n" * 9999, "kind of"):
        (tmp_path / "y.fa").write_text(content)
        with pytest.raises(ed.InputError, match=message):
            next(ed.score(without_n[0], tmp_path / "y.fa"))


def test_prose_is_not_scored_without_its_spaces(tmp_path):
    checkpoint(tmp_path, vocab_size=300)
    tokenizer_kinds.KINDS["bytes"]().save(str(tmp_path / "tokenizer.json"))
    model, path = deployed(tmp_path), tmp_path / "x.fa"
    path.write_text(">x\na cat\nsat on the mat\n")
    with pytest.raises(ed.InputError, match="looks like prose"):
        list(ed.score(model, path))
    path.write_text(">spaced\nACGTA CGTAC\n>plain\nACGTACGTAC\n")
    with warnings.catch_warnings(action="error"):
        spaced, plain = ed.score(model, path)
    assert spaced.log_likelihood == plain.log_likelihood


def test_repeated_names_are_reported(run):
    result = run(CLEAN + ">two again\nACGT\n")
    assert "Names are repeated" in result.err and "'two'" in result.err
    assert (result.status, result.out.count("two")) == (0, 2) and "repeated" not in run(CLEAN).err


@pytest.mark.parametrize("cut", [False, True])
def test_standard_input(run, small, cut):
    command = [sys.executable, "-m", "engram_deploy", "score", small.bundle, "-"]
    content = bgzip(CLEAN) + (b"" if cut else bgzip(""))
    result = subprocess.run(command, input=content, capture_output=True)
    if cut:
        assert result.returncode == 2 and b"cut short" in result.stderr
    else:
        assert result.stdout.decode() == run(CLEAN).out


def test_a_killed_run_leaves_nothing(small, tmp_path):
    command = [sys.executable, "-m", "engram_deploy", "score", small.bundle, "-"]
    command += ["-o", tmp_path / "out.tsv", "--bedgraph", tmp_path / "out.bg"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert any(b"Scoring" in line for line in process.stderr)
        process.kill()
    assert not list(tmp_path.iterdir())


def test_an_output_keeps_its_permissions(run, tmp_path):
    (tmp_path / "out.tsv").touch(0o600)
    assert run(CLEAN, "-o", tmp_path / "out.tsv").status == 0
    assert (tmp_path / "out.tsv").stat().st_mode & 0o777 == 0o600
