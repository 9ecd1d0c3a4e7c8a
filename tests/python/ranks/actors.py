"""Actors in Python, their supervision, strategies, and publishing."""

import asyncio
import collections
import copy
import dataclasses
import fractions
import gc
import threading
import time

import pytest
import torch
from torch import nn

import stretto


@pytest.fixture
def name(request):
    return request.node.name


@pytest.fixture
def peer(world):
    return (world.rank + 1) % world.size


@dataclasses.dataclass
class Batch:
    tokens: torch.Tensor
    again: torch.Tensor


class Strange(Exception):
    def __init__(self, one, two):
        super().__init__(f"{one} and {two}")


class Echo(stretto.Actor):
    def __init__(self):
        self.seen = []
        self.name = "a subclass may use any attribute"

    def echo(self, /, *values, **keywords):
        return values, keywords

    def note(self, value):
        self.seen.append((self.sender, value))

    async def note_later(self, value):
        self.seen.append((self.sender, value))
        await asyncio.sleep(0.01)

    def notes(self, sender):
        return [value for rank, value in self.seen if rank == sender]

    def divide(self, x):
        return 1 / x

    def raise_strange(self):
        raise Strange(1, 2)

    def unsendable(self):
        return threading.Lock()

    async def never(self):
        await asyncio.Event().wait()

    async def ask(self, other, value):
        return await other.echo.request(value)

    async def total(self, value):
        return await self.world.all_reduce_async(torch.tensor(value))

    async def await_cancelled(self):
        task = asyncio.create_task(asyncio.sleep(5))
        task.cancel()
        await task

    async def in_thread(self):
        return await asyncio.to_thread(sum, [1, 2])


@pytest.fixture
def echo(world, name, peer):
    world.spawn(Echo, name)
    return world.find(name, rank=peer)


def test_values_arrive_as_they_were_sent(echo):
    cycle = [1]
    cycle.append(cycle)
    plain = [None, True, 1, -(2**70), 0.5, "é\udc80", b"\xff", (1, [2]), {1: {"a": ()}}, {3}]
    plain += [fractions.Fraction(1, 3), collections.OrderedDict(a=1), torch.bfloat16]
    values, keywords = echo.echo.request(*plain, self=1, cycle=cycle).result()
    assert list(values) == plain and list(map(type, values)) == list(map(type, plain))
    assert keywords["self"] == 1 and keywords["cycle"][1][1][0] == 1


def test_tensors_of_any_kind_are_copied_as_they_are_sent(echo):
    big = torch.arange(1 << 20, dtype=torch.float)
    sent = [big, big.view(1024, -1).T, torch.tensor(3), torch.empty(0, 2), torch.tensor([True])]
    sent += [
        torch.ones(2, dtype=torch.bfloat16),
        torch.tensor([1j]).conj(),
        torch.eye(2).to_sparse(),
    ]
    expected = [each.clone() for each in sent]
    reply = echo.echo.request(*sent, Batch(big, big), nn.Linear(2, 2), nn.Parameter(torch.ones(1)))
    big.zero_()
    *tensors, batch, module, parameter = reply.result()[0]
    torch.testing.assert_close(tensors, expected, rtol=0, atol=0)
    assert batch.tokens is batch.again and batch.tokens.equal(expected[0])
    assert isinstance(module.weight, nn.Parameter) and parameter.tolist() == [1]


def test_tensors_are_not_pickled(world, echo, monkeypatch):
    world.barrier()  # This rank's actors may still be answering for the last test.
    monkeypatch.setattr(torch.Tensor, "__reduce_ex__", None)
    values, _ = echo.echo.request(torch.ones(2), Batch(torch.ones(1), torch.zeros(1))).result()
    assert values[0].tolist() == [1, 1] and values[1].again.tolist() == [0]
    stretto.join().barrier()


def test_what_the_parts_of_a_message_share_stays_shared(echo):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    (model,), keywords = echo.echo.request(model, optimizer=optimizer).result()
    assert model.weight is keywords["optimizer"].param_groups[0]["params"][0]


def test_awaiting_what_was_cancelled_is_an_error_of_the_handler(echo):
    with pytest.raises(stretto.Error, match="had been cancelled"):
        echo.await_cancelled.request().result()


