"""Tails: small graphs that follow the model's on a GPU, so that only results leave it.

A tail reads one output of the model as `values`. An input that has the name of one of the model's
is the same buffer, and an output `next_x` becomes the input `x` of the next step.
"""

from typing import Literal, get_args

from engram_deploy.bundle.ports import INPUT_IDS, PAST_LENGTHS, RECENT_IDS, Ports, port

TailName = Literal["pool", "pick", "greedy", "draw"]
TAIL_FILES: dict[TailName, str] = {name: f"tail.{name}.onnx" for name in get_args(TailName)}

VALUES, RESULT, NEXT = "values", "result", "next_"
WEIGHTS, PICKS = "weights", "picks"
CHOSEN, LOGPROBS, UNIFORMS = "chosen", "logprobs", "uniforms"
BIASED_IDS, BIAS = "biased_ids", "bias"
COLDNESS, TOP_K, TOP_P, MIN_P = "coldness", "top_k", "top_p", "min_p"

RUN_STEPS = 16  # the most decode steps for one wait
MAX_LISTED = 1024  # the most ids of a row that a tail sorts, biases, or picks at one position


def pool_ports(width: int) -> Ports:
    """Each row's weighted sum over its positions."""
    values = port(VALUES, "float32", "batch", "wanted", width)
    return Ports(
        inputs=(values, port(WEIGHTS, "float32", "batch", 1, "wanted")),
        outputs=(port(RESULT, "float32", "batch", 1, width),),
    )


def pick_ports(vocab_size: int) -> Ports:
    """Some log-probabilities. A pick is `position * vocab_size + id`."""
    values = port(VALUES, "float32", "batch", "wanted", vocab_size)
    return Ports(
        inputs=(values, port(PICKS, "int64", "batch", "picked")),
        outputs=(port(RESULT, "float32", "batch", "picked"),),
    )


def choice_ports(vocab_size: int, recent: int, draws: bool) -> Ports:
    """Each row's next token, and the inputs of the step after it.

    A step adds its token to the end of `chosen` and of `logprobs`, and takes the first of
    `uniforms`. A log-probability that is not finite marks a token that the host must choose.
    """
    carried = [
        port(INPUT_IDS, "int64", "batch", 1),
        port(PAST_LENGTHS, "int64", "batch"),
        *[port(RECENT_IDS, "int64", "batch", recent)] * (recent > 0),
        port(CHOSEN, "int64", "batch", RUN_STEPS),
        port(LOGPROBS, "float32", "batch", RUN_STEPS),
        *[port(UNIFORMS, "float32", "batch", RUN_STEPS)] * draws,
    ]
    fixed = [
        port(VALUES, "float32", "batch", 1, vocab_size),
        port(BIASED_IDS, "int64", "batch", "biased"),
        port(BIAS, "float32", "batch", "biased"),
        *[port(name, "float32", "batch", 1) for name in (COLDNESS, TOP_K, TOP_P, MIN_P)] * draws,
    ]
    # Only the model and the shift of the recent ids read the last token.
    unread = () if recent else (INPUT_IDS,)
    return Ports(
        inputs=tuple(p for p in (*carried, *fixed) if p.name not in unread),
        outputs=tuple(p.model_copy(update={"name": NEXT + p.name}) for p in carried),
    )
