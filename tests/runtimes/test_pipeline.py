"""Passes over whole rows: each row gets what PyTorch gives it alone, however they are batched."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import engram_deploy as ed
from engram_deploy.bundle.ports import HIDDEN, LOGITS, ROW_LENGTHS
from engram_deploy.models.past import Past
from engram_deploy.runtimes.backends.cpu import CpuState
from engram_deploy.runtimes.batching import LogProbabilities, Mean, Output, Row
from engram_deploy.runtimes.batching.planning import Planner
from engram_deploy.runtimes.batching.runner import PassRunner
from tests.encoder_models import letter_tokenizer
from tests.genomics.genomes import GENOME, write_fasta
from tests.hooked_models import modern_bert
from tests.like_a_gpu import like_a_gpu
from tests.small_models import assert_close, checkpoint, logits_of, random_ids
from tests.tampering import change_weight, copy_of

# Each family's shared length, and how many more ids each of its rows has.
FAMILIES = st.lists(
    st.tuples(st.integers(0, 250), st.lists(st.integers(1, 70), min_size=1, max_size=3)),
    min_size=1,
    max_size=6,
)


@pytest.fixture(scope="module", params=["cpu", "one step", "chunks"])
def runner(request, exported, model):
    limits = {"one step": {"pass_tokens": 2048}, "chunks": {"pass_tokens": 96, "pass_chunk": 32}}
    return model if request.param == "cpu" else like_a_gpu(exported.bundle, **limits[request.param])


def rows_of(families):
    rows = []
    for number, (shared, rests) in enumerate(families):
        for fork, rest in enumerate(rests):
            ids = np.r_[random_ids(shared, seed=number), random_ids(rest, seed=100 + len(rows))]
            targets = random_ids(rest, 1 + number % 3, seed=len(rows))
            rows.append(Row(ids, range(shared, shared + rest), targets, forks=fork > 0))
    return rows


@torch.no_grad()
def assert_each_is_as_alone(model, reference, rows):
    means, hidden, logprobs, logits = (
        dict(model.run_rows(rows, result))
        for result in (Mean(HIDDEN), Output(HIDDEN), LogProbabilities(), Output(LOGITS))
    )
    for index, (ids, positions, targets, _) in enumerate(rows):
        states = reference.norm(reference.hidden(torch.tensor(ids[None]), Past()))
        true = torch.tensor(logits_of(reference, [ids])[0, positions])
        # The gate is singular at 0, so a rare token is 2e-3 off in any correct export.
        assert np.median(abs(logits[index] - true.numpy())) < 1e-4
        assert_close(logits[index], true, 5e-3)
        assert_close(hidden[index], states[0, positions], 5e-3)
        assert_close(means[index], hidden[index].mean(0))
        own = torch.tensor(logits[index]).log_softmax(-1)
        assert_close(logprobs[index], own.gather(1, torch.tensor(targets)))


@settings(max_examples=12)
@given(FAMILIES)
def test_any_rows_and_forks(runner, exported, families):
    assert_each_is_as_alone(runner, exported.reference, rows_of(families))


def test_a_pass_of_one_step_keeps_no_cache_and_a_repeated_one_takes_no_memory(small, monkeypatch):
    model, rows = like_a_gpu(small.bundle), rows_of([(0, [n]) for n in (70, 64, 9, 3)])
    layouts, lay_out = [], CpuState._lay_out
    monkeypatch.setattr(CpuState, "_lay_out", lambda *a: lay_out(*a) or layouts.append(a[0]))
    assert_each_is_as_alone(model, small.reference, rows)
    buffers = layouts[-1]._buffers.values()
    assert (len(buffers), len({buffer.ctypes.data for buffer in buffers})) == (6, 3)
    count = len(layouts)
    assert_each_is_as_alone(model, small.reference, rows)
    assert len(layouts) == count


@pytest.mark.parametrize("open_model", [like_a_gpu, lambda path: ed.load(path, "cpu", 1)])
def test_an_overflow_in_padding_or_in_an_earlier_pass_spoils_no_row(tmp_path, target, open_model):
    reference = checkpoint(tmp_path / "source", tie_word_embeddings=False)
    bundle = ed.export(tmp_path / "source", tmp_path / "b", target=target, verify=False).path
    change_weight(bundle, "token_emb.weight", lambda w: np.where(np.c_[:11] == 0, np.nan, w))
    model, rows = open_model(bundle), rows_of([(0, [20]), (0, [17]), (0, [3])])
    sound = [row._replace(ids=np.maximum(row.ids, 1)) for row in rows]
    for _ in range(2):
        assert_each_is_as_alone(model, reference, sound)
        for result in Mean(HIDDEN), LogProbabilities():
            with pytest.raises(ed.BackendError, match="NaN"):
                list(model.run_rows([sound[0]._replace(ids=0 * sound[0].ids)], result))


@given(st.lists(st.integers(1, 3000), min_size=1, max_size=300), st.integers(0, 3000))
def test_a_plan_has_each_row_once_and_pads_only_where_it_may(lengths, padded_length):
    rows = [Row(np.empty(length), range(1)) for length in lengths]
    plan = list(Planner(padded_length, 500, True).plan(rows, lambda width, _: 4096 // width))
    assert sorted(i for batch in plan for (i,) in batch.families) == list(range(len(rows)))
    for batch in plan:
        own = [lengths[i] for (i,) in batch.families]
        assert len(own) <= batch.rows <= 4096 // batch.width and max(own) <= batch.width
        assert batch.width <= padded_length or set(own) == {batch.width}
        assert sum(max(own) - length for length in own) <= 500
        assert batch.width - max(own) < max(16, max(own) / 32)


def assert_jobs_agree(model, on_cpu, folder):
    contig = GENOME["chr1"]
    reads = {f"r{n}": contig[n : n + 7 * n] for n in range(20)} | {"long": GENOME["chrM"][:400]}
    fasta, genome = write_fasta(folder / "r.fa", reads), write_fasta(folder / "g.fa", GENOME)
    lines = (f"chr1 {p + 1} {contig[p : p + p % 3 + 1]} A,CT,G\n" for p in range(0, 297, 23))
    (sites := folder / "sites.txt").write_text("".join(lines))

    def results(runner):
        with pytest.warns(UserWarning):
            embeddings = [item.embedding for item in ed.embed(runner, fasta)][1:]
            scores = [(s.log_likelihood or 0) / max(s.scored, 1) for s in ed.score(runner, fasta)]
            variants = [v.score for v in ed.variants(runner, sites, genome, window=90)]
        return embeddings, scores, [score for score in variants if score is not None]

    for found, expected in zip(results(model), results(on_cpu), strict=True):
        assert len(expected) >= 9
        assert_close(found, expected, 5e-4)


def test_the_jobs_give_what_they_do_on_a_cpu(model, exported, tmp_path):
    assert_jobs_agree(like_a_gpu(exported.bundle), model, tmp_path)


def test_an_encoders_jobs_give_on_padded_rows_what_they_do_on_a_cpu(tmp_path, monkeypatch):
    ids, tokenizer = torch.tensor([[1, 2]]), letter_tokenizer()
    example = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    options = {"tokenizer": tokenizer, "target": "tensorrt", "verify": False}
    bundle = ed.export_module(modern_bert(context=160), example, tmp_path / "b", **options).path
    model, spreads, start = like_a_gpu(bundle), [], PassRunner.start

    def recording(runner, step, *others):
        spreads.append(np.ptp(step.arrays[ROW_LENGTHS]))
        return start(runner, step, *others)

    monkeypatch.setattr(PassRunner, "start", recording)
    assert_jobs_agree(model, ed.load(bundle, "cpu", 1), tmp_path)
    assert max(spreads) > 30


def test_results_come_before_a_later_fault_in_the_file(small, tmp_path):
    (path := tmp_path / "r.fa").write_text(
        "".join(f">r{n}\nACGTACGT\n" for n in range(9000)) + ">\n"
    )
    found = []
    with pytest.raises(ed.InputError, match="no name"):
        found.extend(ed.score(like_a_gpu(small.bundle), path))
    assert len(found) >= 6000


def test_a_closed_model_ends_its_pass_with_an_error(small, tmp_path):
    model = like_a_gpu(copy_of(small.bundle, tmp_path))
    results = model.run_rows(rows_of([(0, [5])]), Mean(HIDDEN))
    model.close()
    with pytest.raises(ed.InputError, match="closed"):
        next(results)
