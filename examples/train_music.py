"""Trains a small music model with Engram on made-up tunes, exports it, and samples a MIDI file.

python examples/train_music.py out/music
"""

import argparse
import json
import math
import random
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from miditok import REMI, TokenizerConfig  # type: ignore[import-untyped]
from safetensors.torch import save_model
from symusic import Note, Score, Track
from torch import Tensor
from torch.nn import functional as F

import engram_deploy as ed
from engram_deploy.checkpoints import spec_from_config
from engram_deploy.models.backbone import Transformer

CONTEXT, BATCH, HELD_OUT = 256, 16, 0.1
KEYS = ["C", "Db", "D", "Eb", "E", "F", "Gb", "G", "Ab", "A", "Bb", "B"]
MAJOR = [0, 2, 4, 5, 7, 9, 11]
# A progression lists its chords' roots as degrees of the scale, where 0 is the tonic.
PROGRESSIONS = [(0, 4, 5, 3), (0, 5, 3, 4), (0, 3, 4, 0), (5, 3, 0, 4), (1, 4, 0, 0)]
# A tick is a sixteenth note. A rhythm lists the durations that fill half a bar.
BEAT, BAR = 4, 16
RHYTHMS = [(8,), (4, 4), (6, 2), (4, 2, 2), (2, 2, 4), (3, 1, 4), (2, 2, 2, 2)]

TOKENIZER = REMI(
    TokenizerConfig(
        pitch_range=(36, 96),
        beat_res={(0, 4): BEAT},
        special_tokens=["PAD", "BOS"],
        use_velocities=False,
        use_time_signatures=False,
        use_pitchdrum_tokens=False,
    )
)
CONFIG = {
    "vocab_size": len(TOKENIZER),
    "dim": 64,
    "n_layers": 2,
    "n_heads": 4,
    "hidden_dim": 192,
    "max_seq_len": CONTEXT,
    "rope_theta": 10000.0,
    "engram": {
        "ngram_orders": [2, 3, 6],
        "n_heads_per_order": 2,
        "d_mem": 32,
        "table_size_targets": {"2": 1009, "3": 4099, "6": 4099},
        "layer_inject_ids": [1],
    },
}


def make_phrase(rng: random.Random) -> list[tuple[int, int, int]]:
    """Returns four bars of triads and melody, with each note as (time, duration, degree)."""
    notes, degree = [], 16
    for bar, root in enumerate(rng.choice(PROGRESSIONS)):
        tick = bar * BAR
        notes += [(tick, BAR, root + interval) for interval in (0, 2, 4)]
        for rhythm in rng.choices(RHYTHMS, k=2):
            for index, duration in enumerate(rhythm):
                # Each half of a bar starts on a nearby chord tone, and then moves by step.
                if index == 0:
                    tones = [d for d in range(12, 22) if (d - root) % 7 in (0, 2, 4)]
                    degree = rng.choice([d for d in tones if abs(d - degree) <= 3])
                else:
                    degree = min(max(degree + rng.choice((-1, 1)), 12), 21)
                notes.append((tick, duration, degree))
                tick += duration
    return notes


def make_tune(rng: random.Random) -> list[int]:
    """Returns the ids of a tune in a random major key, in which two phrases repeat."""
    tonic, phrases = 43 + rng.randrange(12), {name: make_phrase(rng) for name in "AB"}
    notes = []
    for index, name in enumerate(rng.choice(["AABA", "ABAB", "AABB"])):
        for tick, duration, degree in phrases[name]:
            pitch = tonic + 12 * (degree // 7) + MAJOR[degree % 7]
            notes.append(Note(index * 4 * BAR + tick, duration, pitch, 80))
    score = Score(BEAT)
    score.tracks.append(Track(notes=notes))  # type: ignore[attr-defined]
    return [TOKENIZER["BOS_None"], *TOKENIZER.encode(score)[0].ids]


def cross_entropy(model: Transformer, rows: Tensor) -> Tensor:
    return F.cross_entropy(model(rows[:, :-1]).mT, rows[:, 1:])


def train(ids: Tensor, steps: int) -> Transformer:
    torch.manual_seed(0)
    model = Transformer(spec_from_config(CONFIG))
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps)
    windows = ids.unfold(0, CONTEXT + 1, 1)
    for step in range(1, steps + 1):
        loss = cross_entropy(model, windows[torch.randint(len(windows), (BATCH,))])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 50 == 0:
            print(f"step {step} of {steps}: loss {loss.item():.3f}", flush=True)
    return model.eval().requires_grad_(False)


