"""Checkpoints, collectives and TensorBoard."""

import json
import shutil
from functools import partial
from pathlib import Path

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
    for value, cause in [(3, "put it in a dict"), ({"x": Path()}, "may hold only tensors")]:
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