def test_a_senders_messages_start_in_order(world, echo):
    for value in range(300):
        (echo.note if value % 3 else echo.note_later).send(value)
    assert echo.notes.request(world.rank).result() == list(range(300))


def test_an_exception_reaches_the_caller_with_its_traceback(echo, peer):
    with pytest.raises(ZeroDivisionError) as raised:
        echo.divide.request(0).result()
    assert f"on rank {peer} raised" in str(raised.value.__cause__)
    assert "return 1 / x" in str(raised.value.__cause__)
    with pytest.raises(stretto.Error, match=r"(?s)raise Strange\(1, 2\).*Strange: 1 and 2"):
        echo.raise_strange.request().result()
    with pytest.raises(TypeError, match="pickle"):
        echo.unsendable.request().result()
    with pytest.raises(stretto.UsageError, match="no message 'devide'; did you mean 'divide'"):
        echo.devide.request(1).result()
    with pytest.raises(stretto.UsageError, match="no message 'spawn'"):
        echo.spawn.request().result()
    assert echo.divide.request(4).result() == 0.25


def test_a_request_ends_at_its_timeout(echo, name):
    reply = echo.never.request(timeout=0.3)
    with pytest.raises(stretto.TimeoutError):
        reply.result(timeout=0)
    with pytest.raises(stretto.TimeoutError, match=name):
        reply.result()


def test_asyncio_awaits_replies_and_a_reference_travels(world, echo, name):
    async def main():
        return await asyncio.gather(echo.ask.request(world.find(name), 5), echo.in_thread.request())

    for _ in range(2):
        assert asyncio.run(main()) == [((5,), {}), 3]


def test_an_actor_awaits_a_collective_beside_the_programs(world, echo, name):
    own = torch.tensor(100)
    if world.rank == 0:
        world.all_reduce(own)
    reply = world.find(name).total.request(1)
    if world.rank != 0:
        world.all_reduce(own)
    assert (reply.result(), own) == (world.size, 100 * world.size)


def test_actors_answer_while_their_rank_trains(world, echo):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    stretto.wrap(model, optimizer)
    for _ in range(5):
        loss = model(torch.ones(2, 8)).sum()
        reply = echo.echo.request(model[0].weight)
        loss.backward()
        assert reply.result()[0][0].equal(model[0].weight)
        optimizer.step()


class Gate(stretto.Actor):
    def __init__(self, opened):
        self.opened = opened

    def take(self, _tensor):
        assert self.opened.wait(60)


def test_a_full_mailbox_holds_its_sender_back(world, name):
    opened = threading.Event()
    gate = world.spawn(Gate, name, opened)
    gate.take.send(torch.empty(16 << 20, dtype=torch.uint8))
    with pytest.raises(stretto.TimeoutError, match="room in the mailbox"):
        gate.take.request(None, timeout=0.1).result()
    opened.set()
    gate.take.request(None).result()


class Worker(stretto.Actor):
    def __init__(self, log, number):
        self.log, self.number = log, number

    def crash(self):
        raise KeyError("lost")

    def crash_later(self):
        self.after(0, self.crash)

    def which(self):
        return self.number

    def on_stop(self):
        self.log.append(f"worker {self.number} stopped")


class Boss(stretto.Actor):
    def __init__(self, log, child, restarts):
        self.log, self.child, self.restarts, self.number = log, child, restarts, 0

    def on_start(self):
        self.spawn(Worker, self.child, self.log, self.number)

    async def on_failure(self, child, error):
        self.log.append(f"{child == self.child} {error!r}")
        await asyncio.sleep(0.01)
        self.number += 1
        if self.restarts:
            self.on_start()
        return self.restarts

    def on_stop(self):
        self.log.append("boss stopped")


class Owner(Boss):
    def on_start(self):
        self.spawn(Boss, self.child + " boss", self.log, self.child, False)

    def on_failure(self, child, error):
        self.log.append(f"{child.split()[-1]} {error!r}")
        return True


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_a_parent_restarts_its_child_which_keeps_its_mailbox(world, name):
    log = []
    boss, worker = world.spawn(Boss, name, log, name + " child", True), world.find(name + " child")
    worker.crash.send()
    assert worker.which.request().result() == 1
    worker.crash_later.send()
    wait_for(lambda: worker.which.request().result() == 2)
    boss.stop.send()
    wait_for(lambda: len(log) == 4)
    assert log == 2 * ["True KeyError('lost')"] + ["worker 2 stopped", "boss stopped"]
    with pytest.raises(stretto.Error, match="has stopped"):
        worker.which.request().result()
    assert world.spawn(Worker, name, log, 7).which.request().result() == 7


