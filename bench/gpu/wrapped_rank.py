"""One rank of the reference's training under `stretto.wrap`, beside a live torch.distributed group.

Its arguments are the device's kind, the reference's folder, the text, and the file for the metrics.
"""

import json
import sys
from pathlib import Path

import torch
from peers.gpt import mean_loss
from peers.models import build_model
from peers.recipe import CLIP, adamw
from torch import distributed

import stretto

from .reference import batches


def main() -> None:
    on_gpus = sys.argv[1] == "cuda"
    folder, text, out = map(Path, sys.argv[2:])
    # First, so that NCCL lets PyTorch's ranks share a GPU too.
    world = stretto.join(device="cuda" if on_gpus else "cpu")
    distributed.init_process_group("nccl" if on_gpus else "gloo")
    model = build_model(folder)
    model.load_state_dict(torch.load(folder / "state.pt"))
    optimizer = adamw(model)
    engine = stretto.wrap(model, optimizer, clip=CLIP)
    lines = []
    for step, batch in enumerate(batches(text), 1):
        rows = batch.chunk(world.size)[world.rank].to(world.device)
        loss = mean_loss(model(rows[:, :-1]), rows[:, 1:])
        torch.autograd.backward(loss)
        # While Stretto's reductions are under way.
        mean = loss.detach() / world.size
        distributed.all_reduce(mean)
        optimizer.step()
        assert engine.last_step is not None
        lines.append({"step": step, "loss": mean.item(), "grad_norm": engine.last_step.grad_norm})
    if world.rank == 0:
        out.write_text("".join(json.dumps(line) + "\n" for line in lines))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
