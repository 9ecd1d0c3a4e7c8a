"""Checkpoints, collectives and TensorBoard."""

import collections
import datetime
import enum
import json
import random
import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import optim
from training import OPTIMIZERS, in_groups
from twins import Net, Twins, expect_same_bits, rows, share

import stretto

STORED = Path(__file__).parents[1] / "stored/version-1"


def train(folder, steps, optimizer, make=Net, part=share, **options):
    both = Twins(make, optimizer, **options)
    scheduler = optim.lr_scheduler.ExponentialLR(both.optimizer, 0.8)
    progress, seen = {"steps": []}, torch.zeros(())
    checkpointer = stretto.Checkpointer(both.engine, folder)
    for name, value in {"scheduler": scheduler, "progress": progress, "seen": seen}.items():
        checkpointer.add(name, value)
    for step in range(checkpointer.restore(), steps):
        both.model(part(rows(step))).mean().backward()
        if step > 2:
            both.model.unused(torch.ones(2)).sum().backward()
        both.optimizer.step()
        scheduler.step()
        progress["steps"].append(step)
        seen += 1
        checkpointer.step()
    checkpointer.save()
    checkpointer.close()
    assert progress == {"steps": list(range(steps))} and seen == steps
    return both.engine.state_dict()


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(folder, kind):
    run = partial(train, optimizer=in_groups(kind), make=partial(Net, 0.3))
    run(folder / "broken", 2)
    expect_same_bits(run(folder / "broken", 5), run(folder / "unbroken", 5))


def test_another_layout_loads_it(folder):
    run = partial(train, optimizer=in_groups(optim.NAdam))
    run(folder / "broken", 2, sharding="ddp")
    torch.testing.assert_close(run(folder / "broken", 5), run(folder / "unbroken", 5))


class Averaging(optim.Optimizer):
    """An optimizer that steps flat pieces in the releases that write version 2."""

    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for each in self.param_groups[0]["params"]:
            if each.grad is None:
                continue
            state = self.state[each]
            if not state:
                state.update(step=0, total=torch.zeros_like(each), decay=torch.ones(()))
            state["step"] += 1
            rate = self.param_groups[0]["lr"] * state["decay"].mul_(0.9) / state["step"]
            each.sub_(state["total"].add_(each.grad) * rate)


def test_a_checkpoint_of_version_2_still_opens_for_an_optimizer_of_ones_own(world, folder):
    if world.rank == 0:
        shutil.copytree(STORED.with_name("version-2"), folder / "old")
    world.barrier()
    run = partial(train, optimizer=Averaging)
    torch.testing.assert_close(run(folder / "old", 5), run(folder / "new", 5))


def test_a_checkpoint_of_version_1_still_opens(world, folder):
    if world.rank == 0:
        shutil.copytree(STORED, folder / "old")
    world.barrier()
    run = partial(train, optimizer=in_groups(optim.NAdam))
    torch.testing.assert_close(run(folder / "old", 5), run(folder / "new", 5))


def test_the_tensors_of_a_dict_are_loaded_in_place(folder):
    for value in (1, 0):
        average = torch.nn.Linear(2, 2).requires_grad_(False)
        average.weight.fill_(value)
        checkpointer = stretto.Checkpointer(Twins().engine, folder)
        checkpointer.add("average", {"state": average.state_dict(), "list": [average.bias]})
        checkpointer.restore()
        checkpointer.step()
        checkpointer.save()
        checkpointer.close()
        stretto.join().barrier()
    assert average.weight.eq(1).all()


def test_each_ranks_own_state_is_regrouped(world, folder):
    checkpointer = stretto.Checkpointer(Twins().engine, folder)
    checkpointer.add("own", {"rank": world.rank}, per_rank=True)
    for value, cause in [(3, "put it in a dict"), ({"x": object()}, "may hold only tensors")]:
        with pytest.raises(stretto.UsageError, match=cause):
            checkpointer.add("bad", value)
    checkpointer.restore()
    checkpointer.step()
    checkpointer.save()
    checkpointer.close()
    world.barrier()
    if world.rank == 0:
        checkpointer = stretto.Checkpointer(Twins(world=world.subset([0])).engine, folder)
        checkpointer.add("own", own := {}, per_rank=True, regroup=lambda saved: {"all": saved})
        assert checkpointer.restore() == 1
        assert own == {"all": [{"rank": rank} for rank in range(world.size)]}
        checkpointer.close()


def save_and_restore(folder, saved, fresh, make_engine=lambda: Twins().engine):
    for values in (saved, fresh):
        checkpointer = stretto.Checkpointer(make_engine(), folder)
        for name, value in values.items():
            checkpointer.add(name, value)
        if checkpointer.restore() == 0:
            checkpointer.step()
            checkpointer.save()
        checkpointer.close()
        stretto.join().barrier()


def test_each_rank_gets_its_own_state_back_and_equal_ones_are_saved_once(world, folder):
    saved = {"own": {"rank": world.rank}, "equal": torch.ones(100_000)}
    fresh = {"own": {}, "equal": torch.zeros(100_000)}
    if world.rank == 1:
        saved["alone"], fresh["alone"] = [7], []
    save_and_restore(folder, saved, fresh)
    expect_same_bits(fresh, saved)
    assert sum(each.stat().st_size for each in folder.rglob("*.safetensors")) < 600_000


