"""The peer of bench/recovery.py: gpt2-tiny's shape under PyTorch's DDP, saved at every step."""

import itertools
import json
import sys
from pathlib import Path

import torch
from torch import distributed, nn


def main(folder: Path) -> None:
    distributed.init_process_group("gloo")
    layers = [nn.TransformerEncoderLayer(64, 4, 256, batch_first=True) for _ in range(2)]
    model = nn.Sequential(nn.Embedding(256, 64), *layers, nn.Linear(64, 256))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    saved, done = folder / "state.pt", 0
    if saved.exists():
        done, weights, moments = torch.load(saved)
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    parallel = nn.parallel.DistributedDataParallel(model)
    for step in itertools.count(done + 1):
        tokens = torch.randint(256, (3, 17))
        logits = parallel(tokens[:, :-1]).transpose(1, 2)
        optimizer.zero_grad()
        torch.autograd.backward(nn.functional.cross_entropy(logits, tokens[:, 1:]))
        optimizer.step()
        if distributed.get_rank() == 0:
            with (folder / "metrics.jsonl").open("a") as metrics:
                print(json.dumps({"step": step}), file=metrics)
            torch.save((step, model.state_dict(), optimizer.state_dict()), folder / "partial")
            (folder / "partial").replace(saved)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
