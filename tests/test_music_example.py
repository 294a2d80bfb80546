"""Runs the music example with a model too little trained to keep any rule by itself."""

import runpy
from pathlib import Path

from symusic import Score

import engram_deploy as ed

SCRIPT = Path(__file__).parent.parent / "examples/train_music.py"
D_MAJOR = {2, 4, 6, 7, 9, 11, 1}


def test_the_sample_keeps_its_constraints_past_the_context(tmp_path, capsys):
    example = runpy.run_path(str(SCRIPT))
    ids = example["main"](tmp_path, steps=2, tunes=20, tokens=600, key="D")
    assert "Parity passed" in capsys.readouterr().out
    with ed.load(tmp_path / "bundle", threads=1) as model:
        assert len(ids[2:]) == 600 > 2 * model.max_length

    # MidiTok counts the tokens of a wrong type, and the positions that do not move forward.
    tokenizer = example["TOKENIZER"]
    assert tokenizer.tokens_errors([ids]) == [0]

    (track,) = Score(tmp_path / "sample.mid").tracks
    durations = tokenizer.token_ids_of_type("Duration")
    assert len(track.notes) == sum(token_id in durations for token_id in ids) > 100
    assert {note.pitch % 12 for note in track.notes} == D_MAJOR
