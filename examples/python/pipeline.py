"""A pipeline over all ranks, of a model that no rank ever holds whole.

stretto run -n 2 -- python pipeline.py
"""

import torch
from torch import nn

import stretto

torch.manual_seed(0)
world = stretto.join()
with torch.device("meta"):
    blocks = [nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.GELU()) for _ in range(8)]
    model = nn.Sequential(nn.Embedding(16, 32), *blocks, nn.Linear(32, 16))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
engine = stretto.wrap(model, optimizer, pipeline=world.size, schedule="1f1b")

for _ in range(30):
    tokens = torch.randint(16, (32,))  # The whole batch, alike on every rank.
    microbatches = [(part, (part + 1) % 16) for part in tokens.split(8)]
    engine.run(microbatches, nn.functional.cross_entropy)
    optimizer.step()
if world.rank == 0:
    print(f"loss {engine.last_step.loss:.4f}")
