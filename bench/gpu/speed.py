"""Tokens per second and peak memory, beside PyTorch's eager FSDP2.

There is one rank for each GPU, since ranks that share one would time only the driver's switching.
"""

import statistics
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from contest import Missing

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
    "GPT-2 124M": Work(gpt2(12, 12, 768, 1024, 50257), 1024, 8, 2, 10),
    "Llama 1B": Work(llama(16, 32, 2048, 2048, 128256), 2048, 2, 22, 15),
}
ON_THE_CPU = {
    "tiny GPT-2": Work(gpt2(2, 4, 64, 32), 32, 2),
    "tiny Llama": Work(llama(2, 8, 64, 32), 32, 2),
}


def measure(machine: Machine, text: Path, work: Work, trainer: str) -> str:
    ranks = machine.gpus or 2
    if machine.gpus:
        needed = work.state_gib / ranks + work.activations_gib
        if (free := torch.cuda.get_device_properties(0).total_memory / 2**30) < needed:
            raise Missing(f"it needs about {needed:.0f} GiB on each GPU, and one has {free:.0f}")
    batch = work.rank_batch * ranks
    flags = [f"--model={write_config(work.config, machine.new_folder() / 'model')}"]
    flags += [f"--data={text}", f"--seq-len={work.seq_len}", f"--global-batch={batch}"]
    flags += [f"--device={machine.device}", "--precision=bf16"]
    launch = [*machine.launch_flags(ranks), "--max-restarts=0"]
    if trainer == "stretto":
        words = ["train", *launch, "--data-format=text", f"--micro-batch={work.rank_batch}"]
    else:
        local = ["-x", "GLOO_SOCKET_IFNAME=lo", "-x", "NCCL_SOCKET_IFNAME=lo"]
        words = ["run", *launch, *local, "--", sys.executable, "-m", "peers", trainer]
    steps = machine.first_steps(words + flags, WARM_UP_STEPS + TIMED_STEPS)[WARM_UP_STEPS:]
    seconds = statistics.median(each["step_seconds"] for each in steps)
    peak = steps[-1]["peak_gpu_bytes" if machine.gpus else "peak_rss_bytes"]
    return (
        f"{batch * work.seq_len / seconds:,.0f} tokens/s, {peak / 2**20:,.0f} MiB a rank "
        f"(bf16, -n {ranks}, {batch} x {work.seq_len} tokens a step)"
    )


def speed_checks(machine: Machine, text: Path) -> Checks:
    return {
        f"{name}, {trainer}": partial(measure, machine, text, work, trainer)
        for name, work in (ON_GPUS if machine.gpus else ON_THE_CPU).items()
        for trainer in ("stretto", "fsdp2")
    }
