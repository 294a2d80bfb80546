"""Embeddings and predictions, against PyTorch and the genome jobs."""

import json
import threading
from contextlib import closing

import numpy as np
import openai
import pytest
import torch

import engram_deploy as ed
from tests.encoder_models import ids_of, save_bert
from tests.server.servers import NAME, serving, wait_until
from tests.small_models import assert_close

TEXTS = ["ACGTAC", "TTG", "GGATCC", "A"]


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    labels = {"id2label": {0: "exon", 1: "intron", 2: "other"}}
    module = save_bert(folder / "source", "BertForSequenceClassification", **labels)
    ed.export(folder / "source", folder / "bundle", verify=False)
    with serving(folder / "bundle") as served:
        yield served, module, folder / "bundle"


def embeddings(served, inputs, **extra):
    answer = served.client.embeddings.create(model=NAME, input=inputs, extra_body=extra)
    assert [entry.index for entry in answer.data] == list(range(len(answer.data)))
    return np.array([entry.embedding for entry in answer.data])


def test_embeddings_equal_pytorch_and_the_job(classifier, tmp_path):
    served, module, bundle = classifier
    states = [module.bert(ids_of(text)).last_hidden_state[0].numpy() for text in TEXTS]
    means = np.array([own[1:-1].mean(0) for own in states])
    assert_close(embeddings(served, TEXTS), means)
    assert_close(embeddings(served, [ids_of(text)[0].tolist() for text in TEXTS]), means)
    assert_close(embeddings(served, TEXTS[0], encoding_format="float"), means[:1])
    assert_close(embeddings(served, TEXTS, pooling="cls"), [own[0] for own in states])
    units = means / np.linalg.norm(means, axis=1, keepdims=True)
    assert_close(embeddings(served, TEXTS, normalize=True), units)
    (fasta := tmp_path / "in.fa").write_text(">a\nACNNGT\n")
    with pytest.raises(openai.BadRequestError, match="position 3"):
        embeddings(served, "ACNNGT")
    with ed.load(bundle, "cpu") as model, pytest.warns(match="unknown token"):
        (record,) = ed.embed(model, fasta)
    assert_close(embeddings(served, "ACNNGT", strict=False), [record.embedding])


def test_a_decoder_embeds_too(served, chatty):
    ids = chatty.model.encode("The cat")
    states = chatty.reference.model(torch.tensor([ids])).last_hidden_state
    assert_close(embeddings(served, "The cat"), states.mean(1))


def test_predictions_equal_pytorch(classifier):
    served, module, _ = classifier
    _, answer = served.call("/v1/predictions", {"input": TEXTS})
    for entry, text in zip(answer["data"], TEXTS, strict=True):
        expected = module(ids_of(text)).logits[0].softmax(-1)
        assert_close(list(entry["probabilities"].values()), expected)
        assert entry["label"] == module.config.id2label[int(expected.argmax())]
    assert answer["usage"]["prompt_tokens"] == sum(len(text) + 2 for text in TEXTS)
    assert served.call("/v1/embeddings", {"input": ["A", ""]})[0] == 400
    with pytest.raises(openai.BadRequestError, match="cannot generate"):
        served.complete("ACGT")


def test_a_token_classifier_labels_each_token(tmp_path):
    module = save_bert(tmp_path / "source", "BertForTokenClassification")
    ed.export(tmp_path / "source", tmp_path / "bundle", verify=False)
    with serving(tmp_path / "bundle") as served:
        tokens = served.call("/v1/predictions", {"input": "GATT"})[1]["data"][0]["tokens"]
    assert [(token["start"], token["end"]) for token in tokens] == [(i, i + 1) for i in range(4)]
    expected = module(ids_of("GATT")).logits[0, 1:-1].softmax(-1)
    assert_close([list(token["probabilities"].values()) for token in tokens], expected)


def test_requests_share_batches_take_turns_and_fail_alone(classifier, monkeypatch):
    served, rounds, opened, run_rows = classifier[0], [], threading.Event(), ed.Model.run_rows

    def recording(model, rows, output):
        rounds.append([len(row.ids) for row in rows])
        assert opened.wait(60)
        if 11 in rounds[-1]:
            raise ed.BackendError("That row failed.")
        return run_rows(model, rows, output)

    inputs = ["A", ["ACGT" * 20] * 60, "CC", "GG", "G" * 9, "TTT"]
    expected = [embeddings(served, texts) for texts in inputs]
    monkeypatch.setattr(ed.Model, "run_rows", recording)
    clients = []
    for texts in inputs:
        clients.append(served.start("/v1/embeddings", {"input": texts}))
        wait_until(lambda: rounds and served.metric("engram_requests_waiting") == len(clients) - 1)
    clients.pop().close()
    wait_until(lambda: served.metric("engram_requests_waiting") == 4)
    opened.set()
    for index, client in enumerate(clients):
        with closing(client):
            answer = json.load(client.getresponse())
        if index == 4:
            assert answer["error"]["message"] == "That row failed."
        else:
            assert_close([entry["embedding"] for entry in answer["data"]], expected[index])
    assert rounds[1][:5] == [82, 4, 4, 11, 82] and rounds[1].count(82) < 60
    assert 5 not in {length for lengths in rounds for length in lengths}