def test_the_global_generators_go_on_where_they_were(world, folder):
    def draws():
        return random.gauss(), np.random.randn(), torch.rand(()).item()

    found = []
    for seed in (world.rank, 99):
        checkpointer = stretto.Checkpointer(Twins().engine, folder)
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed), draws()
        if checkpointer.restore() == 0:
            checkpointer.step()
            checkpointer.save()
        found.append(draws())
        checkpointer.close()
        world.barrier()
    assert found[0] == found[1]


@dataclass(frozen=True, slots=True)
class Best:
    loss: float


Place = collections.namedtuple("Place", "file line")
Phase = enum.Enum("Phase", "warm cool")


def test_whatever_is_saved_is_loaded(folder):
    values = {
        "numpy": [np.float64(0.1), np.int8(3), np.bool_(True), np.dtype("f2"), np.str_("a")],
        "arrays": [np.arange(6).reshape(2, 3).T, np.zeros(0), np.array([[None, "a"]], object)],
        "plain": [b"", b"a", 1j, 1 << 3000, range(3), {(1, 2): frozenset("a")}, torch.bfloat16],
        "standard": [Path("a"), datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC)],
        "containers": [collections.deque([1], 3), collections.Counter("aab")],
        "more": [collections.defaultdict(list, a=[1]), collections.OrderedDict(b=1, a=2)],
        "own": [Best(np.float32(2)), Place("a", 1), Phase.cool],
    }

    def generators(seed):
        numpy = np.random.default_rng(seed), np.random.RandomState(seed)
        return dict(zip("abc", [*numpy, random.Random(seed)], strict=True))

    saved, fresh, loaded, array = generators(1), generators(2), {}, np.zeros(2)
    save_and_restore(
        folder,
        saved | {"values": values, "array": np.ones(2)},
        fresh | {"values": loaded, "array": array},
    )
    assert repr(loaded) == repr(values) and array.all()
    assert [each.random() for each in fresh.values()] == [each.random() for each in saved.values()]


def test_what_could_not_be_loaded_is_not_saved(folder):
    checkpointer = stretto.Checkpointer(Twins().engine, folder)
    checkpointer.add("late", late := {})
    checkpointer.restore()
    checkpointer.step()
    late["function"] = print
    with pytest.raises(stretto.UsageError, match="cannot save 'late', which holds a builtin"):
        checkpointer.save()
    checkpointer.close()
    assert not list(folder.glob("step-*"))


@pytest.mark.parametrize("is_on_rank_0", [True, False])
def test_engines_on_subsets_are_loaded_where_they_were(world, folder, is_on_rank_0):
    own = world.subset(range(1, world.size) if world.rank else [0])
    saved, fresh = {}, {}
    if world.rank or is_on_rank_0:
        both = Twins(world=own)
        both.model(rows(world.rank)).mean().backward()
        both.optimizer.step()
        saved["part"], fresh["part"] = both.engine, Twins(world=own).engine
    save_and_restore(folder, saved, fresh)
    for name, engine in saved.items():
        expect_same_bits(fresh[name].state_dict(), engine.state_dict())
    whole = Twins().engine
    checkpointer = stretto.Checkpointer(Twins(world=own).engine)
    with pytest.raises(stretto.UsageError, match="from the engine with the most ranks"):
        checkpointer.add("whole", whole)
    checkpointer.close()


def test_a_sampler_goes_on_from_a_step_and_may_drop_the_last():
    sampler = stretto.Sampler(20, global_batch=6, drop_last=True)
    sampler.set_epoch(1)
    whole = list(sampler)
    sampler.set_step(4)
    assert (sampler.steps_per_epoch, sampler.epoch, len(sampler)) == (3, 1, 2)
    assert list(sampler) == whole[1:]


def test_collectives(world):
    ranks = torch.arange(world.size)

    def own():
        return torch.tensor([world.rank])

    assert (
        world.all_reduce(own(), "max") == world.all_reduce_async(own(), "max").wait() == ranks[-1]
    )
    assert world.broadcast(own(), 1) == world.broadcast_async(own(), 1).wait() == 1
    for gathered in (world.all_gather(own()), world.all_gather_async(own()).wait()):
        assert gathered.tolist() == ranks[:, None].tolist()
    assert (
        world.reduce_scatter(ranks)
        == world.reduce_scatter_async(ranks).wait()
        == world.rank * world.size
    )
    assert world.sum_metrics({"rank": own(), "one": 1}) == {"rank": ranks.sum(), "one": world.size}
    with pytest.raises(stretto.UsageError, match="one of sum, product, min, max"):
        world.all_reduce(own(), "mean")


def test_curves_and_a_trace(world, folder):
    trace = stretto.Trace()
    both = Twins().train(1)
    trace.save(folder / "trace.json")
    writer = stretto.SummaryWriter(folder / "curves")
    writer.add_scalar("loss", torch.tensor(0.5, requires_grad=True), 1)
    writer.add_scalars("rates", {"first": 0.25}, 1)
    writer.add_text("note", "*hello*", 1)
    writer.add_histogram("values", rows(0), 1)
    writer.add_parameter_histograms("weights", both.engine, 1)
    if world.rank == 0:
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

        events = EventAccumulator(str(folder / "curves")).Reload()
        assert [(each.step, each.value) for each in events.Scalars("loss")] == [(1, 0.5)]
        assert events.Histograms("weights/blocks.1.up.weight")[0].histogram_value.num == 240
        spans = json.loads((folder / "trace.json").read_text())["traceEvents"]
        assert sum(each["name"] == "backward blocks.1" for each in spans) == world.size
