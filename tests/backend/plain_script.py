"""Trains as any PyTorch script would, in each way named, and compares that with one process.

Only the word in init_process_group is Stretto's.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

STEPS, BATCH, WIDTH = 3, 12, 12


def make_model():
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Linear(WIDTH, 24), nn.Tanh(), nn.Linear(24, WIDTH)) for _ in range(4)
    ]
    return nn.Sequential(*blocks)


def batches():
    generator = torch.Generator().manual_seed(1)
    return torch.randn(STEPS, 2, BATCH, WIDTH, generator=generator)


def make_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9, foreach=False)


def train(model, optimizer=None, steps=range(STEPS), shares=False, clips=True):
    optimizer = optimizer or make_optimizer(model)
    for step in steps:
        x, y = batches()[step]
        if shares:
            x, y = (each.chunk(dist.get_world_size())[dist.get_rank()] for each in (x, y))
        nn.functional.mse_loss(model(x), y).backward()
        if clips:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    return model


def sharded(mesh):
    from torch.distributed.fsdp import fully_shard

    model = make_model()
    for unit in [*model, model]:
        fully_shard(unit, mesh=mesh)
    return model


def line():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def grid():
    return init_device_mesh("cpu", (2, dist.get_world_size() // 2), mesh_dim_names=("a", "b"))


def ddp():
    return train(nn.parallel.DistributedDataParallel(make_model()), shares=True).module, True


def fsdp2():
    return train(sharded(line()), shares=True), True


def hsdp():
    return train(sharded(grid()), shares=True), True


def tensor_parallel():
    from torch.distributed.tensor import parallel

    model, mesh = make_model(), line()
    for block in model:
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        parallel.parallelize_module(block, mesh, plan)
    return train(model), True


def pipelining():
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    rank, ranks = dist.get_rank(), dist.get_world_size()
    part = make_model()[rank * 4 // ranks : (rank + 1) * 4 // ranks]
    stage = PipelineStage(part, rank, ranks, torch.device("cpu"))
    schedule = Schedule1F1B(stage, 4, nn.functional.mse_loss)
    optimizer = make_optimizer(part)
    for x, y in batches():
        schedule.step(*[x] * (rank == 0), target=y)
        optimizer.step()
        optimizer.zero_grad()
    return part, False


def checkpoints():
    """Saved under FSDP2, and loaded under HSDP."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    model = sharded(line())
    train(model, optimizer := make_optimizer(model), range(1), shares=True)
    state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
    dcp.async_save(state, checkpoint_id="saved").result()

    model = sharded(grid())
    optimizer = make_optimizer(model)
    state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id="saved")
    set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
    return train(model, optimizer, range(1, STEPS), shares=True), True


def main():
    dist.init_process_group("stretto")
    for way in sys.argv[1:]:
        model, clips = globals()[way]()
        expected = train(make_model(), clips=clips).state_dict()
        for name, value in model.state_dict().items():
            whole = value.full_tensor() if hasattr(value, "full_tensor") else value
            torch.testing.assert_close(whole, expected[name], rtol=0, atol=1e-5)
            assert not torch.allclose(whole, make_model().state_dict()[name], rtol=0, atol=1e-4)
        os.write(1, f"{way} matches\n".encode())
    assert "stretto" not in sys.modules
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
