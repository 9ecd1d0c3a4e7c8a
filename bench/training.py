"""The contests in training: the time of a step, memory, and the time to launch and to recover."""

import math
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from pathlib import Path

from contest import Contest, Entry, Failed, Target
from trainers import Peer, Stretto, Work, running

Trainer = Stretto | Peer

SMALL = Work(layers=4, width=128, seq_len=64, global_batch=12)
MEDIUM = Work(layers=8, width=512, seq_len=128, global_batch=4)
MEDIUM_8 = Work(layers=8, width=512, seq_len=128, global_batch=8)
IDLE = Work(layers=1, width=64, seq_len=8, global_batch=2)
WARM_UP_STEPS = 2
COMPARED_STEPS = 4
LIBRARIES = ["fairscale-sdp", "deepspeed-zero1", "deepspeed-zero2", "deepspeed-zero3"]
SETTINGS = (
    "2 ranks of 1 thread, fp32, AdamW, clipping at 1. Stretto has its defaults, snapshots "
    "included. Peers save nothing. They have Gloo, unless they are on Stretto's back end, "
    "fused AdamW, foreach clipping, and a glibc malloc that keeps freed memory, in huge pages. "
)
DATA_PARALLEL = SETTINGS + (
    "DDP has gradient_as_bucket_view, and each layer is a unit of FSDP. fsdp2-kept reshards and "
    "reduces only once a step."
)


@dataclass
class Losses:
    """Those of a contest's first steps, which every contestant must match."""

    known: dict[int, tuple[str, float]] = field(default_factory=dict)

    def check(self, name: str, steps: list[dict[str, float]]) -> None:
        is_narrow = name in ("bf16", "int8")
        # The floor's ranks go their own ways.
        for number, step in enumerate(steps[: 1 if name == "floor" else COMPARED_STEPS], 1):
            if not is_narrow:
                self.known.setdefault(number, (name, step["loss"]))
            other, loss = self.known.get(number, (name, step["loss"]))
            if not math.isclose(step["loss"], loss, rel_tol=1e-2 if is_narrow else 1e-4):
                raise Failed(f"its loss in step {number} is {step['loss']}, and {other}'s {loss}")


@contextmanager
def stepping(
    trainer: Trainer,
    work: Work,
    steps: int,
    check: Callable[[list[dict[str, float]]], None] | None = None,
) -> Iterator[Callable[[], float]]:
    """The trainer starts once, and is paused between turns. A turn is its mean step, in ms.

    Snapshots are due by the clock, so the pauses give Stretto more of them than a run has.
    """

    def turn() -> float:
        # The step that was paused does not count.
        paused = run.last_step() + 1
        run.processes.resume()
        run.wait_for(paused + steps)
        run.processes.pause()
        if check:
            check(run.steps())
        return 1e3 * statistics.mean(each["step_seconds"] for each in run.steps()[paused:])

    with running(trainer, work) as run:
        run.wait_for(WARM_UP_STEPS)
        run.processes.pause()
        yield turn


def peak_mebibytes(trainer: Trainer, work: Work) -> float:
    with running(trainer, work) as run:
        run.wait_for(4)
        return run.steps()[3]["peak_rss_bytes"] / 2**20


@contextmanager
def weighing(trainer: Trainer) -> Iterator[Callable[[], float]]:
    idle = peak_mebibytes(trainer, IDLE)
    yield lambda: peak_mebibytes(trainer, MEDIUM) - idle


def seconds_to_launch(trainer: Trainer) -> float:
    with running(trainer, SMALL) as run:
        run.wait_for(1, poll_seconds=0.005)
        return time.monotonic() - run.start


def seconds_to_recover(trainer: Trainer, seconds_before: float = 0) -> float:
    with running(trainer, SMALL) as run:
        run.wait_for(5)
        # The kill falls anywhere between two snapshots.
        time.sleep(seconds_before + random.uniform(0, 1))
        os.kill(int(run.steps()[-1].get("pid", run.processes.members()[-1])), signal.SIGKILL)
        killed, done = time.monotonic(), 0
        # A step that was all but done is no recovery, and a restart may cut the metrics short.
        while time.monotonic() < killed + 0.1:
            done = max(done, run.last_step())
            time.sleep(0.005)
        run.wait_for(done + 1, poll_seconds=0.005)
        return time.monotonic() - killed


