"""Decides whether an optimizer steps flat pieces of parameters, and learns its state."""

import copy
import inspect
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from _stretto.torch_internals import DispatchMode, copy_without_hooks, written_arguments

from ._errors import UsageError

_ELEMENTWISE = (
    *(optim.Adadelta, optim.Adagrad, optim.Adam, optim.Adamax, optim.AdamW, optim.ASGD),
    *(optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop, optim.SGD),
)
_SHAPE = (6, 8)
_CUT = 19
# A threshold on a norm lies between some two of these.
_GRADIENT_SCALES = (1, 1e4, 1e-4)


def takes_pieces(optimizer: Optimizer, device: torch.device, is_pipeline: bool) -> bool:
    """No trial can prove that an optimizer treats each element on its own. So one is trusted only
    where whole tensors will not do: in a pipeline, and for a kernel that needs their memory."""
    if any(is_pytorchs(optimizer, kind) for kind in _ELEMENTWISE):
        return True
    holds_another = any(isinstance(each, Optimizer) for each in vars(optimizer).values())
    try:
        writes = _Writes()
        is_elementwise = not holds_another and all(
            _is_elementwise(optimizer, group, device, writes) for group in optimizer.param_groups
        )
    except Exception:
        is_elementwise = False
    if is_pipeline and not is_elementwise:
        raise UsageError(
            f"{type(optimizer).__name__} cannot step a pipeline, where no rank has all parameters: "
            "use one that treats each element on its own, as SGD, AdamW and RMSprop do"
        )
    return is_elementwise and (is_pipeline or not writes.has_seen_one)


def is_pytorchs(optimizer: Optimizer, kind: type[Optimizer]) -> bool:
    """Whether it is of that class, or of a subclass that changes no method but the constructor."""
    return isinstance(optimizer, kind) and all(
        inspect.unwrap(getattr(type(optimizer), name)) is inspect.unwrap(method)
        for name, method in inspect.getmembers(kind, inspect.isfunction)
        if name != "__init__"
    )


def state_after_steps(
    optimizer: Optimizer, group: dict[str, Any], device: torch.device
) -> dict[str, Any]:
    start, *gradients = _trial_values(device)
    return _step(optimizer, group, start.flatten(), [each.flatten() for each in gradients])


class _Writes(DispatchMode):  # type: ignore[misc]
    """Notices whether an operator of PyTorch's writes to `watched`."""

    watched = 0
    has_seen_one = False

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        for written in written_arguments(operator, args, kwargs or {}):
            for each in written if isinstance(written, list) else [written]:
                self.has_seen_one |= each is not None and each.data_ptr() == self.watched
        return operator(*args, **(kwargs or {}))


def _trial_values(device: torch.device) -> list[Tensor]:
    random = torch.Generator().manual_seed(0)
    return [
        scale * torch.randn(_SHAPE, generator=random, dtype=torch.double, device="cpu").to(device)
        for scale in (1, *_GRADIENT_SCALES)
    ]


def _is_elementwise(
    optimizer: Optimizer, group: dict[str, Any], device: torch.device, writes: _Writes
) -> bool:
    start, *gradients = _trial_values(device)
    whole = start.clone()
    writes.watched = whole.data_ptr()
    with writes:
        _step(optimizer, group, whole, gradients)
    # An assignment to `data` is no kernel's doing.
    writes.has_seen_one |= whole.data_ptr() != writes.watched or whole.equal(start)
    pieces = [part.clone() for part in start.flatten().tensor_split([_CUT])]
    for number, piece in enumerate(pieces):
        _step(
            optimizer, group, piece, [x.flatten().tensor_split([_CUT])[number] for x in gradients]
        )
    return torch.allclose(whole.flatten(), torch.cat(pieces), rtol=1e-12, atol=1e-12)


def _step(
    optimizer: Optimizer, group: dict[str, Any], value: Tensor, gradients: list[Tensor]
) -> dict[str, Any]:
    twin = copy_without_hooks(optimizer)
    settings = {key: copy.copy(value) for key, value in group.items() if "param" not in key}
    # A warm-up may have the learning rate at 0.
    twin.param_groups = [group | settings | {"params": [value], "lr": 1e-2}]
    twin.state = defaultdict(dict)
    with torch.random.fork_rng(devices=[]):
        for gradient in gradients:
            value.requires_grad_().grad = gradient.clone()
            twin.step()
    return dict(twin.state[value])
