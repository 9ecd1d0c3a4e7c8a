"""Runs the same code on FairScale and DeepSpeed and on Stretto, on 2 ranks, and compares them."""

import copy
import io
import types
import warnings

import deepspeed
import fairscale.nn
import fairscale.optim
import torch
from torch import distributed, nn

import stretto
import stretto.fairscale

distributed.init_process_group("gloo")
RANK, RANKS = distributed.get_rank(), distributed.get_world_size()
REAL = types.SimpleNamespace(
    OSS=fairscale.optim.OSS, ShardedDataParallel=fairscale.nn.ShardedDataParallel
)


def make():
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(2)]
    return nn.Sequential(*blocks, nn.Linear(8, 3))


def loss_of(model, key):
    rows = torch.randn(12, 8, generator=torch.Generator().manual_seed(key)).chunk(RANKS)[RANK]
    return (model(rows) - rows[:, :3].sin()).square().mean()


def shared(value):
    """From rank 0, through a file's bytes."""
    torch.save(value, file := io.BytesIO())
    distributed.broadcast_object_list(box := [file.getvalue()])
    return torch.load(io.BytesIO(box[0]))


def with_oss(library, wrapper, steps, state=None):
    optimizer = library.OSS((plain := make()).parameters(), optim=torch.optim.AdamW, lr=0.01)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    if wrapper == "sdp":
        model = library.ShardedDataParallel(plain, optimizer, reduce_buffer_size=0)
    else:
        model = nn.parallel.DistributedDataParallel(plain)
    if state:
        model.load_state_dict(state[0])
        optimizer.load_state_dict(copy.deepcopy(state[1]))
    seen = []
    for step in steps:
        model.zero_grad()
        with model.no_sync():
            loss_of(model, 100 + step).backward()
        (loss := loss_of(model, step)).backward()
        seen += [loss.item(), optimizer.clip_grad_norm(0.3).item()]
        optimizer.step()
        schedule.step()
    optimizer.consolidate_state_dict()
    return seen, shared((model.state_dict(), optimizer.state_dict()) if RANK == 0 else None)


def expect_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)


def oss_gives_fairscales_losses_and_loads_its_state():
    for wrapper in ("sdp", "ddp"):
        theirs, state = with_oss(REAL, wrapper, range(20))
        ours, own_state = with_oss(stretto.fairscale, wrapper, range(20))
        expect_close(ours, theirs)
        later, _ = with_oss(REAL, wrapper, range(20, 25), state)
        for each in (state, own_state):
            expect_close(with_oss(stretto.fairscale, wrapper, range(20, 25), each)[0], later)


def fsdp_gives_the_losses_of_ddp():
    """FairScale's own needs a GPU."""
    library = stretto.fairscale

    def build():
        plain = make()
        library.checkpoint_wrapper(plain[0])
        with library.enable_wrap(wrapper_cls=library.FullyShardedDataParallel):
            plain[1] = library.auto_wrap(
                plain[1], lambda module, recurse, **_: recurse or isinstance(module, nn.Linear)
            )
            plain[0] = library.wrap(plain[0])
            return library.wrap(plain, flatten_parameters=True)

    def train(model, optimizer, steps):
        scaler, seen = library.ShardedGradScaler(), []
        for step in steps:
            optimizer.zero_grad()
            scaler.scale(loss := loss_of(model, step)).backward()
            scaler.unscale_(optimizer)
            seen += [loss.item(), nn.utils.clip_grad_norm_(model.parameters(), 0.3).item()]
            scaler.step(optimizer)
            scaler.update()
        return seen

    ddp, first, second = nn.parallel.DistributedDataParallel(make()), build(), build()
    ddps, firsts, seconds = (torch.optim.AdamW(x.parameters(), 0.01) for x in (ddp, first, second))
    assert isinstance(first.module[1][0], type(first))
    expect_close(train(first, firsts, range(10)), train(ddp, ddps, range(10)))
    with first.summon_full_params():
        expect_close(shared(first.state_dict()), ddp.module.state_dict())
    whole = shared(first.gather_full_optim_state_dict(firsts))
    assert whole["state"][0]["exp_avg"].shape == (3, 8)  # The outermost's own come first.
    for each in whole["state"].values():
        each["step"] = [each["step"]] * RANKS
    assert stretto.engine_of(second).world.size == RANKS
    second.load_state_dict(shared(first.state_dict()))
    seconds.load_state_dict(second.get_shard_from_optim_state_dict(whole))
    later = train(ddp, ddps, range(10, 15))
    expect_close(train(second, seconds, range(10, 15)), later)
    first.load_state_dict(ddp.module.state_dict())
    expect_close(loss_of(first, 0), loss_of(ddp, 0))


def a_checkpointed_norm_counts_each_batch_once():
    states = []
    for wrapper in (fairscale.nn.checkpoint_wrapper, stretto.fairscale.checkpoint_wrapper):
        model = nn.Sequential(make()[0], wrapper(nn.Sequential(nn.BatchNorm1d(8))), make()[2])
        loss_of(model, 0).backward()
        states.append([*model.buffers(), *(each.grad for each in model.parameters())])
    expect_close(*states)


SCHEDULES = [
    {"type": "WarmupDecayLR", "params": {"warmup_max_lr": 0.02, "total_num_steps": 18}},
    {"type": "WarmupCosineLR", "params": {"total_num_steps": 18, "warmup_type": "linear"}},
    {"type": "WarmupLR", "params": {"warmup_min_lr": 0.001}},
]


def configs_give_deepspeeds_losses():
    for stage, schedule in zip((2, 3, 1), SCHEDULES, strict=True):
        adam = {"lr": 0.01, "betas": [0.8, 0.9], "weight_decay": 0.1, "torch_adam": True}
        config = {
            "train_batch_size": 24,
            "gradient_accumulation_steps": 2,
            "gradient_clipping": 0.3,
            "optimizer": {"type": "Adam", "params": adam},
            "scheduler": schedule | {"params": schedule["params"] | {"warmup_num_steps": 4}},
            "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000},
        }
        plain, theirs, ours = make(), [], []
        engine, *_ = deepspeed.initialize(
            model=plain, model_parameters=plain.parameters(), config=copy.deepcopy(config)
        )
        for key in range(40):
            theirs.append((loss := loss_of(engine, key)).item())
            engine.backward(loss)
            engine.step()

        with warnings.catch_warnings(action="ignore"):
            options = stretto.deepspeed.options(config)
        optimizer = options.optimizer((model := make()).parameters())
        scheduler = options.scheduler(optimizer)
        stretto.wrap(model, optimizer, **options)
        assert options.batch(RANKS) == (6, 2)
        for key in range(40):
            ours.append((loss := loss_of(model, key)).item())
            (loss / 2).backward()
            if key % 2:
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
        expect_close(ours, theirs)


for check in (
    oss_gives_fairscales_losses_and_loads_its_state,
    fsdp_gives_the_losses_of_ddp,
    a_checkpointed_norm_counts_each_batch_once,
    configs_give_deepspeeds_losses,
):
    check()
    print("passed", check.__name__, flush=True)
