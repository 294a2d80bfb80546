"""Timing one model's sides in turns, comparing their results, and then profiling them."""

from benchmarks.gpu_check.plan import EAGER, Row, Subject
from benchmarks.gpu_check.report import Measurement, Report
from benchmarks.gpu_check.sides import Side
from engram_deploy.bench.timing import Rate


def race(subject: Subject, sides: list[Side], rounds: int, deadline: float, report: Report) -> None:
    timed = []
    for index, row in enumerate(subject.rows):
        rates = _rates(index, row, [s for s in sides if index in s.ready], rounds, deadline)
        judge = next((side for side in rates if side.name == EAGER), None)
        for side, rate in rates.items():
            measurement = Measurement(side.model, subject.title, row, side.name, rate)
            request = {"call": "compare", "row": index, "side": side.name}
            if judge and (answer := judge.ask(str(row), deadline, **request)):
                measurement.error = answer["value"]
            report.add(measurement)
            timed.append((side, index, measurement))
    # This comes last, since a process that was once profiled can stay slower.
    for side, index, measurement in timed:
        what = f"the profile of {measurement.row}"
        if side.name != EAGER and (answer := side.ask(what, deadline, call="profile", row=index)):
            measurement.profile = answer["value"]
            report.write()


def _rates(
    index: int, row: Row, sides: list[Side], rounds: int, deadline: float
) -> dict[Side, Rate]:
    """For the sides that finish every round."""
    rates: dict[Side, list[float]] = {side: [] for side in sides}
    for _ in range(rounds):
        for side in list(rates):
            if answer := side.ask(str(row), deadline, call="time", row=index):
                rates[side].append(row.amount[0] / answer["value"])
            else:
                del rates[side]
    return {side: Rate.of(samples) for side, samples in rates.items()}
