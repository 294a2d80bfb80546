"""Measuring what a decoder's rounding costs: on the user's sample, or on what it writes itself."""

import numpy as np

from engram_deploy.bundle.ports import LOGITS
from engram_deploy.errors import BackendError, OutOfMemoryError
from engram_deploy.parity.cases import at_once
from engram_deploy.parity.checks import Run, Settings, compare, run_bundle, run_reference
from engram_deploy.parity.cost import budget_for, context_gain, loss_of
from engram_deploy.parity.references import Reference
from engram_deploy.parity.report import Loss
from engram_deploy.parity.samples import own_rows
from engram_deploy.parity.tolerances import ANY_FINITE
from engram_deploy.runtimes import Model


def decoder_cost(
    model: Model,
    truth: Reference,
    sample: list[np.ndarray],
    actual: Run,
    settings: Settings,
    problems: list[str],
) -> Loss | None:
    """If there is a `sample`, it is the last case of `actual`. A failure is added to `problems`."""
    if sample:
        case = actual.cases[-1]
        actual = Run([case], actual.outputs[-1:], actual.failures)
    else:
        try:
            case = at_once(*own_rows(model))
        except OutOfMemoryError:
            raise
        except BackendError as error:
            problems.append(f"The rounding could not be measured. {error}")
            return None
        actual = run_bundle(model, [case], "Measuring the rounding")
    expected = run_reference(truth.outputs, [case], "Running the source")
    (result,) = compare(expected, actual, ANY_FINITE)
    gain = context_gain(expected.of(case)[LOGITS], sample)
    budget = budget_for(model.bundle.manifest.options, settings.max_kl, settings.min_top1, gain)
    if (loss := loss_of(result, case.name, gain, budget)) is None:
        problems.append(f"The rounding could not be measured: {result.divergence}.")
    return loss
