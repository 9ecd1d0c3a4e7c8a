"""fairscale_before.py, on Stretto. It prints the same losses.

stretto run -n 2 -- python fairscale_after.py
"""

import torch
from torch import nn

import stretto

world = stretto.join("cpu")
rank, ranks = world.rank, world.size

torch.manual_seed(0)
layers = [nn.TransformerEncoderLayer(32, 4, 64, dropout=0, batch_first=True) for _ in range(2)]
model = nn.Sequential(nn.Embedding(16, 32), *layers, nn.Linear(32, 16))
optimizer = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.9)
stretto.wrap(model, optimizer, sharding="zero2", clip=1.0)

for step in range(1, 21):
    tokens = torch.randint(16, (12, 8)).chunk(ranks)[rank]
    loss = nn.functional.cross_entropy(model(tokens).mT, (tokens + 1) % 16)
    loss.backward()
    optimizer.step()
    model.zero_grad()
    if rank == 0:
        print(f"step {step}: loss {loss.item():.6f}")