def seconds_to_resize(trainer: Trainer) -> float:
    """The longest time without a new step, while the job goes from 2 ranks to 3."""
    assert isinstance(trainer, Stretto)
    with tempfile.TemporaryDirectory() as folder:
        hosts = Path(folder, "hosts")
        hosts.write_text("localhost slots=2")
        flags = [f"--hostfile={hosts}", "--max-ranks=3", "--address=127.0.0.1", *trainer.flags]
        with running(Stretto(flags, ranks=0), SMALL) as run:
            run.wait_for(5)
            hosts.write_text("localhost slots=3")
            times = [time.monotonic()]
            while times[-1] < times[0] + 4:
                run.wait_for(run.last_step() + 1, poll_seconds=0.005)
                times.append(time.monotonic())
            if '"resize"' not in run.metrics.with_name("events.jsonl").read_text():
                raise Failed("it was not resized")
            return max(later - earlier for earlier, later in pairwise(times))


def step_with_a_slow_rank(trainer: Trainer) -> float:
    """In ms. Each rank has a core, and the second shares its own with a process that spins."""
    first, second = sorted(os.sched_getaffinity(0))[:2]
    with running(trainer, replace(MEDIUM, global_batch=12, micro_batch=1)) as run:
        run.wait_for(1)
        for rank, core in zip(run.processes.members()[-2:], (first, second), strict=True):
            for thread in Path(f"/proc/{rank}/task").iterdir():
                os.sched_setaffinity(int(thread.name), {core})
        # In a session of its own, as a rank is, so that the scheduler treats the two alike.
        spinner = subprocess.Popen([sys.executable, "-c", "while 1: pass"], start_new_session=True)
        try:
            os.sched_setaffinity(spinner.pid, {second})
            run.wait_for(8)
        finally:
            spinner.kill()
            spinner.wait()
        return 1e3 * statistics.median(each["step_seconds"] for each in run.steps()[4:8])


def time_in_medians(trainer: Trainer) -> float:
    """Of a run that is never paused. Its median step has no snapshot, and drifts with the rest."""
    first, last = 20, 140
    with running(trainer, MEDIUM) as run:
        run.wait_for(first, poll_seconds=0.01)
        start = time.monotonic()
        run.wait_for(last - 1, poll_seconds=0.2)
        run.wait_for(last, poll_seconds=0.01)
        mean = (time.monotonic() - start) / (last - first)
        return mean / statistics.median(each["step_seconds"] for each in run.steps()[first:])


def afresh(measure: Callable[[Trainer], float], trainer: Trainer) -> Entry:
    return lambda: nullcontext(partial(measure, trainer))


def step_contest(
    title: str,
    work: Work,
    trainers: Mapping[str, Trainer],
    targets: list[Target],
    settings: str = DATA_PARALLEL,
    rounds: int = 5,
    steps: int = 4,
) -> Contest:
    losses, work = Losses(), replace(work, is_repeatable=True)
    entries: dict[str, Entry] = {
        name: partial(stepping, trainer, work, steps, partial(losses.check, name))
        for name, trainer in trainers.items()
    }
    return Contest(title, "ms", entries, targets, rounds, settings)


def peers(*names: str) -> dict[str, Trainer]:
    """One whose name ends in -on-stretto has Stretto's back end in place of Gloo."""
    return {
        name: Peer(base, backend="stretto" if ending else "gloo")
        for name in names
        for base, ending, _ in [name.partition("-on-stretto")]
    }


