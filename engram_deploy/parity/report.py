"""The result of a verification."""

from dataclasses import dataclass, field
from typing import Self

from pydantic import Field, computed_field

from engram_deploy.models.spec import Frozen
from engram_deploy.parity.cases import Case
from engram_deploy.parity.references import Reference
from engram_deploy.parity.tolerances import EXACT, Tolerance


class Divergence(Frozen):
    case: str
    output: str
    row: int | None = None
    position: int | None = None
    detail: str

    def __str__(self) -> str:
        place = "" if self.row is None else f" at row {self.row}, position {self.position}"
        return f"case '{self.case}', {self.output}{place}: {self.detail}"


class CaseResult(Frozen):
    """The figures are None for a case that gave no logits to compare."""

    name: str
    positions: int
    max_error: float | None = None  # absolute
    kl: float | None = None  # mean KL(source || bundle) over positions, in nats
    top1_agreement: float | None = None
    divergence: Divergence | None = None

    def labelled(self, label: str) -> Self:
        name = f"{label}: {self.name}"
        divergence = self.divergence and self.divergence.model_copy(update={"case": name})
        return self.model_copy(update={"name": name, "divergence": divergence})


class Budget(Frozen):
    """What rounding may cost against the unrounded source."""

    max_kl: float = Field(ge=0, allow_inf_nan=False)  # mean, in nats
    min_top1: float = Field(ge=0, le=1)


class Loss(Frozen):
    """What a bundle's rounding costs, against the unrounded source."""

    sample: str
    positions: int
    max_error: float
    kl: float
    top1_agreement: float | None  # None for an output that is not a choice among classes
    gain: float  # in nats a token: what the source knows, over a guess that ignores the context
    budget: Budget

    @property
    def within_budget(self) -> bool:
        agrees = self.top1_agreement is None or self.top1_agreement >= self.budget.min_top1
        return agrees and self.kl <= self.budget.max_kl

    def __str__(self) -> str:
        top1 = ""
        if self.top1_agreement is not None:
            top1 = (
                f"and keeps {self.top1_agreement:.2%} of top-1 predictions "
                f"(budget {self.budget.min_top1:.0%}) "
            )
        return (
            f"Rounding costs KL {self.kl:.1e} (budget {self.budget.max_kl:.1e}; the model gains "
            f"{self.gain:.1e} from context) {top1}over {self.positions:,} positions of "
            f"{self.sample}."
        ) + ("" if self.within_budget else " Round less, or accept it with --max-kl or --min-top1.")


class HashCheck(Frozen):
    """The source's loss on the sample, in nats a token, with its own hash and with others."""

    tokens: int
    loss: float
    scrambled_loss: float
    confirmed: bool  # its own constants do better by more than chance

    def __str__(self) -> str:
        figures = (
            f"Over {self.tokens:,} tokens of your sample, the loss is {self.loss:.4f} with the "
            f"config's hash and {self.scrambled_loss:.4f} with a scrambled one."
        )
        doubt = (
            " That is no clear gain: if it was trained on this sample, `seed` is probably wrong."
        )
        return figures + ("" if self.confirmed else doubt)


class Report(Frozen):
    """For a bundle that rounds, `cases` look for faults and the three figures are `loss`'s."""

    backend: str
    reference: str  # what the bundle was compared with
    length: int  # of the longest row that was run
    max_length: int  # the bundle's context
    rows: int  # the most that were run together
    tolerance: Tolerance  # of the run on the backend
    problems: list[str]  # faults that belong to no case, such as a changed file
    cases: list[CaseResult]
    loss: Loss | None = None
    hash_check: HashCheck | None = None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        faultless = bool(self.cases) and not self.problems and self.first_divergence is None
        return faultless and (self.loss is None or self.loss.within_budget)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def first_divergence(self) -> Divergence | None:
        return next((case.divergence for case in self.cases if case.divergence), None)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def max_error(self) -> float | None:
        errors = (case.max_error for case in self.cases if case.max_error is not None)
        return self.loss.max_error if self.loss else max(errors, default=None)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def kl(self) -> float | None:
        return self.loss.kl if self.loss else self._mean([case.kl for case in self.cases])

    @computed_field  # type: ignore[prop-decorator]
    @property
    def top1_agreement(self) -> float | None:
        if self.loss:
            return self.loss.top1_agreement
        return self._mean([case.top1_agreement for case in self.cases])

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        length = f"{self.length:,} of the context's {self.max_length:,} tokens"
        if self.length == self.max_length:
            length = f"the whole context of {self.length:,} tokens"
        parts = [
            f"Parity {'passed' if self.passed else 'FAILED'} on {self.backend}, against "
            f"{self.reference}. Checked: {length}, and batches of up to {self.rows}."
        ]
        if self.loss:
            parts.append(str(self.loss))
        elif self.max_error is not None:
            positions = sum(case.positions for case in self.cases)
            figures = f"Max error {self.max_error:.1e}"
            if self.kl is not None:
                figures += f", KL {self.kl:.1e}, top-1 agreement {self.top1_agreement:.2%}"
            parts.append(f"{figures} over {positions:,} positions.")
        if self.first_divergence:
            parts.append(f"First divergence: {self.first_divergence}.")
        return " ".join(parts + self.problems + [str(self.hash_check)] * bool(self.hash_check))

    def _mean(self, values: list[float | None]) -> float | None:
        known = [(v, c.positions) for v, c in zip(values, self.cases, strict=True) if v is not None]
        return sum(v * n for v, n in known) / sum(n for _, n in known) if known else None


@dataclass
class Findings:
    """A report in the making."""

    reference: Reference  # what `--save` records
    reference_name: str
    inputs: list[Case]
    tolerance: Tolerance = EXACT
    problems: list[str] = field(default_factory=list)
    cases: list[CaseResult] = field(default_factory=list)
    loss: Loss | None = None
    hash_check: HashCheck | None = None

    def case_to_replay(self) -> Case:
        failed = {result.name.rpartition(": ")[2] for result in self.cases if result.divergence}
        return next((case for case in self.inputs if case.name in failed), self.inputs[0])

    def report(self, backend: str, max_length: int, rows_at_once: int) -> Report:
        together = (
            sum(map(bool, feed))
            for case in self.inputs
            for feed in case.feeds or [[1] * len(case.rows)]
        )
        return Report(
            backend=backend,
            reference=self.reference_name,
            length=max(len(ids) for case in self.inputs for ids in case.rows),
            max_length=max_length,
            rows=min(rows_at_once, max(together)),
            tolerance=self.tolerance,
            problems=list(dict.fromkeys(self.problems)),
            cases=self.cases,
            loss=self.loss,
            hash_check=self.hash_check,
        )
