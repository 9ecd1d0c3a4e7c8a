"""The least that a trainer needs.

stretto run -n 2 -- python first_trainer.py
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import stretto

torch.manual_seed(0)
inputs = 6 * torch.rand(6400, 1) - 3
data = TensorDataset(inputs, inputs.sin())
model = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-2)

world = stretto.join()
engine = stretto.wrap(model, optimizer, sharding="fsdp")
for x, y in DataLoader(data, batch_sampler=stretto.Sampler(data, global_batch=32)):
    loss = nn.functional.mse_loss(model(x.to(world.device)), y.to(world.device))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
engine.finish()  # Ranks may have unequal numbers of batches.

state = engine.state_dict(rank=0)
if world.rank == 0:
    torch.save(state, "model.pt")
    print(f"loss {loss.item():.4f}")