def contests(flags: list[str]) -> dict[str, Contest]:
    """`flags` are added to those of `stretto train`."""

    def ours(*more: str) -> Stretto:
        return Stretto([*more, *flags])

    # Those whose ratios have the least room take their turns side by side.
    sharded: dict[str, Trainer] = peers(
        "python-clip",
        "python-fsdp",
        "fsdp2",
        "fsdp2-kept",
        "fsdp2-on-stretto",
        "fsdp2-kept-on-stretto",
        "floor",
    )
    for mode in ("fsdp", "zero2", "zero1", "ddp"):
        sharded[mode] = ours(f"--sharding={mode}")
    sharded |= peers("torch-ddp", *LIBRARIES)
    always = [Target(mode, "torch-ddp", at_most=1) for mode in ("ddp", "zero1", "zero2")]
    always.append(Target("python-fsdp", "fsdp2", at_most=1 / 1.4))
    always.append(Target("python-clip", "python-fsdp", at_most=1.03))
    always += [Target("fsdp", f"{each}-on-stretto", 0.85) for each in ("fsdp2", "fsdp2-kept")]
    transport = Target("fsdp2-on-stretto", "fsdp2", at_most=0.8)
    stretto = Stretto(flags)
    hugging_face = peers("trainer-plain-loop", "trainer-stretto", "trainer-ddp")
    of_trainers = SETTINGS + "The model is the GPT-2 of transformers, and the loop its Trainer."
    of_recovery = SETTINGS + "DDP saves every step, and torchrun checks on it every 10 ms."
    restartable = {
        "stretto": Peer("trainer-plain-loop", restartable=True, launch=("--max-restarts=1",)),
        "torchrun": Peer("trainer-plain-ddp", under_torchrun=True, restartable=True),
    }
    return {
        "small": step_contest(
            "a step of 4 layers of width 128, on 6 samples of 64 tokens per rank",
            SMALL,
            sharded,
            [Target("fsdp", "fsdp2", at_most=1 / 2), transport, *always],
            rounds=9,
            steps=15,
        ),
        "medium": step_contest(
            "a step of 8 layers of width 512, on 2 samples of 128 tokens per rank",
            MEDIUM,
            sharded | {"fsdp-avx2": ours("-xONEDNN_MAX_CPU_ISA=AVX2")},
            [Target("fsdp", "fsdp2", 1 / 1.5), Target("fsdp", "floor", 0.95), transport, *always],
            DATA_PARALLEL + " fsdp-avx2 leaves its products to MKL, as the peers do.",
        ),
        "slow-link": step_contest(
            "a step of the medium model on 4 samples per rank, over a link of 2 Gbit/s",
            replace(MEDIUM_8, link="2gbit"),
            sharded,
            [Target("fsdp", "fsdp2", 1 / 1.8), Target("fsdp", "floor", 1.15), transport, *always],
        ),
        "pipeline": step_contest(
            "a step of the medium model on 8 samples, in a pipeline of 2",
            replace(MEDIUM_8, micro_batch=1),
            peers("pipelining", "pipelining-on-stretto")
            | {name: ours("--pipeline=2", f"--schedule={name}") for name in ("1f1b", "zero-bubble")}
            | peers("pipelining-zero-bubble"),
            [
                Target("1f1b", "pipelining", at_most=0.9),
                Target("zero-bubble", "pipelining", at_most=1 / 1.1),
                Target("zero-bubble", "pipelining-zero-bubble", at_most=1 / 1.1),
            ],
            SETTINGS + "There are 8 microbatches, and pipelining runs 1F1B.",
        ),
        "tensor": step_contest(
            "a step of the medium model on 8 samples, split between 2 tensor ranks",
            MEDIUM_8,
            {"stretto": ours("--tensor=2")}
            | peers("dtensor", "dtensor-on-stretto", "fsdp2-on-stretto"),
            [Target("stretto", "dtensor", at_most=1 / 1.1)],
            SETTINGS + "DTensor splits attention and the MLP, and keeps embeddings whole.",
        ),
        "memory": Contest(
            "a rank's peak memory in 4 medium steps, above its peak with a model of 1 tiny layer",
            "MiB",
            {name: partial(weighing, sharded[name]) for name in sharded if name != "floor"},
            [Target("fsdp", "fsdp2", at_most=1 / 2), Target("python-fsdp", "fsdp2", at_most=1)],
            rounds=1,
            settings=DATA_PARALLEL,
        ),
        "trainer": step_contest(
            "a step of Trainer on the medium model, beside a plain loop under stretto.wrap",
            MEDIUM,
            hugging_face,
            [
                Target("trainer-stretto", "trainer-ddp", at_most=1),
                Target("trainer-stretto", "trainer-plain-loop", at_most=1.05),
            ],
            of_trainers,
        ),
        "trainer-memory": Contest(
            "a rank's peak memory in 4 medium steps of Trainer, above its peak with 1 tiny layer",
            "MiB",
            {name: partial(weighing, each) for name, each in hugging_face.items()},
            [Target("trainer-stretto", "trainer-ddp", at_most=0.6)],
            rounds=1,
            settings=of_trainers,
        ),
        "snapshots": Contest(
            "the wall time of 120 medium steps, in median steps, with snapshots and without",
            "times",
            {
                "on": afresh(time_in_medians, stretto),
                "off": afresh(time_in_medians, ours("--snapshot-every=off")),
            },
            [Target("on", "off", at_most=1.02)],
            rounds=3,
            settings=DATA_PARALLEL,
        ),
        "reproducible": step_contest(
            "a step of the medium model on 4 microbatches of 1 sample per rank",
            replace(MEDIUM_8, micro_batch=1),
            {"plain": stretto, "reproducible": ours("--reproducible")}
            | {"ddp": ours("--sharding=ddp")}
            | {"reproducible-ddp": ours("--sharding=ddp", "--reproducible")},
            [Target("reproducible", "plain", 1.05), Target("reproducible-ddp", "ddp", 1.05)],
        ),
        "repeats": step_contest(
            "a step of the medium model on 4 microbatches per rank, with 1 in 32 repeated or none",
            replace(MEDIUM_8, micro_batch=1),
            {
                "none": ours("--reproducible", "--repeat-every=0"),
                "1-in-32": ours("--reproducible", "--repeat-every=32"),
            },
            [Target("1-in-32", "none", at_most=1.05)],
            steps=8,
        ),
        "slow-rank": Contest(
            "a step of the medium model on 12 microbatches, with one of the ranks at half speed",
            "ms",
            {
                "even": afresh(step_with_a_slow_rank, stretto),
                "by-speed": afresh(step_with_a_slow_rank, ours("--reproducible")),
            },
            [Target("by-speed", "even", at_most=0.75)],
            rounds=3,
            settings=SETTINGS,
        ),
        "resize": Contest(
            "the small model's pause as it goes from 2 ranks to 3",
            "s",
            {"stretto": afresh(seconds_to_resize, ours("--reproducible"))},
            [Target("stretto", None, at_most=1)],
            rounds=5,
            settings=SETTINGS,
        ),
        "launch": Contest(
            "from launch to the end of the small model's step 1",
            "s",
            {
                "stretto": afresh(seconds_to_launch, stretto),
                "torchrun": afresh(seconds_to_launch, Peer("torch-ddp", under_torchrun=True)),
            },
            [Target("stretto", "torchrun", at_most=1 / 3)],
            rounds=5,
            settings=SETTINGS + "torchrun starts DDP.",
        ),
        "recovery": Contest(
            "from SIGKILL to one rank until the small model's next new step is done",
            "s",
            {
                "stretto": afresh(seconds_to_recover, stretto),
                "torchrun": afresh(seconds_to_recover, Peer("torch-ddp", True, restartable=True)),
            },
            [Target("stretto", "torchrun", at_most=1 / 3)],
            rounds=5,
            settings=of_recovery,
        ),
        "recovery-transformers": Contest(
            "the same for the GPT-2 of transformers in Python, after 15 s of training",
            "s",
            {
                name: afresh(partial(seconds_to_recover, seconds_before=15), peer)
                for name, peer in restartable.items()
            },
            [Target("stretto", "torchrun", at_most=1 / 5)],
            rounds=3,
            settings=of_recovery,
        ),
    }
