"""Published folders, from export to each job, against transformers run on one record at a time."""

import csv
import io
import json
import os
import shutil
import tracemalloc
import warnings
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import engram_deploy as ed
from tests.encoder_models import CONTEXT, MASK, TOKENS, edit_config, ids_of, save_bert, save_masked
from tests.genomics.genomes import GENOME, VCF_HEADER, reverse_complement, write_fasta
from tests.hooked_models import DIM, modern_bert
from tests.small_models import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:The model has no token", "ignore:.* records ")
ROOM = CONTEXT - 2
LABELS = ["promoter", "=enhancer", "neither"]


def exported(folder, module, **options):
    ed.export(folder / "source", folder / "bundle", **options)
    model = ed.load(folder / "bundle", "cpu", threads=1)
    return SimpleNamespace(
        source=folder / "source", bundle=folder / "bundle", module=module, model=model
    )


@pytest.fixture(scope="module")
def masked(tmp_path_factory):
    folder, module = tmp_path_factory.mktemp("masked"), modern_bert(layers=3, context=CONTEXT)
    save_masked(folder / "source", module)
    return exported(folder, module.eval().requires_grad_(False), trust_remote_code=True)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder, names = tmp_path_factory.mktemp("classifier"), dict(enumerate(LABELS))
    return exported(
        folder, save_bert(folder / "source", "BertForSequenceClassification", id2label=names)
    )


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tagger")
    return exported(folder, save_bert(folder / "source", "BertForTokenClassification"))


def table(result):
    assert result.status == 0, result.err
    return list(csv.DictReader(io.StringIO(result.out), delimiter="\t"))


def hidden_states(module, letters):
    return module(input_ids=ids_of(letters), output_hidden_states=True).hidden_states[-1][0]


def masked_logits(module, letters, position):
    ids = ids_of(letters)
    ids[0, position + 1] = MASK
    return module(input_ids=ids).logits[0, position + 1]


def test_own_code_runs_only_when_trusted(cli, masked, tmp_path, monkeypatch):
    monkeypatch.delenv("OWN_CODE_RAN")
    source = shutil.copytree(masked.source, tmp_path / "source")
    with (source / "own.py").open("a") as file:  # or Python would not import it again
        file.write("# changed\n")
    commands = [
        ["verify", masked.bundle, "--source", source],
        ["bench", masked.bundle, "--source", source, "--rounds", 1],
    ]
    for command in ["export", source, "-o", tmp_path / "b"], *commands:
        result = cli(*command)
        assert result.status == 2 and "--trust-remote-code" in result.err
    assert "OWN_CODE_RAN" not in os.environ and not (tmp_path / "b").exists()
    genome = write_fasta(tmp_path / "g.fa", GENOME)
    verified = cli(*commands[0], "--trust-remote-code", "--fasta", genome)
    assert verified.status == 0 and "your sample" in verified.out and "OWN_CODE_RAN" in os.environ
    speeds = json.loads(cli(*commands[1], "--trust-remote-code", "--json").out)["speeds"]
    assert speeds["PyTorch eager"]["difference"] < 1e-3


def test_weights_that_transformers_would_drop_or_make_up_are_refused(masked, classifier, tmp_path):
    plain = shutil.copytree(masked.source, tmp_path / "plain")
    edit_config(plain, architectures=["ModernBertForMaskedLM"], auto_map={})
    with pytest.raises(ed.CheckpointError, match=r"no place: memories\.0"):
        ed.export(plain, tmp_path / "b")
    headless = shutil.copytree(classifier.source, tmp_path / "headless")
    weights = load_file(headless / "model.safetensors")
    del weights["classifier.weight"]
    save_file(weights, headless / "model.safetensors", {"format": "pt"})
    with pytest.raises(ed.CheckpointError, match=r"lacks weights.*classifier\.weight"):
        ed.export(headless, tmp_path / "b")


