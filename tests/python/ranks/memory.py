"""Automatic sharding, and narrow wires."""

import gc
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from twins import Net, Twins, rows, share

import stretto

ROOMY = 2**40


def accumulate(twins, steps=4):
    for step in range(steps):
        for part in range(3):
            batch = rows(10 * step + part)
            twins.model(share(batch)).mean().backward()
            twins.twin(batch).mean().backward()
        for model, optimizer in (twins.model, twins.optimizer), (twins.twin, twins.twins_optimizer):
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
    return twins


@pytest.mark.parametrize("memory", [None, ROOMY])
def test_a_plain_loop_reduces_once_a_step_and_keeps_its_numbers(world, memory, capfd):
    accumulate(Twins(sharding="auto", memory=memory)).check()
    said = re.findall(
        r"stretto: auto: (\d) of \1 units stay gathered, (\d) of \2", capfd.readouterr().err
    )
    assert said == ([] if world.rank else [("3", "4")] if world.size > 1 else [("0", "0")])


@pytest.mark.parametrize("wire", ["bf16", "int8"])
def test_a_narrow_wire_stays_near(sharding, wire):
    accumulate(Twins(sharding=sharding, wire=wire)).check(tolerance=0.01)


class Counted(nn.Linear):
    """It keeps 64 MiB for backward."""

    runs = 0

    def forward(self, x):
        Counted.runs += 1
        return super().forward(x.repeat(2**18, 1)).tanh().mean(0, keepdim=True)


def test_it_recomputes_only_as_much_as_the_budget_forces():
    def step(model, optimizer):
        Counted.runs = 0
        model(torch.ones(1, 32)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        return Counted.runs

    def wrapped(memory):
        model = nn.Sequential(*(Counted(32, 32) for _ in range(4)))
        optimizer = torch.optim.Adam(model.parameters())
        stretto.wrap(model, optimizer, sharding="auto", memory=memory)
        assert step(model, optimizer) == 8
        return model, optimizer

    with pytest.raises(stretto.UsageError, match="no choice fits in 1MiB") as refusal:
        step(*wrapped(2**20))
    least = int(re.search(r"needs (\d+)MiB", str(refusal.value))[1])
    for spare, runs in (90, 7), (400, 4):
        trained = wrapped((least + spare) * 2**20)
        assert [step(*trained) for _ in range(3)] == [8, runs, runs]


def test_a_unit_that_is_recomputed_draws_the_same_from_its_own_generator():
    class Masked(nn.Linear):
        def __init__(self):
            super().__init__(12, 12)
            self.random = torch.Generator()

        def forward(self, x):
            return (super().forward(x) * torch.rand(12, generator=self.random)).tanh()

    accumulate(
        Twins(lambda: nn.Sequential(Masked(), Masked()), sharding="auto", memory=ROOMY)
    ).check()


def test_the_memory_of_activations_goes_with_the_engine():
    def resident_mebibytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) / 256

    model = nn.Sequential(Counted(32, 32), Counted(32, 32))
    stretto.wrap(model)
    model(torch.ones(1, 32)).sum().backward()
    before = resident_mebibytes()
    del model
    gc.collect()
    assert resident_mebibytes() < before - 100


@pytest.mark.parametrize("reentrant", [False, True])
def test_it_leaves_the_programs_own_checkpointing_alone(reentrant):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            for layer in self:
                x = checkpoint(layer, x.requires_grad_(), use_reentrant=reentrant).tanh()
            return x.square().sum(1)

    def make():
        return Checkpointed(*(nn.Linear(12, 12) for _ in range(3)))

    accumulate(Twins(make, sharding="auto", memory=ROOMY)).check()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"memory": 2**30}, 'needs sharding="auto"'),
        ({"sharding": "auto", "memory": "8GB"}, "must be a number of bytes"),
        ({"sharding": "auto", "memory": 80}, "must be a number of bytes"),
        ({"wire": "fp16"}, "one of fp32, bf16, int8"),
    ],
)
def test_options_that_make_no_sense_are_refused(options, cause):
    with pytest.raises(stretto.UsageError, match=cause):
        stretto.wrap(Net(), **options)
