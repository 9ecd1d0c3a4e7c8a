"""A contest: one measure, taken of each contestant in turn for several rounds, and its targets.

A machine's speed drifts, so two contestants are only ever compared within a round. A ratio is the
median of the rounds' ratios.
"""

import statistics
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Any

# Entering sets a contestant up, and gives a function that takes one measurement.
Entry = Callable[[], AbstractContextManager[Callable[[], float]]]


class Missing(Exception):
    """This machine lacks something that a contestant needs."""


class Failed(Exception):
    """A contestant broke down."""


@dataclass(frozen=True)
class Target:
    """The figure of `ours`, divided by that of `peer` if there is one, is within the bounds."""

    ours: str
    peer: str | None
    at_most: float | None = None
    at_least: float | None = None


@dataclass(frozen=True)
class Contest:
    title: str
    unit: str
    entries: dict[str, Entry]
    targets: list[Target]
    rounds: int
    settings: str


@dataclass
class Outcome:
    samples: dict[str, list[float]] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)

    def ratios(self, ours: str, peer: str | None) -> list[float]:
        if peer is None:
            return self.samples[ours]
        return [a / b for a, b in zip(self.samples[ours], self.samples[peer], strict=True)]


def hold(contest: Contest, names: Iterable[str], rounds: int) -> Outcome:
    outcome = Outcome()
    with ExitStack() as stack:
        turns = {}
        for name in names:
            try:
                turns[name] = stack.enter_context(contest.entries[name]())
                outcome.samples[name] = []
            except Missing as lack:
                outcome.missing[name] = str(lack)
            except Failed as failure:
                outcome.failed[name] = str(failure)
        for number in range(rounds):
            for name in list(outcome.samples)[:: -1 if number % 2 else 1]:
                try:
                    outcome.samples[name].append(turns[name]())
                except Failed as failure:
                    outcome.failed[name] = str(failure)
                    del outcome.samples[name]
    return outcome


def summary(values: list[float]) -> dict[str, Any]:
    return {"median": statistics.median(values), "least": min(values), "most": max(values)}


def judged(target: Target, outcome: Outcome) -> dict[str, Any]:
    ratio = summary(outcome.ratios(target.ours, target.peer))
    holds = (target.at_least or 0) <= ratio["median"] <= (target.at_most or float("inf"))
    return vars(target) | {"ratio": ratio, "holds": holds}


def result_of(contest: Contest, outcome: Outcome) -> dict[str, Any]:
    """What is printed, and what `--json` writes."""
    samples = outcome.samples
    return {
        "title": contest.title,
        "unit": contest.unit,
        "settings": contest.settings,
        "figures": {name: summary(each) | {"samples": each} for name, each in samples.items()},
        "missing": outcome.missing,
        "failed": outcome.failed,
        "targets": [
            judged(each, outcome)
            for each in contest.targets
            if {each.ours, each.peer} <= {*samples, None}
        ],
    }
