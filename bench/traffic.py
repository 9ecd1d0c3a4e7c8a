"""The contests in sending less: automatic sharding within its budget, and narrow wires."""

import re
from dataclasses import replace
from functools import cache, partial

from contest import Contest, Failed, Target
from trainers import Stretto, Work, running
from training import (
    DATA_PARALLEL,
    MEDIUM,
    MEDIUM_8,
    Trainer,
    afresh,
    peak_mebibytes,
    peers,
    step_contest,
)

MICROBATCHES = replace(MEDIUM, global_batch=32, micro_batch=2)
SHORT_MICROBATCHES = replace(MICROBATCHES, seq_len=8)
BUDGETS = 5


def mebibytes_sent(trainer: Trainer, work: Work = SHORT_MICROBATCHES) -> float:
    first, last = 2, 5
    with running(trainer, replace(work, link="10gbit")) as run:
        assert run.link
        run.wait_for(first, poll_seconds=0.002)
        before = run.link.sent_bytes()
        run.wait_for(last, poll_seconds=0.002)
        return (run.link.sent_bytes() - before) / (last - first) / 2**20


def contests(flags: list[str]) -> dict[str, Contest]:
    """`flags` are added to those of `stretto train`."""

    def ours(*more: str) -> Stretto:
        return Stretto([*more, *flags])

    def peak_of(*more: str) -> float:
        return peak_mebibytes(ours(*more), replace(MICROBATCHES, global_batch=8))

    @cache
    def least_and_most() -> tuple[int, int]:
        """What the engine asks for, and a budget in which it takes all that it can use."""
        try:
            peak_of("--sharding=auto", f"--memory={peak_of('--recompute') - 20:.0f}MiB")
        except Failed as refusal:
            if found := re.search(r"a rank needs (\d+)MiB", str(refusal)):
                return int(found[1]), round(1.15 * peak_of("--sharding=auto"))
            raise
        raise Failed("it took a budget that is too small")

    def share_of_budget(number: int, _: Trainer) -> float:
        least, most = least_and_most()
        budget = least + (most - least) * number // (BUDGETS - 1)
        return peak_of("--sharding=auto", f"--memory={budget}MiB") / budget

    modes = {"fsdp": "--sharding=fsdp", "auto": "--sharding=auto"}
    modes |= {"bf16": "--wire=bf16", "int8": "--wire=int8"}
    rivals = ["torch-ddp", "fsdp2-kept", "fsdp2-kept-on-stretto", "fsdp2", "deepspeed-zero1"]
    budgets = {
        f"budget-{number + 1}": afresh(partial(share_of_budget, number), ours())
        for number in range(BUDGETS)
    }
    return {
        "bytes": Contest(
            "what a host sends in a medium step of 8 microbatches per rank",
            "MiB",
            {
                name: afresh(mebibytes_sent, ours("--snapshot-every=off", flag))
                for name, flag in modes.items()
            },
            [Target("auto", "fsdp", at_most=0.13), Target("int8", "fsdp", at_most=0.3)],
            rounds=1,
            settings="The kernel counts the bytes, headers included. Snapshots are off.",
        ),
        "budgets": Contest(
            "a rank's peak in 4 medium steps under auto, at budgets from the least to the most",
            "of it",
            budgets,
            [Target(name, None, at_most=1) for name in budgets],
            rounds=1,
            settings="2 ranks of 1 thread, with 2 microbatches each.",
        ),
        "microbatches": step_contest(
            "a medium step of 8 microbatches of 2 samples per rank, over a link of 500 Mbit/s",
            replace(MICROBATCHES, link="500mbit"),
            {"auto": ours(modes["auto"])} | peers("floor", *rivals),
            [Target("auto", "floor", at_most=1.1), *(Target("auto", each, 1) for each in rivals)],
            DATA_PARALLEL + " DDP and DeepSpeed reduce once a step.",
            rounds=3,
            steps=1,
        ),
        "wires": step_contest(
            "a medium step of 4 samples per rank, over a link of 500 Mbit/s",
            replace(MEDIUM_8, link="500mbit"),
            peers("floor") | {name: ours(modes[name]) for name in ("int8", "bf16", "fsdp")},
            [Target("int8", "floor", at_most=1.25)],
            rounds=3,
            steps=2,
        ),
    }
