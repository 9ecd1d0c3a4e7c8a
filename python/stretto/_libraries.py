"""What the adapters for other libraries share."""

import inspect
import os
from collections.abc import Iterable, Mapping
from importlib.metadata import version
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from _stretto.torch_internals import original_of_compiled

from ._engine import Engine
from ._errors import UsageError
from ._hooks import is_marked
from ._overrides import adopt_if_wrapped
from ._parameters import slot_of
from ._world import World, join
from ._wrap import wrap

# A library's loop calls the model itself, and gives each rank other samples.
_OF_OWN_LOOPS = {"pipeline", "schedule", "chunks", "stages", "tensor", "plan", "context"}
OPTIONS = inspect.signature(wrap).parameters.keys() - _OF_OWN_LOOPS - {"model", "optimizer"}


def engine_of(model: nn.Module) -> Engine:
    """The engine of a model that a trainer has wrapped, as a `Checkpointer` needs it."""
    # A wrapper may have put that off.
    if wrap_now := getattr(type(model), "_wrap_now", None):
        wrap_now(model)
    for slot in filter(None, map(slot_of, model.parameters())):
        assert isinstance(slot.shards.engine, Engine)
        return slot.shards.engine
    raise UsageError(f"this {type(model).__name__} has not been wrapped")


def take_options(arguments: dict[str, Any]) -> dict[str, Any]:
    """Removes those of `wrap` from the arguments, and returns them."""
    if refused := sorted(_OF_OWN_LOOPS & arguments.keys()):
        raise UsageError(f"{refused[0]} needs a loop of your own, around stretto.wrap")
    return {name: arguments.pop(name) for name in OPTIONS & arguments.keys()}


def expect_methods(package: str, owner: object, methods: Mapping[str, Iterable[str]]) -> None:
    """`methods` are those that an adapter replaces or calls, with the parameters that it names."""
    for name, parameters in methods.items():
        method = getattr(owner, name, None)
        if method is None or not inspect.signature(method).parameters.keys() >= set(parameters):
            raise UsageError(
                f"{package} {version(package)} has no {name} as Stretto knows it: install a "
                "release that docs/trainers.md lists"
            )


def is_launched() -> bool:
    """Whether a launcher such as `stretto run` or torchrun has started this process."""
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def join_on(device: torch.device) -> World:
    if device.type not in ("cpu", "cuda"):
        raise UsageError(f"Stretto trains on CPUs and NVIDIA GPUs, and the device is {device}")
    return join("cpu" if device.type == "cpu" else "cuda")


def wrap_once(
    model: nn.Module, options: Mapping[str, Any], optimizers: Iterable[Optimizer] = ()
) -> None:
    """Libraries set a model up again for each run. The optimizers may be of other models."""
    optimizers = list(optimizers)
    model = original_of_compiled(model)
    parameters = set(model.parameters())
    # Where only a part is wrapped, `wrap` says so.
    if parameters and not is_marked(model):
        own = [
            each
            for each in optimizers
            if all(x in parameters for group in each.param_groups for x in group["params"])
        ]
        wrap(model, own, **options)
    for each in optimizers:
        adopt_if_wrapped(each)
