"""Tries an optimizer on small tensors, to learn whether it can step flat pieces of parameters, and
what it keeps for each."""

import copy
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from _stretto.torch_internals import copy_without_hooks

from ._errors import UsageError

_SHAPE = (6, 8)
_CUT = 19


def state_after_steps(
    optimizer: Optimizer, group: dict[str, Any], device: torch.device
) -> dict[str, Any]:
    """The state of a piece in this group. Raises unless each element is treated on its own."""
    random = torch.Generator().manual_seed(0)
    start, *gradients = torch.randn(
        4, *_SHAPE, generator=random, dtype=torch.double, device="cpu"
    ).to(device)
    whole = [start.clone()]
    pieces = [part.clone() for part in start.flatten().tensor_split([_CUT])]
    kind = type(optimizer).__name__
    advice = "use one that treats each element on its own, as SGD, AdamW and RMSprop do"
    try:
        _step(optimizer, group, whole, [[each] for each in gradients])
        cut = [list(each.flatten().tensor_split([_CUT])) for each in gradients]
        state = _step(optimizer, group, pieces, cut)
    except Exception as error:
        raise UsageError(f"{kind} cannot step flat pieces of parameters: {advice}") from error
    if not torch.allclose(whole[0].flatten(), torch.cat(pieces), rtol=0, atol=1e-12):
        raise UsageError(f"{kind} gives other numbers on pieces of a parameter: {advice}")
    return state


def _step(
    optimizer: Optimizer, group: dict[str, Any], values: list[Tensor], steps: list[list[Tensor]]
) -> dict[str, Any]:
    twin = copy_without_hooks(optimizer)
    settings = {key: copy.copy(value) for key, value in group.items() if "param" not in key}
    # A warm-up may have the learning rate at 0.
    twin.param_groups = [group | settings | {"params": values, "lr": 1e-2}]
    twin.state = defaultdict(dict)
    with torch.random.fork_rng(devices=[]):
        for gradients in steps:
            for value, gradient in zip(values, gradients, strict=True):
                value.requires_grad_().grad = gradient.clone()
            twin.step()
    return dict(twin.state[values[0]])
