"""Compares the memory that `stretto plan` expects with the peak of real `stretto train` runs.

    ./dev exec python bench/plan_memory.py [WORD...]

It prints a Markdown table, and fails if a figure is off by more than 15%. With words, it runs only
the cases that have all of them. It needs 12 GB of memory, and 2 GB of temporary disk.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
STRETTO = str(ROOT / "build/bin/stretto")
TOLERANCE = 0.15

# 94M parameters, whose head is not tied.
LLAMA = {
    "model_type": "llama",
    "vocab_size": 16000,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 8,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
}
SHORT = "--seq-len 32 --global-batch 4 --micro-batch 1"
LONG = "--seq-len 256 --global-batch 4"
CASES = [
    ("gpt2", f"-n 1 --sharding ddp {SHORT}"),
    ("gpt2", f"-n 2 --sharding zero1 {SHORT}"),
    ("gpt2", f"-n 4 --sharding zero2 {SHORT}"),
    ("gpt2", f"-n 4 --sharding fsdp {SHORT}"),
    ("gpt2", f"-n 2 --sharding ddp --tensor 2 {SHORT}"),
    ("gpt2", f"-n 2 --sharding ddp --pipeline 2 --schedule interleaved {SHORT}"),
    ("gpt2", f"-n 2 --sharding fsdp {LONG} --micro-batch 2"),
    ("gpt2", f"-n 2 --sharding fsdp {LONG} --micro-batch 2 --recompute"),
    ("llama", f"-n 4 --sharding fsdp {SHORT}"),
    ("llama", f"-n 4 --sharding fsdp --shard-group 2 {SHORT}"),
    ("llama", f"-n 2 --sharding zero1 --precision bf16 {LONG} --micro-batch 2"),
    ("llama", f"-n 2 --sharding ddp --pipeline 2 --schedule gpipe {LONG} --micro-batch 1"),
    ("llama", f"-n 4 --sharding ddp --pipeline 4 --schedule zero-bubble {LONG} --micro-batch 1"),
    ("llama", f"-n 2 --sharding ddp --tensor 2 --sequence-parallel {LONG} --micro-batch 4"),
    ("llama", f"-n 8 --sharding fsdp --pipeline 2 --tensor 2 {LONG} --micro-batch 1"),
    ("llama", f"-n 4 --sharding zero2 --pipeline 2 --recompute {LONG} --micro-batch 1"),
    ("gpt2-medium", f"-n 2 --sharding fsdp --precision bf16 {SHORT}"),
]


def call(*arguments: str) -> str:
    return subprocess.run([STRETTO, *arguments], check=True, stdout=subprocess.PIPE).stdout.decode()


def expected(flags: list[str]) -> float:
    # What a flag leaves open, the plan would choose, while `train` takes its default.
    defaults = {"--pipeline": "1", "--tensor": "1", "--schedule": "1f1b"}
    fixed = [f"{flag}={value}" for flag, value in defaults.items() if flag not in flags]
    fixed += [f"--no-{f}" for f in ("recompute", "sequence-parallel") if f"--{f}" not in flags]
    layout: dict[str, Any] = json.loads(call("plan", *flags, *fixed, "--json"))["layouts"][0]
    return float(layout["training_bytes"])


def measured(flags: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        data = ROOT / "LICENSE"
        brief = ["--steps=2", "--checkpoint-every=never", "--save-dtype=bf16"]
        call("train", *flags, *brief, f"--data={data}", f"--out={folder}/run")
        last = Path(folder, "run/metrics.jsonl").read_text().splitlines()[-1]
    return float(json.loads(last)["peak_rss_bytes"])


def main() -> int:
    worst = 0.0
    print(
        "| model | flags | planned, MB | measured, MB | off by |\n| --- | --- | --- | --- | --- |"
    )
    with tempfile.TemporaryDirectory() as llama:
        Path(llama, "config.json").write_text(json.dumps(LLAMA))
        for model, words in CASES:
            if not set(sys.argv[1:]) <= {model, *words.split()}:
                continue
            flags = [
                "--model",
                llama if model == "llama" else model,
                "--device=cpu",
                *words.split(),
            ]
            plan, peak = expected(flags), measured(flags)
            error = plan / peak - 1
            worst = max(worst, abs(error))
            row = f"{model} | `{words}` | {plan / 1e6:.0f} | {peak / 1e6:.0f} | {error:+.0%}"
            print(f"| {row} |", flush=True)
    return 0 if worst <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
