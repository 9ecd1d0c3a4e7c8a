"""Optimizers, schedulers and the engine's options, against one process."""

import gc
import random
import weakref
from functools import partial

import pytest
import torch
from torch import nn, optim
from twins import WIDTH, Block, Net, Twins, expect_same_bits, rows, sgd, share

import stretto

OPTIMIZERS = [
    partial(optim.AdamW, lr=0.01, fused=True),
    partial(optim.Adam, lr=0.01, amsgrad=True, foreach=True),
    partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.3),
    partial(optim.Adagrad, initial_accumulator_value=0.1),
    *(optim.Adadelta, optim.Adamax, optim.ASGD, optim.NAdam, optim.RAdam, optim.RMSprop),
]


def in_groups(kind):
    def make(model):
        matrices = [each for each in model.named_parameters() if each[1].dim() > 1]
        others = [each for each in model.named_parameters() if each[1].dim() <= 1]
        return kind([{"params": matrices, "weight_decay": 0.1}, {"params": others, "lr": 0.003}])

    return make


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_optimizers_step_their_groups(kind):
    Twins(optimizer=in_groups(kind)).train().check(1e-4)


def test_state_from_before_the_wrap_is_kept():
    torch.manual_seed(0)
    models = Net(), Net()
    models[1].load_state_dict(models[0].state_dict())
    optimizers = [optim.NAdam(model.parameters()) for model in models]
    for step in range(4):
        if step == 2:
            engine = stretto.wrap(models[0], optimizers[0])
        for model, optimizer in zip(models, optimizers, strict=True):
            model(rows(step)).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(engine.state_dict(), models[1].state_dict(), rtol=0, atol=1e-5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("is_made_first", [True, False])
def test_a_rank_that_lacks_each_epochs_last_step_follows_the_schedule(
    world, sharding, is_made_first
):
    schedulers = []

    def scheduled(optimizer):
        schedulers.append(optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=8))
        return optimizer

    both = Twins(
        optimizer=lambda model: scheduled(sgd(model)) if is_made_first else sgd(model),
        sharding=sharding,
    )
    if not is_made_first:
        scheduled(both.optimizer), scheduled(both.twins_optimizer)
    data = rows(0, 9)
    sampler = stretto.Sampler(data, global_batch=4, shuffle=False)
    for _ in range(2):
        for batch in sampler:
            both.engine.backward(both.model(data[batch]).sum(), len(batch))
            both.optimizer.step()
            schedulers[0].step()
            both.optimizer.zero_grad()
        both.engine.finish()
        for batch in data.split(4):
            both.step_twin(batch)
            schedulers[1].step()
    both.check()


def test_clipping_and_accumulation(sharding):
    both = Twins(sharding=sharding, clip=0.1)
    for step in range(2):
        with both.model.no_sync():
            both.model(share(rows(step))).mean().backward()
        both.model(share(rows(9))).mean().backward()
        both.optimizer.step()
        both.model.zero_grad()
        (both.twin(rows(step)).mean() + both.twin(rows(9)).mean()).backward()
        norm = nn.utils.clip_grad_norm_(both.twin.parameters(), 0.1)
        assert both.engine.last_step.grad_norm == pytest.approx(norm.item(), rel=1e-5)
        assert norm > 0.1
        both.twins_optimizer.step()
        both.twin.zero_grad()
    both.check()


def test_zero_grad_drops_a_gradient_and_a_closure_is_run():
    both = Twins()
    both.model(rows(5)).mean().backward()
    both.model.zero_grad()

    def closure():
        both.model(share(rows(0))).mean().backward()
        return "the loss"

    assert both.optimizer.step(closure) == "the loss"
    both.step_twin(rows(0))
    both.check()


@pytest.mark.parametrize(
    "options", [{"units": Block}, {"units": [Block, nn.Linear]}, {"units": ()}, {"offload": True}]
)
def test_options_change_no_number(options):
    Twins(**options).train().check()


def test_frozen_parameters_and_those_of_no_group_stay():
    def make():
        model = Net()
        model.blocks[1].up.requires_grad_(False)
        return model

    Twins(make, lambda model: sgd(model.blocks[1:])).train().check()


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 0.02), ("fp16", 0.002)])
def test_mixed_precision_keeps_masters_in_fp32(sharding, precision, tolerance):
    both = Twins(sharding=sharding, precision=precision)
    assert both.model.gain.dtype == {"bf16": torch.bfloat16, "fp16": torch.half}[precision]
    for step in range(3):
        losses = both.model(share(rows(step)))
        both.engine.backward(
            losses.sum(), len(losses)
        ) if precision == "fp16" else losses.mean().backward()
        both.optimizer.step()
        both.step_twin(rows(step))
    both.check(tolerance)


