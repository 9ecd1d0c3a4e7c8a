"""`reproducible=True` gives the bits of one rank."""

import random
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import stretto


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Dropout(0.2))

    def forward(self, x):
        return x + self.layers(x)


class Model(nn.Module):
    """It has dropout inside and outside its units, and a tied weight."""

    def __init__(self, width=21, is_reentrant=None):
        super().__init__()
        self.embedding, self.dropout = nn.Embedding(11, width), nn.Dropout(0.1)
        self.blocks = nn.ModuleList(Block(width) for _ in range(2))
        self.head = nn.Linear(width, 11)
        self.head.weight = self.embedding.weight
        self.is_reentrant = is_reentrant

    def forward(self, tokens):
        x = self.dropout(self.embedding(tokens))
        for block in self.blocks:
            is_plain = self.is_reentrant is None
            x = block(x) if is_plain else checkpoint(block, x, use_reentrant=self.is_reentrant)
        return self.head(x)


def train(world, make=Model, clips_itself=False, counts=(5, 2), loss=None, **options):
    torch.manual_seed(0)
    model = make()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    engine = stretto.wrap(model, optimizer, reproducible=True, world=world, **options)
    torch.manual_seed(world.rank)
    data, results = torch.Generator().manual_seed(1), []
    for _ in range(4):
        for count in counts:
            batch = [tuple(torch.randint(11, (2, 3), generator=data)) for _ in range(count)]
            engine.run(batch, loss or nn.functional.cross_entropy)
        if clips_itself:
            results.append(float(nn.utils.clip_grad_norm_(model.parameters(), 0.3)))
        optimizer.step()
        optimizer.zero_grad()
        results.append((engine.last_step.loss, engine.last_step.grad_norm))
    return results, engine.state_dict()


def expect_same(actual, expected):
    assert actual[0] == expected[0]
    torch.testing.assert_close(actual[1], expected[1], rtol=0, atol=0)


@pytest.mark.parametrize("options", [{"clip": 0.3}, {"clips_itself": True}, {"recompute": True}])
def test_every_mode_gives_the_bits_of_one_rank(world, sharding, options):
    alone = train(world.subset([world.rank]), sharding="ddp", **options)
    expect_same(train(world, sharding=sharding, **options), alone)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_so_does_a_programs_own_activation_checkpointing(world, is_reentrant):
    alone = train(world.subset([world.rank]))
    expect_same(train(world, lambda: Model(is_reentrant=is_reentrant)), alone)


def test_so_do_several_threads_on_large_parameters(world):
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        alone = train(world.subset([world.rank]), lambda: Model(501))
        expect_same(train(world, lambda: Model(501)), alone)
    finally:
        torch.set_num_threads(before)


def test_so_do_a_slow_rank_and_repeated_microbatches(world, sharding):
    def slow_loss(outputs, targets):
        time.sleep(0.04 if world.rank == 0 else 0)
        return nn.functional.cross_entropy(outputs, targets)

    options = {"counts": (5 * world.size, 1), "clips_itself": True, "sharding": sharding}
    alone = train(world.subset([world.rank]), **options)
    expect_same(train(world, loss=slow_loss, repeat_every=1, **options), alone)


@pytest.mark.parametrize(
    "effect",
    [
        lambda model, world: model.count.add_(1),
        lambda model, world: model.count.data.add_(1),
        lambda model, world: setattr(model, "count", model.count + 1),
        lambda model, world: random.random(),
        lambda model, world: np.random.rand(),
        lambda model, world: torch.rand(1),
        lambda model, world: world.all_reduce(torch.ones(1)),
        None,
    ],
)
def test_only_a_pass_without_side_effects_is_repeated(world, effect):
    model = nn.Linear(3, 3)
    model.register_buffer("count", torch.zeros(1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    engine = stretto.wrap(model, optimizer, reproducible=True, repeat_every=1, world=world)
    repeats = []

    def loss(outputs, targets):
        repeats.append(engine.is_repeating)
        if effect:
            effect(model, world)
        return nn.functional.mse_loss(outputs, targets)

    for _ in range(3):
        engine.run([(torch.ones(2, 3), torch.ones(2, 3))] * world.size, loss)
        optimizer.step()
    is_checked = world.size > 1 and not effect
    assert repeats == ([False, False, True, False, True] if is_checked else [False] * 3)


def test_what_cannot_be_reproducible_is_refused(world):
    with pytest.raises(stretto.UsageError, match="cannot go with"):
        stretto.wrap(Model(), reproducible=True, wire="bf16")
    with pytest.raises(stretto.UsageError, match="mixes the microbatches"):
        stretto.wrap(nn.Sequential(nn.SyncBatchNorm(3)), reproducible=True)
