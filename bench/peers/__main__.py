"""One rank of a peer. Start it as torchrun would: `torchrun ... -m peers fsdp2 ...`.

It takes the flags of `stretto train` that they share, and the last rank writes OUT/metrics.jsonl.
"""

import argparse
import json
import os
import resource
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import distributed

from . import hugging_face, libraries, pytorch, split_models, wrapped
from .gpt import Gpt
from .llama import Llama
from .models import load_model
from .recipe import Setup, Trainer, batch_of, restore, save

# These also take Llama, bf16 and torch.compile.
SHARDED: dict[str, Callable[[Gpt | Llama, Setup], Trainer]] = {
    "fsdp2": pytorch.fsdp2,
    "fsdp2-kept": partial(pytorch.fsdp2, keeps=True),
    "python-fsdp": wrapped.python_fsdp,
    "python-clip": partial(wrapped.python_fsdp, clips_itself=True),
}
PEERS: dict[str, Callable[[Gpt, Setup], Trainer]] = {
    "floor": pytorch.floor,
    "torch-ddp": pytorch.torch_ddp,
    "pipelining": pytorch.pipelining,
    "pipelining-zero-bubble": partial(pytorch.pipelining, splits_backward=True),
    "dtensor": pytorch.dtensor,
    "fairscale-sdp": libraries.fairscale_sdp,
    **{f"deepspeed-zero{n}": partial(libraries.deepspeed, stage=n) for n in (1, 2, 3)},
}
PRECISIONS = {"fp32": None, "bf16": torch.bfloat16}


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "peer", choices=[*SHARDED, *PEERS, *hugging_face.PEERS, *split_models.PEERS]
    )
    parser.add_argument("--model", type=Path, required=True, help="a folder with a config.json")
    for name in ("--data", "--out"):
        parser.add_argument(name, type=Path, required=True)
    for name in ("--steps", "--seq-len", "--global-batch"):
        parser.add_argument(name, type=int, required=True)
    parser.add_argument("--micro-batch", type=int)
    parser.add_argument("--no-shuffle", action="store_true", help="as it always is")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--backend", help="of torch.distributed (nccl or gloo)")
    parser.add_argument("--precision", choices=PRECISIONS, default="fp32")
    parser.add_argument("--compile", metavar="BACKEND", help="compile each layer, and the loss")
    parser.add_argument("--restartable", action="store_true", help="go on after a failure")
    return parser.parse_args()


def join(kind: str, backend: str | None) -> torch.device:
    device = torch.device(kind)
    if kind == "cuda":
        device = torch.device(kind, int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    distributed.init_process_group(backend or ("nccl" if kind == "cuda" else "gloo"))
    return device


def is_last_rank() -> bool:
    return int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1


def report(folder: Path, line: dict[str, float]) -> None:
    if is_last_rank():
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        with (folder / "metrics.jsonl").open("a") as metrics:
            print(json.dumps(line | {"peak_rss_bytes": peak}), file=metrics)


def main() -> None:
    flags = parse_flags()
    torch.set_num_threads(flags.threads)
    text = torch.frombuffer(bytearray(flags.data.read_bytes()), dtype=torch.uint8)
    samples = text.unfold(0, flags.seq_len + 1, flags.seq_len)
    flags.out.mkdir(parents=True, exist_ok=True)
    for module in hugging_face, split_models:
        if flags.peer in module.PEERS:
            return module.train(flags, samples[:, :-1].long(), partial(report, flags.out))  # type: ignore[no-any-return]
    if flags.peer.startswith("python-"):
        import stretto  # noqa: F401  Before a GPU is in use, as at the top of a user's script.
    device = join(flags.device, flags.backend)
    torch.manual_seed(0)
    compute_type = PRECISIONS[flags.precision]
    setup = Setup(device, flags.global_batch, flags.micro_batch, compute_type, flags.compile)
    with device:
        model = load_model(flags.model)
    if flags.peer in SHARDED:
        trainer = SHARDED[flags.peer](model, setup)
    elif isinstance(model, Llama) or setup.compute_type or setup.backend:
        raise SystemExit(f"only {' and '.join(SHARDED)} take Llama, bf16 or --compile")
    else:
        trainer = PEERS[flags.peer](model, setup)
    saved = flags.out / "state.pt"
    done = restore(trainer.state, saved) if flags.restartable else 0

    for step in range(done + 1, flags.steps + 1):
        start = time.perf_counter()
        rows = batch_of(step, flags.global_batch, len(samples))
        # Reading the loss waits for the device, and so for the whole step.
        loss = trainer.step(samples[rows].to(device, torch.long)).item()
        line = {"step": step, "step_seconds": time.perf_counter() - start}
        losses = torch.empty(distributed.get_world_size(), device=device)
        distributed.all_gather_into_tensor(losses, losses.new_tensor([loss]))
        line["loss"] = losses.nanmean().item()  # Only a pipeline's last stage has one.
        if device.type == "cuda":
            line["peak_gpu_bytes"] = trainer.peak_gpu_bytes()
        report(flags.out, line)
        if flags.restartable and is_last_rank():
            save(trainer.state, step, saved)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