def test_a_failure_that_a_parent_leaves_passes_upwards(world, name):
    log = []
    world.spawn(Owner, name, log, name + " child", False)
    world.find(name + " child").crash.send()
    wait_for(lambda: len(log) == 2)
    assert log == ["True KeyError('lost')", "boss KeyError('lost')"]
    with pytest.raises(stretto.Error, match="has stopped"):
        world.find(name + " child").which.request().result()


class Clock(stretto.Actor):
    def __init__(self, log):
        self.log = log

    async def on_start(self):
        self.after(0.02, self.log.append, "late")
        self.after(0.01, self.log.append, "cancelled").cancel()
        self.after(0, self.log.append, "soon")


def test_timers_fire_in_order_unless_cancelled(world, name):
    log = []
    world.spawn(Clock, name, log)
    wait_for(lambda: "late" in log)
    assert log == ["soon", "late"]


def test_misuse_of_actors_is_named(world, name, echo):
    for call, words in [
        (lambda: world.spawn(Echo, name), "already has an actor"),
        (lambda: world.spawn(dict, "other"), "subclass of stretto.Actor"),
        (lambda: world.spawn(Echo, "stretto.mine"), "cannot name an actor"),
        (lambda: world.find(name, rank=world.size), "there is no rank"),
        (lambda: echo.echo(1), r"write echo.send\("),
        (lambda: echo.echo.request(timeout=-1), "a timeout is"),
        (lambda: Echo().stop(), "use on_start"),
    ]:
        with pytest.raises(stretto.UsageError, match=words):
            call()


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 70), nn.BatchNorm1d(70).eval(), nn.Tanh(), nn.Linear(70, 3))


class Tripling(stretto.Strategy):
    def __init__(self):
        self.calls = []

    async def reduce_gradient(self, exchange):
        self.calls.append(("reduce", exchange.step))
        total = await exchange.ranks.all_reduce_async(exchange.whole * 3)
        exchange.shard += total[exchange.offset : exchange.offset + len(exchange.shard)]

    async def gather_weights(self, exchange):
        self.calls.append(("gather", exchange.step))
        await super().gather_weights(exchange)

    async def after_update(self, step, weights):
        self.calls.append(("update", step))
        if step > 0:
            weights["3.bias"] = weights["3.bias"] + step


@pytest.mark.parametrize("offload", [False, True])
def test_a_strategy_decides_the_gradient_and_the_weights(world, sharding, offload):
    model, plain, strategy = make_model(), make_model(), Tripling()
    # Each optimizer has half of the model, and the strategy hears of a step once.
    optimizers = [torch.optim.SGD(part.parameters(), 0.01) for part in (model[:2], model[2:])]
    engine = stretto.wrap(model, optimizers, sharding=sharding, strategy=strategy, offload=offload)
    for step in 1, 2, 3:
        batches = [torch.full((2, 5), 0.1 * index + step) for index in range(2 * world.size - 1)]
        for x in batches[world.rank :: world.size]:
            engine.backward(model(x).square().sum(), 2)
        for each in optimizers:
            each.step()
        plain(torch.cat(batches)).square().sum(1).mean().backward()
        with torch.no_grad():
            for each in plain.parameters():
                each -= 0.03 * each.grad
            plain[3].bias += step
        plain.zero_grad()
    torch.testing.assert_close(engine.state_dict(), plain.state_dict(), rtol=1e-5, atol=1e-5)
    steps = {kind: [x for own, x in strategy.calls if own == kind] for kind in ("reduce", "update")}
    assert steps["update"] == [0, 1, 2, 3] and set(steps["reduce"]) == {1, 2, 3}
    assert any(kind == "gather" for kind, _ in strategy.calls) == (sharding != "ddp")


def test_a_strategy_hears_of_a_step_that_not_every_optimizer_takes(world):
    model, strategy = make_model(), Tripling()
    first, _ = optimizers = [torch.optim.SGD(x.parameters(), 0.01) for x in (model[:2], model[2:])]
    stretto.wrap(model, optimizers, strategy=strategy)
    for stepping in [first], [first], optimizers:
        model.zero_grad()
        model(torch.ones(2, 5)).sum().backward()
        for each in stepping:
            each.step()
    assert [step for kind, step in strategy.calls if kind == "update"] == [0, 1, 2, 3]


