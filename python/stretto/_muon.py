"""Steps PyTorch's Muon so that the job orthogonalises each matrix once.

Its momentum and weight decay treat each element on its own, and so run on the pieces. The rest is
the optimizer's own step, on the rank that owns the matrix, with those two turned off.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from _stretto.torch_internals import copy_without_hooks

from ._shards import Shards
from ._slot import Slot


class Matrix(NamedTuple):
    slot: Slot
    group: dict[str, Any]
    # This rank's pieces.
    gradient: Tensor
    momentum: Tensor


def step_muon(optimizer: Optimizer, shards: Shards, matrices: Sequence[Matrix]) -> None:
    twin = copy_without_hooks(optimizer)
    groups = {each.slot: each.group for each in matrices}

    def change_for(slot: Slot, direction: Tensor) -> Tensor:
        change = torch.zeros_like(direction)
        change.grad = direction
        twin.param_groups = [groups[slot] | {"params": [change], "momentum": 0, "weight_decay": 0}]
        twin.state = defaultdict(dict)
        twin.step()
        return change.detach()

    directions = {}
    for slot, group, gradient, momentum in matrices:
        momentum.lerp_(gradient, 1 - group["momentum"])
        looks_ahead = group["nesterov"]
        directions[slot] = gradient.lerp(momentum, group["momentum"]) if looks_ahead else momentum
    for slot, change in shards.on_owners(directions, change_for).items():
        kept = 1 - groups[slot]["lr"] * groups[slot]["weight_decay"]
        slot.master.mul_(kept).add_(change.to(slot.master))
