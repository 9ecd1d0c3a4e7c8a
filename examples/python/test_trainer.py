"""Tests a trainer under faults, with Stretto's plug-in for pytest: `pytest test_trainer.py`."""

from collections.abc import Callable

import torch
from torch import nn

import stretto
from stretto.testing import Report


def train(world: stretto.World) -> dict[str, torch.Tensor]:
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    checkpointer = stretto.Checkpointer(stretto.wrap(model, optimizer))
    for _ in range(checkpointer.restore(), 10):
        x = torch.randn(4, 8, device=world.device) + world.rank
        (model(x) - x.sum(1, True)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        checkpointer.step()
    return model.state_dict()


def test_a_kill_changes_no_weight(stretto_launch: Callable[..., Report]) -> None:
    unbroken = stretto_launch(train, ranks=3)
    broken = stretto_launch(train, ranks=3, faults=["kill:rank=0..2,step=5,in=backward"])
    assert broken.restarts == 1
    torch.testing.assert_close(broken.results, unbroken.results, rtol=0, atol=0)
