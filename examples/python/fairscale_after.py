"""fairscale_before.py, with another import. It prints the same losses.

stretto run -n 2 -- python fairscale_after.py
"""

import torch
from torch import distributed, nn

from stretto.fairscale import OSS, ShardedDataParallel

distributed.init_process_group("gloo")
rank, ranks = distributed.get_rank(), distributed.get_world_size()

torch.manual_seed(0)
layers = [nn.TransformerEncoderLayer(32, 4, 64, dropout=0, batch_first=True) for _ in range(2)]
model: nn.Module = nn.Sequential(nn.Embedding(16, 32), *layers, nn.Linear(32, 16))
optimizer = OSS(model.parameters(), optim=torch.optim.SGD, lr=0.3, momentum=0.9)
model = ShardedDataParallel(model, optimizer)

for step in range(1, 21):
    tokens = torch.randint(16, (12, 8)).chunk(ranks)[rank]
    loss = nn.functional.cross_entropy(model(tokens).mT, (tokens + 1) % 16)
    loss.backward()
    optimizer.clip_grad_norm(1.0)
    optimizer.step()
    model.zero_grad()
    if rank == 0:
        print(f"step {step}: loss {loss.item():.6f}")

distributed.destroy_process_group()
