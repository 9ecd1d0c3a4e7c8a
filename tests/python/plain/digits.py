"""A plain script in the manner of PyTorch's MNIST example, on noisy patterns of MNIST's shape.

It trains up to the epoch that its second argument gives, and goes on from the file in its first.
"""

import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(1)
labels = torch.randint(10, (132,))
images = torch.randn(10, 1, 28, 28)[labels] + torch.randn(132, 1, 28, 28)
loader = DataLoader(TensorDataset(images, labels), batch_size=60, shuffle=True)
model = nn.Sequential(
    nn.Conv2d(1, 4, 3), nn.Tanh(), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(4 * 13 * 13, 10)
)
optimizer = torch.optim.Adadelta(model.parameters())
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.7)
parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
file = Path(sys.argv[1])
if file.exists():
    for name, state in torch.load(file).items():
        parts[name].load_state_dict(state)
for epoch in range(scheduler.last_epoch, int(sys.argv[2])):
    torch.manual_seed(epoch)
    for x, y in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    scheduler.step()
    with torch.no_grad():
        print("accuracy", (model(images).argmax(1) == labels).float().mean().item())
torch.save({name: part.state_dict() for name, part in parts.items()}, file)
