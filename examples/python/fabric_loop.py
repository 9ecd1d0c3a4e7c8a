"""A loop on Lightning's Fabric. Started by hand, Fabric starts the ranks.

stretto run -n 2 -- python fabric_loop.py
"""

import torch
from lightning import Fabric
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from stretto.lightning import FabricStrategy

torch.manual_seed(0)
inputs = 6 * torch.rand(3200, 1) - 3
data = TensorDataset(inputs, inputs.sin())
model = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1))

fabric = Fabric(strategy=FabricStrategy(), devices=2)
fabric.launch()
model, optimizer = fabric.setup(model, torch.optim.AdamW(model.parameters(), lr=2e-2))
for x, y in fabric.setup_dataloaders(DataLoader(data, batch_size=8)):
    loss = nn.functional.mse_loss(model(x), y)
    fabric.backward(loss)
    fabric.clip_gradients(model, optimizer, max_norm=1.0)
    optimizer.step()
    optimizer.zero_grad()
fabric.print(f"loss {loss.item():.4f}")
