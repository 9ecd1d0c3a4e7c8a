"""Gradients are tensors, with the values of one process."""

import pytest
import torch
from loops import Script, Stack, compare
from torch import nn
from torch.utils.checkpoint import checkpoint
from twins import rows, share

from stretto import UsageError


@pytest.mark.parametrize("order", [2, 1, 0.5, torch.inf, -torch.inf])
@pytest.mark.parametrize("foreach", [None, False])
def test_clipping_by_norm(sharding, order, foreach):
    def run(s):
        clip = nn.utils.clip_grad_norm_
        s.train(2, lambda: s.note(clip(s.model.parameters(), 1e-3, order, foreach=foreach)))

    compare(run, sharding=sharding, tolerance=1e-4 if order < 1 else 1e-5)


def clip_values(s):
    nn.utils.clip_grad_value_(s.optimizer.param_groups[0]["params"], 0.01)


def mask(s):
    weight = s.model.layers[0].weight
    weight.grad *= torch.arange(12) % 2
    weight.grad[3:5] = 0
    s.model.head.bias.grad.data = s.model.head.bias.grad.sign()


def add_noise(s):
    for each in s.model.parameters():
        each.grad.add_(torch.randn_like(each), alpha=0.1)


def replace(s):
    s.model.layers[1].bias.grad = None
    s.model.layers[1].weight.grad = s.model.layers[0].weight.grad.t() / 2
    s.model.head.zero_grad()


def log_on_one_rank(s):
    if s.is_first:
        s.note(*(each.grad for each in s.model.parameters()), s.model.head.weight.grad.norm())
    nn.utils.clip_grad_norm_(s.model.parameters(), 0.1)


def go_on_accumulating(s):
    nn.utils.clip_grad_norm_(s.model.parameters(), 0.1)
    s.backward()


def log_between_microbatches(s):
    if s.is_first:
        s.model.head.weight.grad.norm()
    s.backward()


def swap(s):
    weight = s.model.layers[0].weight
    old, weight.grad = weight.grad, torch.ones(12, 12)
    weight.grad = old
    weight.grad = weight.grad.t()


def zero_in_place(s):
    s.model.zero_grad(set_to_none=False)
    s.model.layers[0](s.batch()).mean().backward()


@pytest.mark.parametrize(
    "habit",
    [
        clip_values,
        mask,
        add_noise,
        replace,
        log_on_one_rank,
        go_on_accumulating,
        log_between_microbatches,
        swap,
        zero_in_place,
    ],
)
def test_between_backward_and_the_step(sharding, habit):
    compare(lambda s: s.train(3, lambda: habit(s)), sharding=sharding)


def test_a_gradient_lasts_until_it_is_cleared(sharding):
    def run(s):
        s.train(2, after_step=lambda: s.is_first and s.note(s.model.layers[0].weight.grad))
        assert all(each.grad is None for each in s.model.parameters())

    s = compare(run, sharding=sharding)
    s.backward()
    old = s.model.head.weight.grad
    s.optimizer.zero_grad()
    s.backward()
    with pytest.raises(UsageError, match="has been cleared"):
        old.sum()


@pytest.mark.parametrize("fused", [None, True])
def test_a_grad_scaler_skips_on_every_rank(sharding, fused):
    def run(s):
        scaler = torch.amp.GradScaler("cpu")
        for step in range(3):
            loss = s.model(s.batch()).mean()
            if step == 1 and s.is_first:
                loss = loss + torch.inf * s.model.head.bias[-1]
            scaler.scale(loss).backward()
            if step == 2:
                scaler.unscale_(s.optimizer)
                s.note(nn.utils.clip_grad_norm_(s.model.parameters(), 0.1))
            scaler.step(s.optimizer)
            scaler.update()
            s.optimizer.zero_grad()
        s.seen.append(scaler.get_scale())
        assert scaler.get_scale() == 2**15

    compare(
        run,
        optimizer=lambda m: torch.optim.SGD(m.parameters(), 0.1, fused=fused),
        sharding=sharding,
    )


def test_hooks_penalties_and_a_second_backward(sharding):
    def run(s):
        s.model.layers[0].weight.register_hook(lambda gradient: 2 * gradient)
        for _ in range(2):
            x = s.batch().requires_grad_()
            losses = s.model(x)
            (slopes,) = torch.autograd.grad(losses.sum(), x, create_graph=True)
            slopes.square().sum(1).mean().backward(retain_graph=True)
            decay = sum(each.square().sum() for each in s.model.parameters())
            (losses.mean() + 0.01 * decay).backward()
            s.optimizer.step()
            s.optimizer.zero_grad()

    compare(run, sharding=sharding)


class Checkpointed(Stack):
    def __init__(self, is_reentrant):
        super().__init__()
        self.is_reentrant = is_reentrant

    def forward(self, x):
        x = checkpoint(self.layers[0], x.requires_grad_(), use_reentrant=self.is_reentrant)
        x = checkpoint(
            lambda y: self.layers[0](self.layers[1](y)), x, use_reentrant=self.is_reentrant
        )
        return self.head(x @ self.layers[1].weight).square().mean(1)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_both_kinds_of_checkpoint(sharding, is_reentrant):
    compare(lambda s: s.train(), make=lambda: Checkpointed(is_reentrant), sharding=sharding)


def test_counted_passes_make_one_mean_around_a_read(sharding):
    def run(s):
        batches = rows(0, 12), rows(1, 6)
        if s.engine is None:
            s.model(torch.cat(batches)).mean().backward()
        for batch in batches if s.engine else ():
            s.engine.backward(s.model(share(batch)).sum(), len(share(batch)))
            assert s.model.head.weight.grad.norm() > 0
        s.optimizer.step()

    assert compare(run, sharding=sharding).engine.last_step.count == 18


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_zeroed_gradient_counts_its_items_anew(sharding, by_hand):
    def run(s):
        for _ in range(2):
            for each in s.model.parameters() if by_hand else ():
                each.grad is None or each.grad.zero_()
            by_hand or s.optimizer.zero_grad(set_to_none=False)
            losses = s.model(s.batch())
            s.engine.backward(losses.sum(), len(losses)) if s.engine else losses.mean().backward()
        s.optimizer.step()

    assert compare(run, sharding=sharding).engine.last_step.count == 6


def test_no_hook_is_promised_the_whole_gradient(world):
    s = Script({"world": world.subset([world.rank])})
    with pytest.raises(UsageError, match="no hook can have it"):
        s.model.head.weight.register_post_accumulate_grad_hook(print)
