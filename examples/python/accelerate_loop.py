"""A loop on Accelerate, of which only the import has changed.

stretto run -n 2 -- python accelerate_loop.py
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from stretto.accelerate import Accelerator

torch.manual_seed(0)
inputs = 6 * torch.rand(3200, 1) - 3
data = TensorDataset(inputs, inputs.sin())
model = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-2)

accelerator = Accelerator()
model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(data, batch_size=8))
for x, y in loader:
    loss = nn.functional.mse_loss(model(x), y)
    accelerator.backward(loss)
    accelerator.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
accelerator.print(f"loss {loss.item():.4f}")
