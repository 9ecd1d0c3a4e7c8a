"""Wrapped models beside the rest of PyTorch, and what wrap refuses."""

import copy

import pytest
import torch
from torch import distributed, nn
from torch.utils.data import DataLoader, DistributedSampler
from twins import Block, Net, Twins, expect_same_bits, rows, sgd

import stretto
from stretto import UsageError


def test_loading_sets_the_masters(sharding):
    both = Twins(sharding=sharding, precision="bf16")
    state = Net().state_dict()
    state = {key: torch.full_like(value, 1.001) for key, value in state.items()}
    assert both.model.load_state_dict(state).missing_keys == []
    expect_same_bits(both.engine.state_dict(), state)
    with pytest.raises(UsageError, match=r"lacks \['gain'\], and has too many: \['other'\]"):
        both.model.load_state_dict({key.replace("gain", "other"): x for key, x in state.items()})
    with pytest.raises(UsageError, match=r"'unused.bias' has the shape \[3\]"):
        both.model.load_state_dict(Net().state_dict() | {"unused.bias": torch.ones(3)})
    expect_same_bits(both.engine.state_dict(), state)


def test_a_tied_weight_loads_from_one_key_and_the_other_is_missing_as_in_pytorch():
    both = Twins()
    state = {key: x + 1 for key, x in Net().state_dict().items() if key != "blocks.2.up.weight"}
    assert both.model.load_state_dict(state, False) == both.twin.load_state_dict(state, False)
    both.check()


def test_autocast_gives_the_numbers_of_autocast(sharding):
    both = Twins(sharding=sharding, units=Block)
    with torch.autocast("cpu"):
        for model in (both.model, both.twin):
            for step in range(2):
                torch.clear_autocast_cache() if model is both.twin else None
                model(rows(step)).mean().backward()
    both.optimizer.step()
    both.twins_optimizer.step()
    both.check(2e-3)


@pytest.mark.parametrize(
    "when", ["model before", "model after", "units before", "units after", "forward after"]
)
def test_compiled_code_runs_inside_units(when):
    torch.compiler.reset()
    operators = []

    def backend(graph, inputs):
        operators.extend(node.target for node in graph.graph.nodes)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def compiled(model):
        if when.startswith("model"):
            return torch.compile(model, backend=backend)
        for block in model.blocks:
            if when.startswith("units"):
                block.compile(backend=backend)
            else:
                block.forward = torch.compile(block.forward, backend=backend)
        return model

    both = Twins()
    if when.endswith("before"):
        torch.manual_seed(0)
        both.model = compiled(Net())
        both.optimizer = sgd(both.model)
        both.engine = stretto.wrap(both.model, both.optimizer)
    else:
        both.model = compiled(both.model)
    both.model(rows(7)).mean().backward()
    both.model(rows(7)).mean().neg().backward()
    both.train().check()
    assert "tanh" in operators


class Rows:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        with pytest.raises(UsageError, match="forked process"):
            stretto.join().barrier()
        return rows(0, 12)[index]


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_loaders_workers_may_be_forked(world):
    both = Twins()
    sampler = stretto.Sampler(Rows(), global_batch=6, seed=4)
    loader = DataLoader(
        Rows(), batch_sampler=sampler, num_workers=2, multiprocessing_context="fork"
    )
    order = DistributedSampler(Rows(), num_replicas=1, rank=0, seed=4)
    for epoch in range(2):
        sampler.set_epoch(epoch)
        order.set_epoch(epoch)
        for batch, places in zip(loader, torch.tensor(list(order)).split(6), strict=True):
            both.model(batch).mean().backward()
            both.optimizer.step()
            both.step_twin(rows(0, 12)[places])
    both.check()


def test_a_process_group_may_be_live(world, folder):
    distributed.init_process_group(
        "gloo", f"file://{folder}/store", rank=world.rank, world_size=world.size
    )
    both = Twins()

    def forward(x):
        work = distributed.all_reduce(total := torch.ones(1), async_op=True)
        losses = both.model(x)
        work.wait()
        assert total == world.size
        return losses

    both.train(forward=forward).check()
    with pytest.raises(UsageError, match="place of DistributedDataParallel"):
        stretto.wrap(model := nn.parallel.DistributedDataParallel(Net()), sgd(model))
    distributed.destroy_process_group()


def test_what_the_ranks_could_not_share_is_refused():
    both = Twins()
    with pytest.raises(UsageError, match="wrapped already"):
        stretto.wrap(both.model, sgd(both.model))
    both.optimizer.add_param_group({"params": [outsider := torch.ones(1, requires_grad=True)]})
    (outsider * both.model(rows(0))).mean().backward()
    with pytest.raises(UsageError, match="not the model's"):
        both.optimizer.step()


def test_a_gradient_that_is_scaled_for_another_engine_is_refused():
    encoder, decoder = Twins(lambda: nn.Sequential(nn.Linear(12, 12))), Twins()
    loss = decoder.model(encoder.model(rows(0))).sum()
    with pytest.raises(UsageError, match="count is 1.5, and must be a whole number"):
        decoder.engine.backward(loss, 1.5)
    decoder.engine.backward(loss, torch.tensor(6.0))
    decoder.optimizer.step()
    with pytest.raises(UsageError, match="comes from another engine's backward"):
        encoder.optimizer.step()


def test_an_optimizers_hooks_see_whole_parameters():
    both, seen = Twins(sharding="zero1"), []
    for optimizer, model in [(both.optimizer, both.model), (both.twins_optimizer, both.twin)]:
        for register in (optimizer.register_step_pre_hook, optimizer.register_step_post_hook):
            register(lambda *_, layer=model.blocks[1].up: seen.append(layer.weight.clone()))
    both.train(1)
    torch.testing.assert_close(seen[:2], seen[2:])


def test_ranks_whose_rates_differ_are_named(world):
    both = Twins()
    both.optimizer.param_groups[0]["lr"] = world.rank / 2
    with pytest.raises(UsageError, match=r"lr .* is \[0.0\] on rank 0 and \[0.5\] on rank 1"):
        both.train()


@pytest.mark.parametrize(
    ("optimizer", "options", "cause"),
    [
        (lambda _: sgd(Net()), {}, "not the model's"),
        (sgd, {"sharding": "zero4"}, "one of ddp, zero1, zero2, fsdp"),
        (sgd, {"units": nn.Conv2d}, "holds only: Block, Dropout, Linear, ModuleList"),
        (sgd, {"units": nn.ModuleList}, "never called"),
        (sgd, {"units": "Block"}, "or a number, and got 'Block'"),
        (sgd, {"units": 0}, "least number"),
        (sgd, {"units": (), "recompute": True}, "recompute needs units"),
        (sgd, {"clip": -1}, "clip is -1"),
        (sgd, {"clip": "1"}, "must be a number"),
        (sgd, {"schedule": "gpipe"}, "need a pipeline"),
        (sgd, {"seed": 1.5}, "must be a whole number"),
        (sgd, {"seed": -1}, "seed is -1"),
        (sgd, {"shard_group": 5}, "do not divide"),
        (sgd, {"pipeline": 2}, "takes an nn.Sequential"),
        (sgd, {"initialise": print}, "meta device"),
    ],
)
def test_a_model_that_is_refused_can_still_be_wrapped(optimizer, options, cause):
    model = Net()
    with pytest.raises(UsageError, match=cause):
        stretto.wrap(model, optimizer(model), **options)
    start = copy.deepcopy(model.state_dict())
    engine = stretto.wrap(model, sgd(model), world=stretto.join().subset([stretto.join().rank]))
    expect_same_bits(engine.state_dict(), start)
