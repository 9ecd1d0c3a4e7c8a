"""Trains as a DeepSpeed config says. DeepSpeed need not be installed.

stretto run -n 2 -- python deepspeed_config.py
"""

from pathlib import Path

import torch
from torch import nn

import stretto.deepspeed

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1))

options = stretto.deepspeed.options(Path(__file__).with_suffix(".json"))
optimizer = options.optimizer(model.parameters(), lr=2e-2)
scheduler = options.scheduler(optimizer)
world = stretto.wrap(model, optimizer, **options).world
rows, microbatches = options.batch(world.size)

torch.manual_seed(world.rank)
for _ in range(200):
    for _ in range(microbatches):
        x = 6 * torch.rand(rows, 1, device=world.device) - 3
        loss = nn.functional.mse_loss(model(x), x.sin())
        torch.autograd.backward(loss / microbatches)
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()
if world.rank == 0:
    print(f"loss {loss.item():.4f}")