@pytest.mark.parametrize("precision", [None, "fp32"])
def test_a_model_keeps_its_own_type_unless_it_is_given_one(precision):
    both = Twins(lambda: Net().bfloat16(), precision=precision)
    assert both.model.gain.dtype == (torch.float if precision else torch.bfloat16)
    assert both.engine.get_parameter("gain").dtype == torch.float


@pytest.mark.parametrize("seed", [None, 1])
def test_recomputing_repeats_dropout_and_keeps_less(seed):
    states, kept = [], []
    for recompute in (False, True):
        both = Twins(partial(Net, 0.5), recompute=recompute, seed=seed)
        kept.append([])
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: kept[-1].append(x.numel()) or x, lambda x: x
        ):
            both.model(rows(0))
        states.append(both.train().engine.state_dict())
    expect_same_bits(*states)
    assert sum(kept[1]) < sum(kept[0]) / 3


def test_a_recomputed_unit_may_not_change_its_input():
    model = nn.Sequential(
        nn.Linear(2, 2), nn.Sequential(nn.LeakyReLU(inplace=True), nn.Linear(2, 2))
    )
    stretto.wrap(
        model, sgd(model), recompute=True, world=stretto.join().subset([stretto.join().rank])
    )
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        model(torch.ones(1, 2)).sum().backward()


def test_a_units_hooks_may_use_its_parameters():
    def make():
        layers = [
            nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)),
            nn.Linear(WIDTH, 1),
        ]
        layers[1].register_forward_pre_hook(lambda own, inputs: inputs[0] * own.weight)
        return nn.Sequential(*layers)

    Twins(make).train().check()


class Averaging(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, 1)
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("cache", torch.zeros(0), persistent=False)

    def forward(self, x):
        self.calls, self.cache = self.calls + 1, x
        return self.calls * super().forward(x)


@pytest.mark.parametrize("recompute", [False, True])
def test_a_forward_may_assign_to_its_buffers(recompute):
    Twins(lambda: nn.Sequential(Averaging()), recompute=recompute).train().check(1e-4)


class Routed(nn.Module):
    """Its side losses come after its output, so backward comes to them first."""

    def __init__(self):
        super().__init__()
        self.main, self.gate = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1)
        self.pending, self.calls = [], 0

    def forward(self, x, shared):
        self.calls += 1
        x = (self.main(x) / self.calls).tanh()
        self.pending.append(self.gate(x).square())
        shared.append(self.gate(x).sigmoid())
        return x


class Routing(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Routed() for _ in range(2))

    def forward(self, x):
        sides = []
        for block in self.blocks:
            x = block(x, sides)
            sides += block.pending
            block.pending.clear()
        return x.square() + sum(sides)


@pytest.mark.parametrize("recompute", [False, True])
def test_side_losses_may_leave_a_unit_by_an_attribute_or_an_argument(sharding, recompute):
    Twins(Routing, sharding=sharding, units=Routed, recompute=recompute).train().check()


class Jittering(nn.Linear):
    def forward(self, x):
        return (super().forward(x) * random.random()).tanh()


def test_recomputing_repeats_what_python_draws():
    found = []
    for recompute in (False, True):
        both = Twins(lambda: nn.Sequential(Jittering(WIDTH, 2)), recompute=recompute)
        random.seed(0)
        found.append((both.train().engine.state_dict(), random.random()))
    expect_same_bits(*found)


def test_a_step_that_is_not_finite_on_one_rank_is_skipped_by_all(world, recwarn):
    both = Twins()
    (both.model(rows(0)).mean() * (torch.inf if world.rank == 1 else 1)).backward()
    both.optimizer.step()
    assert both.engine.last_step.skipped
    assert ["step 1 is skipped" in str(each.message) for each in recwarn] == [True] * (
        world.rank == 0
    )
    both.train().check()


def test_meta_parameters_are_whole_one_unit_at_a_time():
    wholes, most = weakref.WeakSet(), []

    def initialise(module):
        for parameter in module.parameters(recurse=False):
            wholes.add(parameter.fill_(len(most)))
            most.append(len(wholes))

    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(4)))
    engine = stretto.wrap(model, sgd(model), initialise=initialise)
    assert max(most) == 2
    assert [each.unique().item() for each in engine.state_dict().values()] == list(range(8))
    with torch.device("meta"):
        model = Net()
    with pytest.raises(stretto.UsageError, match="nothing gave 'gain' a value"):
        stretto.wrap(model, sgd(model))


def test_an_engine_goes_with_its_model():
    both = Twins().train()
    engine = weakref.ref(both.engine)
    del both
    gc.collect()
    assert engine() is None
