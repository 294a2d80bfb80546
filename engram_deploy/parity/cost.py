"""What a bundle's rounding costs, and what it may cost."""

from collections.abc import Callable, Sequence

import numpy as np
from pydantic import ValidationError

from engram_deploy.bundle.manifest import ExportOptions, Head
from engram_deploy.bundle.ports import LOGITS
from engram_deploy.errors import InputError, field_problems
from engram_deploy.parity.cases import at_once
from engram_deploy.parity.checks import Run, Settings, compare
from engram_deploy.parity.comparison import blocks, log_softmax
from engram_deploy.parity.report import Budget, CaseResult, Loss
from engram_deploy.parity.tolerances import ANY_FINITE

_SHARE_OF_GAIN = 0.1
_LEAST_KL = 1e-6  # so that a model that knows nothing can still be rounded
_MIN_TOP1 = 0.5


def context_gain(logits: np.ndarray, sample: Sequence[np.ndarray] = ()) -> float:
    """The nats a token by which the model beats the best guess without a context.

    That guess is the mean of its predictions, and it expects to gain their mean KL from it. An
    overfitted model gains less on a real `sample`, whose rows the `logits` are of.
    """
    targets = (
        np.concatenate([[*ids[1:], -1] for ids in sample]) if sample else np.full(len(logits), -1)
    )
    total, entropy, own = np.zeros(logits.shape[1]), 0.0, []
    for block, ids in blocks(logits, targets):
        logs = log_softmax(block)
        probabilities = np.exp(logs)
        total += probabilities.sum(0)
        entropy += _entropy(probabilities)
        own.append(logs[np.arange(len(ids)), ids])
    guess = total / len(logits)
    expected = max(0.0, _entropy(guess) - entropy / len(logits))
    gains = (np.concatenate(own) - np.log(np.maximum(guess[targets], 1e-300)))[targets >= 0]
    # A gain that chance could explain, as an untrained model's, says nothing.
    if len(gains) > 1 and gains.mean() > 2 * gains.std(ddof=1) / np.sqrt(len(gains)):
        return min(expected, float(gains.mean()))
    return expected


def budget_for(
    options: ExportOptions, max_kl: float | None, min_top1: float | None, gain: float = 0
) -> Budget:
    """The given limits, or else those given at export, or else the defaults."""
    choices = {
        "max_kl": (max_kl, options.max_kl, max(_LEAST_KL, _SHARE_OF_GAIN * gain)),
        "min_top1": (min_top1, options.min_top1, _MIN_TOP1),
    }
    try:
        return Budget(**{n: next(v for v in c if v is not None) for n, c in choices.items()})
    except ValidationError as error:
        raise InputError(f"Invalid budget: {field_problems(error)}.") from None


def loss_of(result: CaseResult, sample: str, gain: float, budget: Budget) -> Loss | None:
    """None if the bundle gave no finite logits to measure."""
    figures: Sequence[float | None] = result.max_error, result.kl, result.top1_agreement
    if any(value is None or not np.isfinite(value) for value in figures):
        return None
    measured = result.model_dump(include={"positions", "max_error", "kl", "top1_agreement"})
    return Loss(sample=sample, gain=gain, budget=budget, **measured)


def loss_for(head: Head, name: str, true: np.ndarray) -> Callable[..., Loss | None]:
    """How to measure the cost to the output `name`, whose `[entries, values]` are `true`."""
    is_distribution = name == LOGITS and head.problem == "single_label" and true.shape[1] > 1
    return _class_loss if is_distribution else _vector_loss


def _class_loss(
    true: np.ndarray, found: np.ndarray, sample: str, options: ExportOptions, settings: Settings
) -> Loss | None:
    case = at_once(sample, [np.zeros(len(true))])
    (result,) = compare(
        Run([case], [{LOGITS: true}], {}), Run([case], [{LOGITS: found}], {}), ANY_FINITE
    )
    gain = context_gain(true)
    budget = budget_for(options, settings.max_kl, settings.min_top1, gain)
    return loss_of(result, sample, gain, budget)


def _vector_loss(
    true: np.ndarray, found: np.ndarray, sample: str, options: ExportOptions, settings: Settings
) -> Loss | None:
    """Takes each value for the mean of a normal distribution, as wide as the values vary.

    The KL is then half the squared error over that variance, and knowing the input gains a half.
    """
    errors, gain = found.astype(np.float64) - true, 0.5
    variance = true.var(0, dtype=np.float64).mean() or np.square(true).mean() or 1
    if not np.isfinite(errors).all():
        return None
    return Loss(
        sample=sample,
        positions=len(true),
        max_error=np.abs(errors).max(),
        kl=gain * np.square(errors).mean() / variance,
        top1_agreement=None,
        gain=gain,
        budget=budget_for(options, settings.max_kl, settings.min_top1, gain),
    )


def _entropy(probabilities: np.ndarray) -> float:
    return float(-np.vdot(probabilities, np.log(np.maximum(probabilities, 1e-300))))
