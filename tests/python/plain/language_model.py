"""A plain script in the manner of nanoGPT. Its argument is the file that it saves to."""

import math
import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

WIDTH, CONTEXT, BATCH, ACCUMULATED, STEPS = 32, 16, 6, 2, 12


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH, bias=False) for _ in range(2))
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH))

    def forward(self, x):
        heads = self.qkv(self.norms[0](x)).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norms[1](x))


class Gpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, 256, bias=False)
        self.tokens.weight = self.head.weight

    def forward(self, ids):
        return self.head(self.blocks(self.tokens(ids) + self.places.weight[: ids.size(1)]))

    @torch.no_grad()
    def generate(self, ids, count):
        for _ in range(count):
            ids = torch.cat([ids, self(ids[:, -CONTEXT:])[:, -1:].argmax(2)], 1)
        return ids


def loss_on(rows):
    return functional.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())


torch.manual_seed(1337)
windows = torch.tensor(list(Path(torch.__file__).read_bytes())).unfold(0, CONTEXT + 1, 1)
model = Gpt()
matrices = [each for each in model.parameters() if each.dim() > 1]
others = [each for each in model.parameters() if each.dim() == 1]
groups = [{"params": matrices, "weight_decay": 0.1}, {"params": others, "weight_decay": 0.0}]
optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
scaler = torch.amp.GradScaler("cpu")
best = math.inf
for step in range(1, STEPS + 1):
    for group in optimizer.param_groups:
        group["lr"] = 1e-3 * min(step / 3, 1) * (1 + math.cos(math.pi * step / STEPS / 2))
    for _ in range(ACCUMULATED):
        rows = windows[torch.randint(len(windows), (BATCH,))]
        scaler.scale(loss_on(rows) / ACCUMULATED).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad(set_to_none=True)
    if step % 4 == 0:
        with torch.no_grad():
            loss = loss_on(windows[:64]).item()
        if loss < best:
            best = loss
            text = model.generate(windows[:1, :4], 8)
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()["state"]}
            torch.save(state | {"loss": best, "text": text}, sys.argv[1])