def scale_bias(key: str) -> dict[int, float]:
    """Returns a logit bias that bans every pitch outside the key's major scale."""
    return {
        token_id: -math.inf
        for token_id in TOKENIZER.token_ids_of_type("Pitch")
        if (int(TOKENIZER[token_id].removeprefix("Pitch_")) - KEYS.index(key)) % 12 not in MAJOR
    }


def grammar() -> Callable[[list[int], np.ndarray], None]:
    """Returns a logits processor that leaves only the tokens that REMI allows next."""
    types = [TOKENIZER.token_id_type(token_id) for token_id in range(len(TOKENIZER))]
    banned = {
        previous: ~np.isin(types, list(following - {"PAD"}))
        for previous, following in TOKENIZER.tokens_types_graph.items()
    }
    positions = TOKENIZER.token_ids_of_type("Position")

    def process(ids: list[int], logits: np.ndarray) -> None:
        logits[banned[types[ids[-1]]]] = -math.inf
        # The graph knows only types, so it would let time run backwards within a bar.
        last = next(i for i in reversed(ids) if types[i] in ("Bar", "Position"))
        if types[last] == "Position":
            logits[positions[: positions.index(last) + 1]] = -math.inf

    return process


def main(folder: Path, steps: int, tunes: int, tokens: int, key: str) -> list[int]:
    if folder.exists() and any(folder.iterdir()):
        raise ed.InputError(f"{folder} is not empty. Choose a new folder.")
    if min(steps, tokens) < 1 or tunes * HELD_OUT < 2:
        raise ed.InputError(f"Ask for at least 1 step, 1 token and {2 / HELD_OUT:.0f} tunes.")
    rng, split = random.Random(0), tunes - int(tunes * HELD_OUT)
    corpus = [torch.tensor(make_tune(rng)) for _ in range(tunes)]
    model = train(torch.cat(corpus[:split]), steps)
    held_out = torch.cat(corpus[split:]).unfold(0, CONTEXT + 1, CONTEXT)
    total = sum(cross_entropy(model, rows).item() * len(rows) for rows in held_out.split(BATCH))
    loss, chance = total / len(held_out), math.log(len(TOKENIZER))
    print(f"Held-out loss: {loss:.3f} nats a token. A uniform guess has {chance:.3f}.")

    source, bundle, midi = folder / "checkpoint", folder / "bundle", folder / "sample.mid"
    source.mkdir(parents=True)
    (source / "config.json").write_text(json.dumps(CONFIG, indent=2))
    save_model(model, str(source / "model.safetensors"))
    print(ed.export(source, bundle).manifest.verification)

    prompt = [TOKENIZER["BOS_None"], TOKENIZER["Bar_None"]]
    with ed.load(bundle) as deployed:
        start = time.perf_counter()
        (ids,) = deployed.generate(
            [prompt],
            tokens,
            temperature=0.9,
            seed=0,
            logit_bias=scale_bias(key),
            logits_processor=grammar(),
            keep_last=CONTEXT // 2,
        )
        speed = len(ids) / (time.perf_counter() - start)
    score = TOKENIZER.decode([prompt + ids])
    score.dump_midi(midi)
    print(f"Sampled {len(ids):,} tokens, {speed:,.0f} a second, with a context of {CONTEXT}.")
    print(f"Wrote {score.note_num():,} notes in {key} major to {midi}.")
    return prompt + ids


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("out/music"))
    parser.add_argument("--steps", type=int, default=1300)
    parser.add_argument("--tunes", type=int, default=8000)
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--key", choices=KEYS, default="C")
    try:
        main(**vars(parser.parse_args()))
    except ed.EngramDeployError as error:
        sys.exit(f"error: {error}")