def test_a_strategy_ends_with_its_engine_and_a_misspelt_one_is_named(world):
    strategy = stretto.Strategy()
    stretto.wrap(make_model(), strategy=strategy).finish()
    thread = strategy._stretto_cell.thread
    gc.collect()
    thread.join(60)
    assert not thread.is_alive()

    class Misspelt(stretto.Strategy):
        async def reduce_gradients(self, exchange): ...

    with pytest.raises(stretto.UsageError, match="did you mean 'reduce_gradient'"):
        stretto.wrap(make_model(), strategy=Misspelt())


def test_a_pull_fills_tied_tensors_and_fails_on_all_of_an_engines_ranks(world, name):
    def tied():
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        model[1].weight = model[0].weight
        return model

    learner, plain, sharded = tied(), tied(), tied()
    publisher = stretto.Publisher(stretto.wrap(learner), name)
    publisher.publish(1)
    stretto.wrap(sharded)
    subscriber = stretto.Subscriber(name, 0)
    assert subscriber.pull(plain.state_dict()) == 1
    assert plain[1].weight.equal(learner[1].weight)
    with pytest.raises(stretto.TimeoutError):
        subscriber.pull(sharded, 2 if world.rank == 0 else 1, timeout=0)
    assert subscriber.pull(sharded) == 1
    world.barrier()


def test_a_generator_of_any_layout_pulls_only_its_slice(world, sharding, name):
    def wide():
        return nn.Sequential(nn.Linear(300, 400), nn.BatchNorm1d(400), nn.Linear(400, 500))

    learner = wide()
    learner[1].running_mean += 1
    engine = stretto.wrap(learner, sharding=sharding)
    publisher = stretto.Publisher(engine, name)
    publisher.publish(3)
    published = copy.deepcopy(learner).state_dict()
    with torch.no_grad():
        learner[0].weight += 1
    whole_bytes = sum(each.nbytes for each in published.values())

    def pulled(target, **options):
        subscriber = stretto.Subscriber(name, world.size - 1)
        assert subscriber.pull(target, **options) == 3
        return subscriber.received_bytes

    plain, sharded = wide(), wide()
    stretto.wrap(sharded)
    assert pulled(plain) < 1.05 * whole_bytes
    assert pulled(sharded) < 1.05 * whole_bytes / world.size
    for each in plain, sharded:
        torch.testing.assert_close(each.state_dict(), published, rtol=0, atol=0)
    parts = {"0.weight": torch.empty(100, 300), "2.weight": torch.empty(150, 500).T}
    received = pulled(parts, parts={"0.weight": (0, 250), "2.weight": (-1, 50)})
    assert received < 1.05 * sum(each.nbytes for each in parts.values())
    assert parts["0.weight"].equal(published["0.weight"][250:350])
    assert parts["2.weight"].equal(published["2.weight"][:, 50:200])

    before = copy.deepcopy(parts)
    for target, options, error, words in [
        ({**parts, "0.bias": torch.empty(1)}, {}, stretto.UsageError, "has the shape"),
        ({"9.bias": torch.empty(1)}, {}, stretto.UsageError, "publish no"),
        (parts, {"parts": {"0.weight": (0, 301)}}, stretto.UsageError, "no part"),
        (parts, {"at_least": 4, "timeout": 0.05}, stretto.TimeoutError, "no version of 4"),
    ]:
        with pytest.raises(error, match=words):
            pulled(target, **options)
    torch.testing.assert_close(parts, before, rtol=0, atol=0)
    with pytest.raises(stretto.UsageError, match="must be 4 or more"):
        publisher.publish(3)


def test_microbatches_may_be_a_lazy_dataset(world):
    class Lazy(torch.utils.data.Dataset):
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return torch.full((2, 5), float(index)), torch.zeros(2, 3)

    model, loss = make_model(), nn.functional.mse_loss
    expected = sum(loss(model(Lazy()[x][0]), Lazy()[x][1]).item() for x in range(3)) / 3
    assert stretto.wrap(model).evaluate(Lazy(), loss) == pytest.approx(expected, abs=1e-6)
