"""Stretto against itself on more work. Each figure is a cost per unit of work, and may not rise."""

import statistics
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial

from contest import Contest, Entry, Target
from trainers import Stretto, Work, running
from training import IDLE, SMALL, seconds_to_launch, stepping

NOISE = 1.1


def per(amount: float, entry: Entry) -> Entry:
    @contextmanager
    def divided() -> Iterator[Callable[[], float]]:
        with entry() as turn:
            yield lambda: turn() / amount

    return divided


def millions_of_parameters(work: Work) -> float:
    layers = work.layers * (12 * work.width + 13)
    return (layers + 256 + work.seq_len + 2) * work.width / 1e6


@contextmanager
def launching_on(flags: list[str], data_bytes: int) -> Iterator[Callable[[], float]]:
    with tempfile.NamedTemporaryFile(suffix=".txt") as file:
        file.write(b"A voice enters. " * 4096)
        file.truncate(data_bytes)
        file.flush()
        yield partial(seconds_to_launch, Stretto([f"--data={file.name}", *flags]))


def contests(flags: list[str]) -> dict[str, Contest]:
    """`flags` are added to those of `stretto train`."""

    def steps_of(work: Work, ranks: int = 2) -> Entry:
        return partial(stepping, Stretto(["--snapshot-every=off", *flags], ranks), work, 5)

    @cache
    def long_run() -> list[dict[str, float]]:
        with running(Stretto(flags), IDLE) as run:
            run.wait_for(10_000, poll_seconds=1)
            return run.steps()

    def at_steps(figure: str, scale: float) -> dict[str, Entry]:
        @contextmanager
        def before(step: int) -> Iterator[Callable[[], float]]:
            steps = long_run()[step - 500 : step]
            yield lambda: scale * statistics.median(each[figure] for each in steps)

        return {f"step-{n}": partial(before, n) for n in (1000, 10_000)}

    def contest(title: str, unit: str, entries: dict[str, Entry], rounds: int = 3) -> Contest:
        least, *others = entries
        targets = [Target(name, least, at_most=NOISE) for name in others]
        return Contest(title, unit, entries, targets, rounds, "FSDP, on ranks of 1 thread.")

    widths = [replace(SMALL, width=width) for width in (128, 448)]
    return {
        "parameters": contest(
            "a step of 4 layers of growing width, per million parameters",
            "ms",
            {f"width-{w.width}": per(millions_of_parameters(w), steps_of(w)) for w in widths},
        ),
        "units": contest(
            "a step of tiny layers, per layer",
            "ms",
            {f"{n}-layers": per(n, steps_of(replace(IDLE, layers=n))) for n in (20, 200)},
        ),
        "ranks": contest(
            "a small step of 6 samples per rank, per rank, with all ranks on this host's cores",
            "ms",
            {
                f"{n}-ranks": per(n, steps_of(replace(SMALL, global_batch=6 * n), n))
                for n in (2, 4, 8, 16)
            },
        ),
        "data": contest(
            "from launch to the end of step 1, per 100 MB of text",
            "s",
            {f"{n}00-MB": per(n, partial(launching_on, flags, n * 10**8)) for n in (1, 10)},
        ),
        "steps": contest("a step of 1 tiny layer", "ms", at_steps("step_seconds", 1e3), rounds=1),
        "leaks": contest(
            "a rank's peak memory in that run", "MiB", at_steps("peak_rss_bytes", 2**-20), rounds=1
        ),
    }
