"""Every mode gives the numbers of one process, and so does a job that loses a rank."""

from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from contest import Failed

from .machine import Checks, Machine, Metrics, read_lines
from .models import gpt2, llama
from .reference import Reference, make_reference

MODELS = {"gpt2": gpt2(4, 4, 64, 32), "llama": llama(4, 8, 64, 32)}


@dataclass(frozen=True)
class Limits:
    loss: float
    grad_norm: float
    """As a fraction of the norm."""


FP32, FP16, BF16 = Limits(1e-4, 1e-3), Limits(0.002, 0.01), Limits(0.02, 0.05)
MODES = [
    ("gpt2", 1, "", FP32),
    ("gpt2", 2, "--sharding=ddp", FP32),
    ("llama", 2, "--sharding=zero1", FP32),
    ("gpt2", 2, "--sharding=zero2", FP32),
    ("llama", 3, "--sharding=fsdp --recompute", FP32),
    ("gpt2", 4, "--shard-group=2", FP32),
    ("llama", 2, "--pipeline=2 --schedule=gpipe", FP32),
    ("gpt2", 4, "--pipeline=2 --schedule=1f1b", FP32),
    ("llama", 2, "--pipeline=2 --schedule=interleaved", FP32),
    ("gpt2", 2, "--tensor=2", FP32),
    ("llama", 4, "--pipeline=2 --schedule=zero-bubble --tensor=2 --sequence-parallel", FP32),
    ("gpt2", 2, "--offload", FP32),
    ("llama", 2, "--precision=bf16", BF16),
    ("gpt2", 2, "--precision=fp16", FP16),
]


def compare(found: Metrics, expected: Metrics, limits: Limits) -> str:
    if (steps := [each["step"] for each in found]) != [each["step"] for each in expected]:
        raise Failed(f"it logged the steps {steps}")
    if any(each[key] is None for each in found for key in ("loss", "grad_norm")):
        raise Failed("a loss or a gradient norm is not finite")
    pairs = list(zip(found, expected, strict=True))
    loss = max(abs(ours["loss"] - theirs["loss"]) for ours, theirs in pairs)
    norm = max(abs(ours["grad_norm"] / theirs["grad_norm"] - 1) for ours, theirs in pairs)
    finding = f"loss off by {loss:.1e}, gradient norm by {norm:.1e}"
    if loss > limits.loss or norm > limits.grad_norm:
        raise Failed(f"{finding}; the limits are {limits.loss} and {limits.grad_norm}")
    return finding


@cache
def reference(machine: Machine, model: str, text: Path) -> Reference:
    return make_reference(MODELS[model], machine.new_folder() / model, text)


def parity_checks(machine: Machine, text: Path) -> Checks:
    def check(model: str, ranks: int, flags: str, limits: Limits) -> str:
        expected = reference(machine, model, text)
        run = machine.train(ranks, expected.flags + flags.split())
        return compare(read_lines(run / "metrics.jsonl"), expected.metrics, limits)

    return {"{} -n {} {}".format(*mode).strip(): partial(check, *mode) for mode in MODES}


def recovery_checks(machine: Machine, text: Path) -> Checks:
    """Dropout is on, so these compare with Stretto's own run on one rank."""

    def train(ranks: int, *flags: str) -> Path:
        common = [*reference(machine, "gpt2", text).flags, "--dropout=0.1"]
        return machine.train(ranks, [*common, *flags])

    @cache
    def unbroken() -> Metrics:
        return read_lines(train(1) / "metrics.jsonl")

    def check() -> str:
        run = train(2, "--recompute", "--snapshot-every=1", "--fault=kill:rank=1,step=5")
        events = [str(each["event"]) for each in read_lines(run / "events.jsonl")]
        if events.count("restart") != 1 or "restore" not in events:
            raise Failed(f"it did not restart once, from a snapshot: {', '.join(events)}")
        return compare(read_lines(run / "metrics.jsonl"), unbroken(), FP32)

    return {"gpt2 -n 2 --dropout=0.1 --recompute, with rank 1 killed at step 5": check}
