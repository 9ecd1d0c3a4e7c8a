"""What every peer shares: the defaults of `stretto train`, and the form of a training step."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed, nn

from .gpt import mean_loss

type State = list[nn.Module | torch.optim.Optimizer]
type Loss = Callable[[Tensor, Tensor], Tensor]

CLIP = 1.0
ADAMW: dict[str, Any] = {"lr": 3e-4, "betas": (0.9, 0.95), "fused": True}


@dataclass(frozen=True)
class Setup:
    device: torch.device
    global_batch: int
    # By default, a rank's whole share.
    micro_batch: int | None
    # Master weights and sums of gradients stay in fp32.
    compute_type: torch.dtype | None = None
    # That of torch.compile, for the layers and the loss.
    backend: str | None = None


@dataclass(frozen=True)
class Trainer:
    # From the whole global batch, whose rows end in one more target, to this rank's loss.
    step: Callable[[Tensor], Tensor]
    # What a restart must load, if the peer can be restarted.
    state: State = field(default_factory=list)
    peak_gpu_bytes: Callable[[], int] = torch.cuda.max_memory_allocated


def restore(state: State, file: Path) -> int:
    if not file.exists():
        return 0
    done, saved = torch.load(file)
    for holder, each in zip(state, saved, strict=True):
        holder.load_state_dict(each)
    return int(done)


def save(state: State, step: int, file: Path) -> None:
    draft = file.with_suffix(".partial")
    torch.save((step, [holder.state_dict() for holder in state]), draft)
    draft.replace(file)


def batch_of(step: int, size: int, samples: int) -> Tensor:
    """The samples that `stretto train --no-shuffle` takes."""
    return torch.arange((step - 1) * size, step * size) % samples


def decay_groups(parameters: Iterable[Tensor]) -> list[dict[str, Any]]:
    """Only matrices decay. A fused kernel takes tensors of one class, so classes are kept apart."""
    groups: dict[tuple[bool, type], list[Tensor]] = {}
    for parameter in parameters:
        groups.setdefault((parameter.dim() > 1, type(parameter)), []).append(parameter)
    return [
        {"params": group, "weight_decay": 0.1 if is_matrix else 0.0}
        for (is_matrix, _), group in groups.items()
    ]


def adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(decay_groups(model.parameters()), **ADAMW)


def compile_layers(layers: nn.ModuleList, setup: Setup) -> Loss:
    """As torchtitan does it: each layer is a graph, and so is the loss, which this returns."""
    if setup.backend is None:
        return mean_loss
    for layer in layers:
        layer.compile(backend=setup.backend, fullgraph=True)
    return torch.compile(mean_loss, backend=setup.backend)


def own_microbatches(batch: Tensor, setup: Setup) -> tuple[Tensor, ...]:
    rows = batch.chunk(distributed.get_world_size())[distributed.get_rank()]
    return rows.split(setup.micro_batch or len(rows))  # type: ignore[no-any-return]


def data_parallel(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    setup: Setup,
    clip: Callable[[], object] | None = None,
    loss_of: Loss = mean_loss,
    no_sync: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> Trainer:
    """All microbatches but the last run under `no_sync`."""
    parameters = list(model.parameters())

    def step(batch: Tensor) -> Tensor:
        microbatches, losses = own_microbatches(batch, setup), []
        for rows in microbatches:
            with nullcontext() if rows is microbatches[-1] else no_sync():
                loss = loss_of(model(rows[:, :-1]), rows[:, 1:]) / len(microbatches)
                torch.autograd.backward(loss)
            losses.append(loss.detach())
        if clip:
            clip()
        else:
            nn.utils.clip_grad_norm_(parameters, CLIP, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return torch.stack(losses).sum()

    return Trainer(step, [model, optimizer])


def clip_split(own: list[Tensor], copied: list[Tensor]) -> None:
    """Clips the gradients of a split model, of which `copied` count on another rank."""
    squares = nn.utils.get_total_norm(own, foreach=True).square()
    distributed.all_reduce(squares)
    torch._foreach_mul_(own + copied, (CLIP / (squares.sqrt() + 1e-6)).clamp(max=1))
