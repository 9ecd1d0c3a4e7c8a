"""Any optimizer gives the numbers of one process, and is saved like the usual ones."""

import copy
import io
import weakref
from functools import partial

import pytest
import torch
from loops import Script, compare
from torch import nn, optim
from torch.utils.flop_counter import FlopCounterMode
from twins import expect_same_bits, sgd

import stretto


class Clipping(optim.SGD):
    def step(self):
        nn.utils.clip_grad_norm_([each for g in self.param_groups for each in g["params"]], 0.05)
        return super().step()


class Lamb(optim.Optimizer):
    """It reads its parameters' shapes and attributes, and assigns new tensors to its state."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})

    def step(self):
        for each in self.param_groups[0]["params"]:
            if each.grad is None:
                continue
            state = self.state[each]
            state["step"] = state.get("step", 0) + 1
            state["mean"] = 0.9 * state.get("mean", torch.zeros_like(each)) + each.grad
            update = state["mean"] / state["step"] + (0.1 * each.data if each.dim() > 1 else 0)
            rate = self.param_groups[0]["lr"] * getattr(each, "rate", 1)
            each.data = each.data - rate * each.data.norm() / update.norm() * update


def lamb(model):
    model.head.weight.rate = 3
    return Lamb(model.parameters())


def of_all(kind, **settings):
    return lambda model: kind(model.parameters(), **settings)


KINDS = {
    "adamw": of_all(optim.AdamW, lr=0.01),
    "adafactor": of_all(optim.Adafactor),
    "clipping": of_all(Clipping, lr=0.3, momentum=0.5),
    "lamb": lamb,
}


@pytest.fixture(params=KINDS)
def kind(request):
    return KINDS[request.param]


def test_an_optimizer_of_any_kind(sharding, kind):
    compare(lambda s: s.train(3), optimizer=kind, sharding=sharding)


def test_in_16_bits_it_steps_the_master_weights(kind):
    s = compare(lambda s: s.train(2), optimizer=kind, precision="bf16", tolerance=0.03)
    weight = s.model.state_dict()["layers.0.weight"]
    assert not weight.equal(weight.bfloat16().float())


def test_it_keeps_the_models_parameters_and_only_a_share_of_the_state(world, sharding):
    s = Script(
        {"sharding": sharding}, lambda: nn.Sequential(nn.Linear(12, 512, bias=False)), lamb_alone
    )
    s.train(1)
    (weight,) = s.optimizer.param_groups[0]["params"]
    assert weight is s.model[0].weight
    held = s.optimizer.state[weight]["mean"].placed.local().untyped_storage().nbytes()
    assert held == 4 * 12 * 512 / (1 if sharding == "ddp" else world.size)


def lamb_alone(model):
    return Lamb(model.parameters())


def test_muon_beside_adamw_made_after_the_wrap(sharding):
    def run(s):
        matrices = [layer.weight for layer in s.model.layers]
        others = [each for each in s.model.parameters() if all(each is not x for x in matrices)]
        optimizers = optim.Muon(matrices, lr=0.02), optim.AdamW(others)
        for _ in range(3):
            s.backward()
            for each in optimizers:
                each.step()
                each.zero_grad()
        assert s.engine is None or s.engine.last_step.step == 3

    # Muon rounds to bf16, which turns the last bit of a sum into a part in 256.
    compare(run, optimizer=None, sharding=sharding, tolerance=1e-3)


@pytest.mark.parametrize("nesterov", [False, True])
def test_the_job_orthogonalises_each_matrix_once(world, sharding, nesterov):
    def muon(model):
        return optim.Muon([x for x in model.parameters() if x.dim() == 2], nesterov=nesterov)

    def run(s):
        s.train()
        s.backward()
        with FlopCounterMode(display=False) as counter:
            s.optimizer.step()
        flops = torch.tensor(counter.get_total_flops())
        s.note(world.all_reduce(flops) if s.engine else flops)
        s.note(*(each["momentum_buffer"] for each in s.optimizer.state.values()))

    compare(run, optimizer=muon, sharding=sharding, tolerance=1e-3)


def test_one_optimizer_accumulates_while_another_steps(sharding):
    def run(s):
        quick, slow = sgd(s.model.layers), sgd(s.model.head)
        for step in range(4):
            s.backward()
            for each in [quick, slow][: 1 + step % 2]:
                each.step()
                each.zero_grad()

    compare(run, optimizer=None, sharding=sharding)


def test_lbfgs_searches_on_the_mean_loss(sharding):
    def run(s):
        x = s.batch()

        def closure():
            s.optimizer.zero_grad()
            loss = s.model(x).mean()
            loss.backward()
            return loss

        s.note(s.optimizer.step(closure), s.optimizer.step(closure))

    searching = of_all(optim.LBFGS, max_iter=2, line_search_fn="strong_wolfe")
    compare(run, optimizer=searching, sharding=sharding)


def test_an_optimizer_that_adds_noise_keeps_the_replicas_alike(world):
    class Noisy(optim.SGD):
        def step(self):
            for each in self.param_groups[0]["params"]:
                each.data.add_(torch.randn(each.shape))

    s = Script({"sharding": "ddp"}, optimizer=of_all(Noisy))
    torch.manual_seed(world.rank)
    s.train()
    weights = world.all_gather(s.model.head.weight.detach())
    assert (weights == weights[0]).all()


def test_a_replaced_optimizer_is_freed_and_its_successor_saved(folder):
    s = Script({}, optimizer=KINDS["adamw"])
    s.train()
    old = weakref.ref(s.optimizer)
    s.optimizer = KINDS["adamw"](s.model)
    s.train(3)
    assert old() is None
    s.optimizer.state.clear()
    s.train(1)
    resumed = Script({}, optimizer=KINDS["adamw"])
    for each in (s, resumed):
        checkpointer = stretto.Checkpointer(each.engine, folder)
        checkpointer.restore() or checkpointer.step()
        checkpointer.save()
        checkpointer.close()
    expect_same_bits(resumed.optimizer.state_dict()["state"], s.optimizer.state_dict()["state"])


def test_an_update_by_hand(sharding):
    def run(s):
        for _ in range(2):
            s.backward()
            with torch.no_grad():
                for each in s.model.parameters():
                    each -= 0.1 * each.grad
            s.model.zero_grad()

    compare(run, optimizer=None, sharding=sharding)


def test_a_state_dict_goes_through_a_file(sharding, kind):
    def run(s):
        s.train()
        torch.save(s.optimizer.state_dict(), file := io.BytesIO())
        weights = copy.deepcopy(s.model.state_dict())
        s.train()
        s.optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        s.model.load_state_dict(weights)
        s.train()

    compare(run, optimizer=kind, sharding=sharding)


@pytest.mark.parametrize("has_second", [False, True])
def test_a_checkpoint_resumes_on_another_layout(folder, kind, has_second):
    def start(sharding):
        s = Script({"sharding": sharding}, optimizer=kind)
        second = optim.Adam(s.model.head.parameters()) if has_second else None
        s.go_on = partial(s.train, after_step=lambda: second and second.step())
        return s, stretto.Checkpointer(s.engine, folder)

    first, checkpointer = start("fsdp")
    checkpointer.restore()
    first.go_on()
    checkpointer.step()
    checkpointer.save()
    checkpointer.close()
    for sharding in ("zero1", "ddp"):
        s, checkpointer = start(sharding)
        assert checkpointer.restore() == 1
        checkpointer.close()
        expect_same_bits(s.optimizer.state_dict()["state"], first.optimizer.state_dict()["state"])
    s.batches = first.batches
    for each in (s, first):
        each.go_on()
    torch.testing.assert_close(s.engine.state_dict(), first.engine.state_dict())