def test_verify_notices_other_labels_and_fetches_no_kernel(classifier, tmp_path):
    source = shutil.copytree(classifier.source, tmp_path / "source")
    kernel = dict.fromkeys(["attn_implementation", "_attn_implementation_internal"], "some/kernel")
    edit_config(source, id2label=dict(enumerate(LABELS[::-1])), label2id=None, **kernel)
    report = ed.verify(classifier.bundle, source, backend="cpu")
    assert report.problems == ["The bundle and the source differ in the labels."]
    assert not report.first_divergence


@settings(max_examples=15)
@given(st.lists(st.text("ACGTacgN", max_size=12), min_size=1, max_size=6))
def test_each_record_is_embedded_as_it_is_alone(masked, sequences):
    records = {f"r{i}": letters for i, letters in enumerate([*sequences, "ACGT" * 5])}
    path = write_fasta(masked.source.parent / "records.fa", records)
    means, firsts = (list(ed.embed(masked.model, path, pooling=p)) for p in ("mean", "cls"))
    assert [item.id for item in means] == list(records)
    for letters, mean, first in zip(records.values(), means, firsts, strict=True):
        if not letters:
            assert np.isnan(mean.embedding).all() and mean.embedding.shape == (DIM,)
            continue
        states = hidden_states(masked.module, letters)
        assert_close(mean.embedding, states[1:-1].mean(0))
        assert_close(first.embedding, states[0])


def test_embed_writes_npz_and_parquet_and_averages_long_records(cli, masked, tmp_path):
    long = GENOME["chr1"][: ROOM + 10]
    path = write_fasta(tmp_path / "r.fa", {"long": long, "gène": "ACNNT"})
    parts = [hidden_states(masked.module, part)[1:-1] for part in (long[:ROOM], long[ROOM:])]
    with warnings.catch_warnings(action="default"):
        result = cli("embed", masked.bundle, path, "-o", tmp_path / "e.npz")
    assert "1 records did not fit" in result.err and "2 of 109 letters" in result.err
    saved = np.load(tmp_path / "e.npz")
    assert saved["ids"].tolist() == ["long", "gène"]
    assert_close(saved["embeddings"][0], torch.cat(parts).mean(0))
    assert cli("embed", masked.bundle, path, "-o", tmp_path / "e.parquet").status == 0
    columns = pyarrow.parquet.read_table(tmp_path / "e.parquet").to_pydict()
    assert columns == {"id": ["long", "gène"], "embedding": saved["embeddings"].tolist()}
    before = (tmp_path / "e.npz").read_bytes()
    for name, options, message in ("e.npz", ["--strict"], "position 3"), ("e.csv", [], ".parquet"):
        result = cli("embed", masked.bundle, path, "-o", tmp_path / name, *options)
        assert result.status == 2 and message in result.err
    assert (tmp_path / "e.npz").read_bytes() == before


def test_memory_does_not_grow_with_the_records(classifier, tmp_path, monkeypatch):
    monkeypatch.setattr("engram_deploy.genomics.windows.MAX_REMEMBERED_NAMES", 10)
    peaks = []
    for count in 2800, 5600:
        path = write_fasta(
            tmp_path / "r.fa", {f"r{i}": GENOME["chr1"][:ROOM] for i in range(count)}
        )
        tracemalloc.start()
        assert sum(1 for _ in ed.predict(classifier.model, path)) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]


def test_predict_labels_each_record(cli, classifier, tmp_path):
    records = {"a": "ACGTTGCA", "none": "", "b": "TTN", "c": "GGGGACGT"}
    rows = table(cli("predict", classifier.bundle, write_fasta(tmp_path / "r.fa", records)))
    columns = ["promoter", "'=enhancer", "neither"]
    assert list(rows[0]) == ["id", "label", *columns]
    assert [*rows.pop(1).values()] == ["none", "", "", "", ""]
    for row in rows:
        expected = classifier.module(ids_of(records[row["id"]])).logits[0].softmax(-1)
        assert_close([float(row[name]) for name in columns], expected)
        assert row["label"] == columns[expected.argmax()]


