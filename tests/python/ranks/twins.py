"""A small model, and the one process that a job must agree with."""

import copy
from dataclasses import dataclass

import torch
from torch import nn

import stretto

WIDTH = 12
# It divides among 1, 2 and 3 ranks.
BATCH = 6


@dataclass(frozen=True)
class Hidden:
    values: torch.Tensor
    extras: dict


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.up = nn.Linear(WIDTH, 20)
        self.down = nn.Linear(20, WIDTH)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x, *, scale=1):
        hidden = self.dropout(self.up(x).tanh())
        return Hidden(x + scale * self.down(hidden), {"penalty": (hidden.square().mean(1), None)})


class Net(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(3))
        self.unused = nn.Linear(2, 2)
        self.blocks[2].up.weight = self.blocks[0].up.weight

    def forward(self, x):
        """Each row's loss."""
        penalty = 0
        for block in self.blocks:
            result = block(x, scale=0.5)
            x, penalty = result.values, penalty + result.extras["penalty"][0]
        return (self.gain * x).float().square().mean(1) + penalty


def rows(step, count=BATCH):
    return torch.randn(count, WIDTH, generator=torch.Generator().manual_seed(step))


def share(batch):
    world = stretto.join()
    return batch.tensor_split(world.size)[world.rank]


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


class Twins:
    """A model that is wrapped, and a copy that is not."""

    def __init__(self, make=Net, optimizer=sgd, **options):
        torch.manual_seed(0)
        self.model = make()
        self.twin = copy.deepcopy(self.model)
        self.optimizer, self.twins_optimizer = optimizer(self.model), optimizer(self.twin)
        self.engine = stretto.wrap(self.model, self.optimizer, **options)

    def train(self, steps=3, forward=None):
        for step in range(steps):
            (forward or self.model)(share(rows(step))).mean().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.step_twin(rows(step))
        return self

    def step_twin(self, batch):
        self.twin(batch).mean().backward()
        self.twins_optimizer.step()
        self.twins_optimizer.zero_grad()

    def check(self, tolerance=1e-5):
        expected = self.twin.state_dict()
        torch.testing.assert_close(self.engine.state_dict(), expected, rtol=0, atol=tolerance)


def expect_same_bits(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
