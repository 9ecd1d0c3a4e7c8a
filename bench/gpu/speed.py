"""Tokens per second and peak memory, as users get them, beside PyTorch's FSDP2.

There is one rank for each GPU, since ranks that share one would time only the driver's switching.
"""

import os
import shutil
import statistics
import sysconfig
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from contest import Failed, Missing

from .machine import Checks, Machine
from .models import Config, gpt2, llama, write_config

WARM_UP_STEPS, TIMED_STEPS = 5, 15


@dataclass(frozen=True)
class Work:
    config: Config
    seq_len: int
    rank_batch: int
    # Estimates, so that a small GPU passes over what it cannot hold.
    state_gib: float = 0
    activations_gib: float = 0


ON_GPUS = {
    "Llama 1B": Work(llama(16, 32, 2048, 2048, 128256), 2048, 2, 22, 15),
    "GPT-2 124M": Work(gpt2(12, 12, 768, 1024, 50257), 1024, 8, 2, 10),
}
ON_THE_CPU = {
    "tiny Llama": Work(llama(2, 8, 64, 32), 32, 2),
    "tiny GPT-2": Work(gpt2(2, 4, 64, 32), 32, 2),
}

TRAIN, EAGER = "stretto train", "eager FSDP2"
PACKAGE, COMPILED = "the Python package, compiled", "compiled FSDP2"
PEERS = {EAGER: "fsdp2", PACKAGE: "python-fsdp", COMPILED: "fsdp2"}
# For each peer, which of ours it is held against, and whether that must be as fast. Each must need
# less memory.
TARGETS = {EAGER: {TRAIN: True}, COMPILED: {PACKAGE: True, TRAIN: False}}


@dataclass(frozen=True)
class Figures:
    tokens_per_second: float
    peak_bytes: float


def words_for(machine: Machine, ranks: int, trainer: str) -> list[str]:
    if trainer == TRAIN:
        # It is told neither a precision nor a microbatch, and snapshots stay on.
        return ["train", *machine.launch_flags(ranks), "--data-format=text"]
    words = [*machine.python(ranks, "peers"), PEERS[trainer]]
    words += ["--precision=bf16"] * machine.has_bf16
    if trainer == EAGER:
        return words
    has_compiler = any(map(shutil.which, [os.environ.get("CC", "gcc"), "clang"]))
    has_header = Path(sysconfig.get_path("include"), "Python.h").exists()
    if machine.gpus and not (has_compiler and has_header):
        raise Missing("torch.compile needs a C compiler, and Python's headers")
    # On the CPU the graphs are traced but not built, which would take minutes.
    return [*words, f"--compile={'inductor' if machine.gpus else 'aot_eager'}"]


def measure(machine: Machine, text: Path, work: Work, trainer: str) -> Figures:
    ranks = machine.gpus or 2
    if machine.gpus:
        needed = work.state_gib / ranks + work.activations_gib
        if (free := torch.cuda.get_device_properties(0).total_memory / 2**30) < needed:
            raise Missing(f"it needs about {needed:.0f} GiB on each GPU, and one has {free:.0f}")
    batch = work.rank_batch * ranks
    flags = [f"--model={write_config(work.config, machine.new_folder() / 'model')}"]
    flags += [f"--data={text}", f"--seq-len={work.seq_len}", f"--global-batch={batch}"]
    flags += [f"--device={machine.device}"]
    words = words_for(machine, ranks, trainer) + flags
    steps = machine.first_steps(words, WARM_UP_STEPS + TIMED_STEPS)
    first, last = steps[0]["loss"], steps[-1]["loss"]
    if None in (first, last) or not last < first:
        raise Failed(f"the loss did not fall: it went from {first} to {last}")
    seconds = statistics.median(each["step_seconds"] for each in steps[WARM_UP_STEPS:])
    peak = steps[-1]["peak_gpu_bytes" if machine.gpus else "peak_rss_bytes"]
    return Figures(batch * work.seq_len / seconds, peak)


class Race:
    """The trainers of one model. A peer's finding holds the ratios to those that ran before it."""

    def __init__(self, machine: Machine, text: Path, name: str, work: Work) -> None:
        self._machine, self._text, self._name, self._work = machine, text, name, work
        self._figures: dict[str, Figures] = {}

    def checks(self, *trainers: str) -> Checks:
        return {f"speed: {self._name}, {each}": partial(self._run, each) for each in trainers}

    def _run(self, trainer: str) -> str:
        own = self._figures[trainer] = measure(self._machine, self._text, self._work, trainer)
        lines = [f"{own.tokens_per_second:,.0f} tokens/s, {own.peak_bytes / 2**20:,.0f} MiB a rank"]
        for name, must_keep_up in TARGETS.get(trainer, {}).items():
            if ours := self._figures.get(name):
                speed = ours.tokens_per_second / own.tokens_per_second
                memory = ours.peak_bytes / own.peak_bytes
                line = f"{name}: {speed:.2f} times this speed, in {memory:.2f} times this memory"
                is_met = memory < 1 and (speed >= 1 or not must_keep_up)
                verdict = "; the target is met" if is_met else "; the target is MISSED"
                lines.append(line + verdict * (self._machine.gpus > 0))
        return "\n".join(lines)


def races(machine: Machine, text: Path) -> list[Race]:
    works = ON_GPUS if machine.gpus else ON_THE_CPU
    return [Race(machine, text, name, work) for name, work in works.items()]
