"""Weights can be read by one rank alone, written, copied and changed."""

import copy
import gc
import io
import random

import gradients
import pytest
import torch
from loops import Script, Stack, compare
from torch import distributed, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from twins import WIDTH, Net, expect_same_bits, rows, sgd

import stretto


def saved(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def read_everything(s):
    weight = s.model.layers[1].weight
    s.note(
        weight,
        weight.T[2],
        weight.detach().numpy().copy(),
        weight.data.tolist(),
        weight.tolist(),
        weight.numpy(force=True).copy(),
        weight[0, 1].item(),
    )
    s.note(*torch.load(io.BytesIO(saved(s.model.layers.state_dict()))).values())
    state = torch.load(io.BytesIO(saved(s.optimizer.state_dict())))["state"]
    s.note(*(each["momentum_buffer"] for each in state.values()))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            s.note(s.model(rows(99)), weight.reshape(-1).to(torch.double).sum())
    assert repr(weight).startswith("Parameter containing:\ntensor([[")


def test_one_rank_reads_while_the_others_train_on(sharding):
    compare(
        lambda s: s.train(3, after_step=lambda: s.is_first and read_everything(s)),
        sharding=sharding,
    )


def test_one_rank_reads_while_the_others_wait_elsewhere_and_have_dropped_the_model(world, folder):
    distributed.init_process_group(
        "gloo", f"file://{folder}/store", rank=world.rank, world_size=world.size
    )
    expected, s = Script(None), Script({})
    for each in (expected, s):
        each.train()
    if world.rank > 0:
        del s, each
        gc.collect()
    distributed.barrier()
    if world.rank == 0:
        for each in (expected, s):
            read_everything(each)
        torch.testing.assert_close(s.seen, expected.seen)
    distributed.barrier()
    distributed.destroy_process_group()


def test_saving_an_optimizer_leaves_no_whole_copy_behind():
    s = Script({})
    s.train()
    saved(s.optimizer.state_dict())
    gc.collect()
    assert all(x["momentum_buffer"].placed.copy[1]() is None for x in s.optimizer.state.values())


@pytest.mark.parametrize("precision", [None, "bf16"])
def test_a_saved_file_is_the_plain_one(sharding, precision):
    plain, s = (
        Script(each, Net) for each in (None, {"sharding": sharding, "precision": precision})
    )
    file = saved(s.model.state_dict())
    assert len(file) <= len(saved(plain.model.state_dict()))
    expect_same_bits(torch.load(io.BytesIO(file)), plain.model.state_dict())
    whole = torch.load(io.BytesIO(saved(s.model)), weights_only=False)
    expect_same_bits(whole(rows(0)), plain.model(rows(0)))


class Generating(Stack):
    @torch.no_grad()
    def generate(self, calls):
        return [self.layers[0](rows(0)) for _ in range(calls)]


def test_generate_keeps_each_unit_in_one_place(world):
    s, places = Script({}, Generating), []
    with torch.no_grad():
        s.model.layers[0].register_forward_hook(
            lambda own, *_: places.append(own.weight.data_ptr())
        )
    if world.rank == 0:
        s.model.generate(4)
        assert len(set(places)) == 1
        with pytest.raises(RuntimeError, match="outside that unit"):
            s.model.layers[0].weight.data_ptr()


@torch.no_grad()
def clamp(s):
    for each in s.model.parameters():
        each.clamp_(-0.2, 0.2)


def through_data(s):
    s.model.layers[0].weight.data.mul_(0.5)
    s.model.layers[1].weight.data[2:4].zero_()
    s.model.head.weight[0].data.fill_(0.25)
    s.model.head.bias.data = s.model.head.bias.data.flip(0)


def initialise_again(s):
    s.model.layers[1].reset_parameters()
    nn.init.orthogonal_(s.model.layers[0].weight)


def through_a_state_dict(s):
    for each in s.model.state_dict().values():
        each *= 0.9
    s.model.layers.load_state_dict(Stack().layers.state_dict())


def swap_and_swap_back(s):
    weight = s.model.layers[0].weight
    old, weight.data = weight.data, torch.ones(WIDTH, WIDTH)
    s.note(weight, torch.from_dlpack(old))
    weight.data = old
    s.model.head.bias.data.view(torch.int32)[2:].zero_()


def on_one_rank(s):
    if s.is_first:
        through_data(s)


WRITES = [clamp, swap_and_swap_back, through_data, initialise_again, through_a_state_dict]


@pytest.mark.parametrize("write", [*WRITES, on_one_rank])
@pytest.mark.parametrize(
    "options", [{}, {"offload": True}, {"precision": "bf16", "tolerance": 0.02}]
)
def test_writes_hold(sharding, write, options):
    def run(s):
        s.train(2, before_step=lambda: write(s))
        if write is not on_one_rank:
            write(s)
            s.note(s.model(rows(0)))

    compare(run, sharding=sharding, **options)


def test_a_write_keeps_the_precision_of_the_master_weights(sharding):
    def run(s):
        for write in (clamp, through_data, initialise_again):
            write(s)

    compare(run, sharding=sharding, precision="bf16", tolerance=0)


@pytest.mark.parametrize("options", [{}, {"offload": True}])
def test_writes_in_a_hook_hold(sharding, options):
    def halve(layer, _):
        layer.weight.data = layer.weight.data / 2
        with torch.no_grad():
            layer.bias.add_(0.1)

    def run(s):
        for layer in (s.model.layers[1], s.model.head):
            layer.register_forward_pre_hook(halve)
        s.train()

    compare(run, sharding=sharding, **options)


def test_a_forward_may_swap_its_weight_for_a_while(sharding):
    class Rounding(nn.Linear):
        def forward(self, x):
            exact, self.weight.data = self.weight.data, self.weight.data.sign()
            y = super().forward(x)
            self.weight.data = exact
            return y

    compare(lambda s: s.train(), make=lambda: nn.Sequential(Rounding(WIDTH, 20)), sharding=sharding)


def test_the_collectives_of_a_world_take_weights(sharding):
    def run(s):
        s.train(1)
        if s.engine:
            s.engine.world.broadcast(s.model.layers[0].weight.data)
            s.engine.world.all_reduce(s.model.layers[0].bias.data, "average")
        s.model.to("cpu").float()

    compare(run, sharding=sharding)


@pytest.mark.parametrize("is_sharded", [False, True])
def test_averages_and_teachers(sharding, is_sharded):
    def run(s):
        teacher = copy.deepcopy(s.model).requires_grad_(False)
        averaged = AveragedModel(s.model, multi_avg_fn=get_ema_multi_avg_fn(0.5))
        if is_sharded:
            s.wrap(teacher), s.wrap(averaged.module)
        for _ in range(3):
            x = s.batch()
            (s.model(x) - teacher(x) / 2).square().mean().backward()
            s.optimizer.step()
            s.optimizer.zero_grad()
            averaged.update_parameters(s.model)
            with torch.no_grad():
                for own, followed in zip(teacher.parameters(), s.model.parameters(), strict=True):
                    own.lerp_(followed, 0.3)
        s.note(teacher(rows(0)), averaged(rows(0)))

    compare(run, sharding=sharding)


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down, self.up = nn.Linear(WIDTH, 2, bias=False), nn.Linear(2, 7, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def test_a_model_that_changes(sharding):
    def make():
        model = Stack()
        model.layers[0].requires_grad_(False)
        return model

    def run(s):
        s.train()
        s.backward()
        s.model.layers[0].requires_grad_(True)
        s.model.layers[1].requires_grad_(False)
        s.train()
        s.model.layers[1].requires_grad_(True)
        head = s.model.head = Adapted(s.model.head)
        s.optimizer.add_param_group({"params": [head.down.weight, head.up.weight]})
        s.train()
        s.note(copy.deepcopy(s.model)(rows(0)))
        head.base.weight.data += head.up.weight @ head.down.weight
        s.model.head = head.base
        s.train()
        s.model.head.weight.data = s.model.head.weight.data[:4]
        s.model.head.bias = nn.Parameter(s.model.head.bias.data[:4].clone())
        s.optimizer = sgd(s.model)
        s.train()

    compare(run, make=make, sharding=sharding)


def test_a_model_moves_to_another_type_and_back(sharding):
    def run(s):
        s.train()
        s.note(s.model.double()(rows(0).double()))
        s.model.float()
        s.train()

    compare(run, optimizer=lambda model: torch.optim.Adam(model.parameters()), sharding=sharding)


@pytest.mark.parametrize("zeroes", [False, True])
def test_one_rank_halves_the_model_after_training(world, sharding, zeroes):
    def run(s):
        s.backward()
        s.optimizer.step()
        if zeroes:
            s.optimizer.zero_grad(set_to_none=False)
        if s.is_first:
            before = s.model.state_dict()
            s.note(*s.model.half().state_dict().values(), *before.values())
        if s.engine:
            world.barrier()

    plain, wrapped = Script(None), Script({"sharding": sharding})
    run(plain), run(wrapped)
    if world.rank == 0:
        torch.testing.assert_close(wrapped.seen, plain.seen)


def test_one_rank_converts_the_model_to_the_type_of_its_precision(world):
    plain, s = Script(None), Script({"precision": "bf16"})
    if world.rank == 0:
        expect_same_bits(s.model.bfloat16().state_dict(), plain.model.bfloat16().state_dict())
    world.barrier()


class Halving(nn.Linear):
    def forward(self, x):
        self.weight.data.mul_(0.5)
        return super().forward(x)


def test_a_unit_that_is_called_twice_inside_another_keeps_both_writes():
    def make():
        torch.manual_seed(0)
        twice = Halving(WIDTH, WIDTH)
        between = [nn.Linear(WIDTH, WIDTH) for _ in range(3)]
        return nn.ModuleList([nn.Sequential(twice, *between, twice)])

    plain, model = make(), make()
    stretto.wrap(model, units=(nn.Sequential, nn.Linear))
    with torch.no_grad():
        expect_same_bits(model[0](rows(0)), plain[0](rows(0)))
    expect_same_bits(model[0][0].weight.clone(), plain[0][0].weight)


def test_a_model_cannot_move_while_the_ranks_hold_its_gradient():
    s = Script({})
    s.backward()
    with pytest.raises(stretto.UsageError, match="while the ranks hold its gradient"):
        s.model.double()
    s.optimizer.step()


def test_unfreezing_does_not_bring_back_a_gradient_that_was_stepped():
    def run(s):
        s.backward()
        s.optimizer.step()
        s.engine or s.optimizer.zero_grad()
        s.model.requires_grad_(True)
        s.train(1)

    def make():
        model = Stack()
        model.head.requires_grad_(False)
        return model

    compare(run, make=make)


BEFORE_STEP = [gradients.clip_values, gradients.mask, gradients.log_on_one_rank, gradients.replace]


@pytest.mark.parametrize("seed", range(24))
def test_random_habits_on_random_layouts_with_uneven_batches(world, seed):
    def run(s):
        dice = random.Random(seed)
        for epoch in range(2):
            # Only rank 0 has the epoch's last batch.
            for is_last in (False, False, True):
                before = dice.sample(BEFORE_STEP[:3], 2) + dice.sample([*BEFORE_STEP, clamp], 1)
                after = dice.choice([clamp, through_data, read_everything])
                if is_last and not s.is_first:
                    continue
                s.model(rows(epoch) if is_last else s.batch()).mean().backward()
                for habit in before:
                    habit(s)
                s.optimizer.step()
                s.optimizer.zero_grad()
                after(s)
            s.engine and s.engine.finish()

    dice = random.Random(seed)
    modes = ["ddp", "zero1", "zero2", "fsdp"]
    layout = {
        "shard_group": dice.choice([1, world.size, world.size]),
        "offload": dice.random() < 0.3,
    }
    compare(run, sharding=modes[seed % 4], units=dice.choice([None, nn.Linear]), **layout)
