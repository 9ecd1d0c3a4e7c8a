"""PyTorch's own ways to spread a model. Each imports only what it needs, to start quickly."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, distributed, nn

from .gpt import Gpt, mean_loss
from .llama import Llama
from .recipe import Setup, Trainer, adamw, clip_split, compile_layers, data_parallel


def floor(model: Gpt, setup: Setup) -> Trainer:
    """Each rank trains on its share of the batch, and never communicates."""
    return data_parallel(model, adamw(model), setup)


def torch_ddp(model: Gpt, setup: Setup) -> Trainer:
    wrapped = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    return data_parallel(wrapped, adamw(model), setup, no_sync=wrapped.no_sync)


def fsdp2(model: Gpt | Llama, setup: Setup, keeps: bool = False) -> Trainer:
    """With `keeps`, it gathers and reduces once a step."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = mesh_of(setup)
    policy = MixedPrecisionPolicy(setup.compute_type, torch.float32 if setup.compute_type else None)
    loss = compile_layers(model.layers, setup)
    for unit in [*model.layers, model]:
        root = fully_shard(
            unit, mesh=mesh, mp_policy=policy, reshard_after_forward=False if keeps else None
        )

    @contextmanager
    def no_sync() -> Iterator[None]:
        root.set_requires_gradient_sync(not keeps)
        root.set_reshard_after_backward(not keeps)
        yield
        root.set_requires_gradient_sync(True)
        root.set_reshard_after_backward(True)

    return data_parallel(model, adamw(model), setup, loss_of=loss, no_sync=no_sync)


def pipelining(model: Gpt, setup: Setup, splits_backward: bool = False) -> Trainer:
    from torch.distributed.pipelining import (
        PipelineStage,
        Schedule1F1B,
        ScheduleInterleavedZeroBubble,
    )

    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    count = len(model.layers)
    model.layers = nn.ModuleList(
        list(model.layers)[rank * count // ranks : (rank + 1) * count // ranks]
    )
    model.embeds, model.predicts = rank == 0, rank == ranks - 1
    ends = distributed.new_group([0, ranks - 1])
    stage = PipelineStage(model, rank, ranks, setup.device)
    microbatches = setup.global_batch // (setup.micro_batch or 1)
    schedule = (
        ScheduleInterleavedZeroBubble([stage], microbatches, mean_loss)
        if splits_backward
        else Schedule1F1B(stage, microbatches, mean_loss)
    )
    optimizer = adamw(model)

    def step(batch: Tensor) -> Tensor:
        losses: list[Tensor] = []
        inputs = [batch[:, :-1]] if model.embeds else []
        schedule.step(*inputs, target=batch[:, 1:], losses=losses, return_outputs=False)
        gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
        if isinstance(ends, distributed.ProcessGroup):
            distributed.all_reduce(gradients["tokens"], group=ends)
        copied = [gradients.pop("tokens")] if model.predicts else []
        clip_split(list(gradients.values()), copied)
        optimizer.step()
        optimizer.zero_grad()
        return torch.stack(losses).mean() if losses else torch.tensor(torch.nan)

    return Trainer(step)


def dtensor(model: Gpt, setup: Setup) -> Trainer:
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    mesh = mesh_of(setup)
    for layer in model.layers:
        columns = {name: ColwiseParallel() for name in ("attention_in", "mlp_in")}
        rows = {name: RowwiseParallel() for name in ("attention_out", "mlp_out")}
        parallelize_module(layer, mesh, {**columns, **rows})
    optimizer = adamw(model)

    def step(batch: Tensor) -> Tensor:
        loss = mean_loss(model(batch[:, :-1]), batch[:, 1:])
        torch.autograd.backward(loss)
        own: list[Tensor] = []
        copied: list[Tensor] = []
        with torch.no_grad():
            for gradient in (p.grad for p in model.parameters() if p.grad is not None):
                is_split = isinstance(gradient, DTensor) and gradient.placements[0].is_shard()
                local = gradient.to_local() if isinstance(gradient, DTensor) else gradient
                (own if is_split or distributed.get_rank() == 0 else copied).append(local)
            clip_split(own, copied)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return Trainer(step)


def mesh_of(setup: Setup) -> distributed.device_mesh.DeviceMesh:
    return distributed.device_mesh.init_device_mesh(
        setup.device.type, (distributed.get_world_size(),)
    )
