"""Jobs of actors and faults, as a user's tests, which test_plug_in.py runs."""

import asyncio
import os
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
from torch import nn

import stretto

sys.path.append(str(Path(__file__).parents[3] / "examples/python"))
import diloco  # noqa: E402


class Counter(stretto.Actor):
    def __init__(self):
        self.count, self.lost = 0, []

    def add(self):
        self.count += 1
        return self.count, self.world.restarts

    def die(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def pass_on(self, name):
        self.world.find(name, self.world.rank).add.send()

    def crash(self):
        raise KeyError("no such game")

    def sleep(self, seconds):
        time.sleep(seconds)

    def on_peer_lost(self, rank, _reason):
        self.lost.append(rank)

    def losses(self):
        return self.lost

    async def total(self):
        await asyncio.to_thread(time.sleep, 0.01)
        return int(await self.world.subset([0, 1]).all_reduce_async(torch.tensor(self.count)))


def outcome(reply):
    try:
        return reply.result()
    except stretto.PeerError:
        return None


def count_on_the_last_rank(world):
    own = world.spawn(Counter, "counter")
    if world.rank != 0:
        return None
    last, counts = world.find("counter", 2), []
    while (1, 2) not in counts:
        counts += filter(None, [outcome(last.add.request())])
    # Rank 1's script has long ended.
    totals = [world.find("counter", rank).total.request() for rank in (0, 1)]
    return counts, own.losses.request().result(), [each.result() for each in totals]


def test_an_independent_rank_comes_back_from_a_kill_and_a_freeze(stretto_launch):
    kinds = {2: "kill", 3: "freeze"}
    faults = [f"{kind}:rank=2,actor=counter,message={number}" for number, kind in kinds.items()]
    flags = ["--heartbeat-timeout=4", "--threads=1"]
    report = stretto_launch(
        count_on_the_last_rank, ranks=3, faults=faults, independent=[2], flags=flags
    )
    counts, lost, totals = report.results[0]
    assert counts == [(1, 0), (1, 1), (2, 1), (1, 2)]
    assert (lost, totals) == ([2, 2], [0, 0])
    assert (report.restarts, report.restarts_alone) == (0, 2)


def kill_and_ask_again(world):
    world.spawn(Counter, "counter")
    if world.rank != 0:
        return None
    other, outcomes = world.find("counter", 1), []
    for _ in range(2):
        other.die.send()
        outcomes += [outcome(other.add.request()), outcome(other.add.request())]
    return outcomes


def test_what_is_sent_after_a_loss_reaches_the_next_process(stretto_launch):
    report = stretto_launch(kill_and_ask_again, ranks=2, independent=[1])
    assert report.results[0] == [None, (1, 1), None, (1, 2)]


def train_with_a_broken_strategy(world):
    class Broken(stretto.Strategy):
        async def reduce_gradient(self, exchange):
            raise KeyError("no such rule")

    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    stretto.wrap(model, optimizer, strategy=Broken())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    print("the step was taken")


def test_no_step_follows_a_strategy_that_has_raised(stretto_launch):
    report = stretto_launch(train_with_a_broken_strategy, ranks=1, max_restarts=0, check=False)
    assert report.cause.endswith("actor 'Broken' failed: KeyError: 'no such rule'")
    assert "] the step was taken" not in report.output


def relay_at_the_end(world):
    relay = world.spawn(Counter, "relay")
    world.spawn(Counter, "sink")
    relay.sleep.send(1)
    relay.pass_on.send("sink")


def test_messages_that_come_too_late_are_named(stretto_launch):
    assert 'actor "sink" has stopped with' in stretto_launch(relay_at_the_end, ranks=1).output


def sleep_then_crash(world):
    counter = world.spawn(Counter, "counter")
    with pytest.raises(stretto.Error, match="injected by --fault"):
        counter.add.request().result()
    counter.sleep.send(2.5)
    counter.crash.send()
    time.sleep(600)


def test_an_actor_is_named_when_it_blocks_and_when_it_fails_the_job(stretto_launch):
    faults = ["throw:rank=0,actor=counter"]
    report = stretto_launch(
        sleep_then_crash,
        ranks=1,
        faults=faults,
        max_restarts=0,
        flags=["--stall-timeout=4"],
        check=False,
    )
    assert (
        'actor "counter" has blocked its loop for over 1 s, since it began sleep()' in report.output
    )
    assert 'raise KeyError("no such game")' in report.output
    assert report.status == 1
    assert report.cause.endswith("failed: actor 'counter' failed: KeyError: 'no such game'")


def stop_with_a_busy_generator(world, folder):
    while world.rank == 1:
        time.sleep(1)
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    checkpointer = stretto.Checkpointer(
        stretto.wrap(model, optimizer, world=world.subset([0])), folder
    )
    checkpointer.restore()
    os.kill(os.getpid(), signal.SIGTERM)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    checkpointer.step()


def test_a_stop_ends_independent_ranks_too(stretto_launch, tmp_path):
    report = stretto_launch(stop_with_a_busy_generator, tmp_path, independent=[1], check=False)
    assert report.status == 128 + signal.SIGTERM
    assert "stopped by SIGTERM after step 1, which is saved" in report.output


class Scaler(stretto.Actor):
    def scale(self, values, factor, label):
        if label is None:
            raise ValueError("no label")
        return {label: values * factor}


def talk_to_cpp():
    world = stretto.join()
    world.spawn(Scaler, "scaler")
    total = world.find("total", rank=1)
    total.add.send(torch.ones(3), [1, 2.5])
    assert total.add.request(torch.ones(2), ()).result() == 8.5
    with pytest.raises(stretto.Error, match="add: C.. expects a tensor"):
        total.add.request(1, []).result()
    print("Python is content")


def test_python_and_cpp_actors_talk(stretto_launch):
    cpp = Path(os.environ["STRETTO_BUILD_DIR"], "tests/talking_rank")
    script = (
        'test "$RANK" = 1 && exec "$0"; cd "$1" && exec "$2" -c "import cases; cases.talk_to_cpp()"'
    )
    report = stretto_launch(["sh", "-c", script, cpp, Path(__file__).parent, sys.executable])
    assert "Python is content" in report.output and "C++ is content" in report.output


def diloco_in_one_process(islands, steps, every):
    models = [diloco.make_model() for _ in range(islands)]
    inner = [torch.optim.AdamW(each.parameters(), diloco.INNER_LR) for each in models]
    shared = diloco.make_model()
    outer = torch.optim.SGD(
        shared.parameters(), diloco.OUTER_LR, diloco.OUTER_MOMENTUM, nesterov=True
    )
    for step in range(steps):
        for number, (model, optimizer) in enumerate(zip(models, inner, strict=True)):
            x = diloco.batch_of(step, number)
            optimizer.zero_grad()
            (model(x) - x.sin()).square().mean().backward()
            optimizer.step()
        if (step + 1) % every == 0:
            for own, *copies in zip(*(x.parameters() for x in (shared, *models)), strict=True):
                own.grad = (own - torch.stack(copies)).mean(0).detach()
            outer.step()
            for model in models:
                model.load_state_dict(shared.state_dict())
    return models[0].state_dict()


def train_diloco(world, folder):
    return diloco.train(world, folder, size=2, steps=22, every=4).state_dict()


def test_diloco_matches_one_process_through_a_kill(stretto_launch, tmp_path):
    faults = ["kill:rank=0..3,step=10..15,in=backward"]
    report = stretto_launch(train_diloco, tmp_path, ranks=4, faults=faults, flags=["--threads=1"])
    expected = diloco_in_one_process(islands=2, steps=22, every=4)
    torch.testing.assert_close(report.results[0], expected, rtol=0, atol=1e-5)
    assert report.restarts == 1
    # It has gone on from a save, and not from the beginning.
    assert report.output.count("step 4: loss") == 1


def test_that_must_fail_since_its_fault_never_fires(stretto_launch):
    stretto_launch(["true"], faults=["kill:rank=1,step=3"])