def test_predict_labels_each_token_once_where_it_sees_most(tagger, tmp_path):
    letters = GENOME["chr1"][:30]
    results = list(
        ed.predict(tagger.model, write_fasta(tmp_path / "r.fa", {"a": letters}), window=18)
    )
    assert [(r.start, r.end) for r in results] == [(i, i + 1) for i in range(30)]
    for position, start in (0, 0), (11, 0), (12, 8), (19, 8), (20, 16), (29, 16):
        logits = tagger.module(ids_of(letters[start : start + 16])).logits[0, position - start + 1]
        assert_close(list(results[position].probabilities.values()), logits.softmax(-1))


def test_a_job_that_has_no_meaning_is_refused(cli, masked, classifier, small, tmp_path):
    path = write_fasta(tmp_path / "r.fa", GENOME)
    for arguments, message in [
        (["predict", masked.bundle, path], "not a classifier"),
        (["predict", small.bundle, path], "not a classifier"),
        (["score", classifier.bundle, path], "Use `predict`"),
        (["variants", classifier.bundle, path, "--reference", path], "Use `predict`"),
        (
            ["embed", small.bundle, path, "-o", tmp_path / "e.npz", "--pooling", "cls"],
            "mean pooling",
        ),
        (["score", masked.bundle, path, "--text", path], "exactly one"),
    ]:
        result = cli(*arguments)
        assert result.status == 2 and message in result.err and not result.out


def test_pseudo_log_likelihood_masks_each_known_token(cli, masked, tmp_path):
    letters = GENOME["chr1"][:20] + "N" + GENOME["chr1"][20:45]
    expected = sum(
        masked_logits(masked.module, letters, i).log_softmax(-1)[TOKENS.index(letter)]
        for i, letter in enumerate(letters)
        if letter != "N"
    )
    path = write_fasta(tmp_path / "r.fa", {"a": letters, "none": ""})
    first, second = table(cli("score", masked.bundle, path))
    assert_close(float(first["log_likelihood"]), expected, 1e-3)
    assert (first["length"], first["scored"], second["log_likelihood"]) == ("46", "45", "")
    (tmp_path / "a.txt").write_text(letters)
    (text,) = ed.score(masked.model, text=tmp_path / "a.txt")
    assert_close(text.perplexity, np.exp(-float(expected) / 45), 1e-3)
    spans = []
    list(ed.score(masked.model, path, window=11, per_token=lambda _, s, __: spans.extend(s[:, 0])))
    assert spans == [i for i in range(46) if i != 20]


@pytest.mark.parametrize("window", [1, 40, 61])
def test_variants_are_logit_differences_on_both_strands(masked, tmp_path, window, monkeypatch):
    contig, lines, expected = GENOME["chr1"], [], []
    for position in 200, 0, 7, 299, 150:
        start = max(0, position - window // 2)
        bases, at = contig[start : position - window // 2 + window], position - start
        alts = [base for base in "ACGT" if base != contig[position]]
        lines.append(f"chr1\t{position + 1}\t.\t{contig[position]}\t{','.join(alts)}\t.\t.\t.\n")
        forward = masked_logits(masked.module, bases, at)[5:9]
        backward = masked_logits(masked.module, reverse_complement(bases), len(bases) - 1 - at)
        logits = dict(zip("ACGT", (forward + backward[5:9].flip(0)) / 2, strict=True))
        expected += [logits[alt] - logits[contig[position]] for alt in alts]
    lines.append(f"chr1\t9\t.\t{contig[8]}\t{contig[8]}T,<DEL>,*\t.\t.\t.\n")
    (vcf := tmp_path / "v.vcf").write_text(VCF_HEADER + "".join(lines))
    rows, run = [], masked.model.run_rows
    monkeypatch.setattr(masked.model, "run_rows", lambda own, r: rows.extend(own) or run(own, r))
    with warnings.catch_warnings(action="ignore"):
        results = list(
            ed.variants(masked.model, vcf, write_fasta(tmp_path / "g.fa", GENOME), window=window)
        )
    assert_close([result.score for result in results[:15]], expected)
    assert len(rows) == 10  # one pass for each site and strand
    assert [(r.score, r.reason.split()[-1]) for r in results[15:]] == [
        (None, "deletion"),
        *[(None, "bases")] * 2,
    ]
