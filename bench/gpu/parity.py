"""Every mode gives the numbers of one process, and so does a job that loses a rank."""

from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

import torch
from contest import Failed, Missing

from .machine import Checks, Machine, Metrics, events_of, read_lines
from .models import gpt2, llama
from .reference import STEPS, Reference, make_reference

MODELS = {"gpt2": gpt2(4, 4, 64, 32), "llama": llama(4, 8, 64, 32)}


@dataclass(frozen=True)
class Limits:
    loss: float
    grad_norm: float
    """As a fraction of the norm."""


FP32, FP16, BF16 = Limits(1e-4, 1e-3), Limits(0.002, 0.01), Limits(0.02, 0.05)
MODES = [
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
    ("gpt2", 2, "--sharding=auto", FP32),
    ("llama", 2, "--sharding=auto --memory=8GiB", FP32),
    ("gpt2", 2, "--sharding=ddp --wire=bf16", BF16),
    ("llama", 4, "--shard-group=2 --wire=int8", BF16),
    ("llama", 2, "--precision=bf16", BF16),
    ("gpt2", 2, "--precision=fp16", FP16),
    ("gpt2", 1, "--tf32", FP16),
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


def flags_for(expected: Reference, *flags: str, steps: int = STEPS) -> list[str]:
    """In microbatches, and in fp32 unless the flags say otherwise."""
    exact = [] if any("--precision" in flag for flag in flags) else ["--precision=fp32"]
    return [*expected.flags, f"--steps={steps}", "--micro-batch=2", *exact, *flags]


def first_checks(machine: Machine, text: Path) -> Checks:
    """What a new user meets first."""

    def nvrtc() -> str:
        if torch.version.cuda is None:
            raise Missing("this PyTorch is not for CUDA")
        facts = machine.call("--versions", program="stretto-rank")
        version = facts.partition("NVRTC=")[2].partition("\n")[0]
        if version in ("", "none"):
            raise Failed("a rank cannot load it, so attention would have to do without cuDNN")
        return f"version {version}"

    def defaults() -> str:
        expected = reference(machine, "llama", text)
        run = machine.train(machine.gpus or 1, [*expected.flags, f"--steps={STEPS}"])
        limits = BF16 if machine.has_bf16 else FP32
        return compare(read_lines(run / "metrics.jsonl"), expected.metrics, limits)

    def package() -> str:
        expected, out = reference(machine, "llama", text), machine.new_folder() / "metrics.jsonl"
        arguments = map(str, [machine.device, expected.folder, text, out])
        machine.call(*machine.python(2, "gpu.wrapped_rank"), *arguments)
        return compare(read_lines(out), expected.metrics, FP32)

    return {
        "start: NVRTC compiles a kernel in a rank's process": nvrtc,
        "parity: llama with default settings": defaults,
        "parity: gpt2 -n 2": partial(check_mode, machine, text, "gpt2", 2, "", FP32),
        "parity: llama -n 2 in the Python package, beside torch.distributed": package,
    }


def check_mode(
    machine: Machine, text: Path, model: str, ranks: int, flags: str, limits: Limits
) -> str:
    expected = reference(machine, model, text)
    run = machine.train(ranks, flags_for(expected, *flags.split()))
    return compare(read_lines(run / "metrics.jsonl"), expected.metrics, limits)


def mode_checks(machine: Machine, text: Path) -> Checks:
    def axes(*names: str) -> str:
        if "context" in names and not find_spec("transformers"):
            raise Missing("transformers is not installed")
        machine.call(*machine.python(2, "gpu.axes_rank"), machine.device, *names)
        return "weights within 1e-5"

    modes: Checks = {
        "parity: {} -n {} {}".format(*mode): partial(check_mode, machine, text, *mode)
        for mode in MODES
    }
    return modes | {
        f"parity: {' and '.join(names)} ranks in the Python package": partial(axes, *names)
        for names in [("tensor", "expert"), ("pipeline", "context")]
    }


def recovery_checks(machine: Machine, text: Path) -> Checks:
    def resume() -> str:
        expected = reference(machine, "gpt2", text)
        run = machine.train(2, flags_for(expected, "--checkpoint-every=3", steps=3))
        # With no precision named, the stored one must hold.
        machine.train(1, [*expected.flags, f"--steps={STEPS}", "--resume"], run)
        if "restore" not in events_of(run):
            raise Failed("it began anew")
        return compare(read_lines(run / "metrics.jsonl"), expected.metrics, FP32)

    def kill() -> str:
        """Dropout is on, so this compares with Stretto's own run on one rank."""
        flags = flags_for(reference(machine, "gpt2", text), "--dropout=0.1")
        unbroken = read_lines(machine.train(1, flags) / "metrics.jsonl")
        flags += ["--recompute", "--snapshot-every=1", "--fault=kill:rank=1,step=5"]
        run = machine.train(2, flags)
        events = events_of(run)
        if events.count("restart") != 1 or "restore" not in events:
            raise Failed(f"it did not restart once, from a snapshot: {', '.join(events)}")
        return compare(read_lines(run / "metrics.jsonl"), unbroken, FP32)

    return {
        "recovery: gpt2 saved on 2 ranks at step 3, and resumed on 1": resume,
        "recovery: gpt2 -n 2 --dropout=0.1 --recompute, with rank 1 killed at step 5": kill,
    }
