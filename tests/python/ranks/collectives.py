"""The collectives of a World, and gradients through them against one process."""

import pytest
import torch
from torch import nn
from twins import Net, rows, sgd

import stretto


@pytest.mark.parametrize("is_async", [False, True])
def test_each_call_gives_its_result(world, is_async):
    def call(name, *arguments):
        if is_async:
            return getattr(world, f"{name}_async")(*arguments).wait()
        return getattr(world, name)(*arguments)

    rank, size = world.rank, world.size
    table = torch.arange(float(size * size)).view(size, size)
    own, column, mean = table[rank], table[:, rank], table.mean(0)
    assert call("reduce", own.clone(), 1, "average").equal(mean if rank == 1 else own)
    assert call("gather", own, 1).equal(table if rank == 1 else table[:0])
    assert call("scatter", own, 1) == table[1, rank]
    assert call("all_to_all", own).equal(column)
    assert call("all_gather_into", torch.empty(size, size), own).equal(table)
    assert call("reduce_scatter_into", torch.empty(()), own, "average") == mean[rank]
    to_first, from_all = [size] + [0] * (size - 1), [size * (rank == 0)] * size
    output = call("all_to_all_into", torch.empty(sum(from_all)), own, to_first, from_all)
    assert output.equal(table.flatten()[: len(output)])

    sent = world.send_async(own, (rank + 1) % size, 5)
    call("receive", received := torch.empty(size), (rank - 1) % size, 5)
    sent.wait()
    assert sent.is_ready() and received.equal(table[rank - 1])


def test_a_contrastive_loss_trains_as_in_one_process(world, sharding):
    def train(ranks, rank):
        torch.manual_seed(0)
        model = Net()
        optimizer = sgd(model)
        owner = stretto.wrap(model, optimizer, sharding=sharding) if ranks > 1 else model
        for step in range(3):
            own = rows(step, 12).chunk(ranks)[rank]
            queries, keys = (model(each).reshape(len(own), -1) for each in (own, own.flip(1)))
            centre = keys.mean(0) / ranks
            if ranks > 1:
                keys, centre = world.all_gather(keys).flatten(0, 1), world.all_reduce(centre)
            labels = torch.arange(len(own)) + rank * len(own)
            nn.functional.cross_entropy((queries - centre) @ keys.T, labels).backward()
            optimizer.step()
            optimizer.zero_grad()
        return owner.state_dict()

    torch.testing.assert_close(train(world.size, world.rank), train(1, 0))


def test_a_gradient_penalty_passes_through(world):
    inputs = torch.arange(1.0, world.size + 1, requires_grad=True)
    own = inputs[world.rank].detach().requires_grad_()
    for leaf, loss in [
        (inputs, world.size * inputs.sum() ** 3),
        (own, world.all_gather(own).sum() ** 3),
    ]:
        (slope,) = torch.autograd.grad(loss, leaf, create_graph=True)
        slope.square().sum().backward()
    torch.testing.assert_close(own.grad, inputs.grad[world.rank])


def test_a_parameter_is_set_and_stays_a_leaf(world):
    weight = nn.Parameter(torch.full((2, 2), float(world.rank)))
    world.broadcast(weight, 1)
    world.all_reduce(weight[0])
    assert weight.is_leaf and weight.tolist() == [[world.size] * 2, [1, 1]]


def test_16_bit_gradients_keep_their_type(world):
    own = torch.ones(2, dtype=torch.bfloat16, requires_grad=True)
    world.all_gather(own).sum().backward()
    torch.testing.assert_close(own.grad, torch.full_like(own, world.size))


def test_overwriting_what_backward_needs_is_an_error(world):
    result = world.all_reduce(torch.ones(2, requires_grad=True).exp())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()
