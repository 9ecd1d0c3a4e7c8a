"""Shows the engine an nn.Sequential as blocks, each of which takes what the one before returns."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from _stretto import _native
from _stretto.torch_internals import child_dict

from ._errors import UsageError, whole_number
from ._hooks import weakly
from ._meta import replace_tensors
from ._precision import convert_input
from ._proxies import Proxies
from ._recompute import run_recomputed

# A tensor, or a tuple of two or more.
Values = Any
Microbatches = Sequence[tuple[Values, Values]]
LossFunction = Callable[[Values, Values], Tensor | tuple[Tensor, int]]


def as_list(values: Values, what: str) -> list[Tensor]:
    if isinstance(values, Tensor):
        return [values]
    is_tuple = isinstance(values, tuple | list) and len(values) > 1
    if is_tuple and all(isinstance(each, Tensor) for each in values):
        return list(values)
    raise UsageError(f"in a pipeline, {what} must be a tensor, or a tuple of two or more tensors")


def as_values(tensors: list[Tensor]) -> Values:
    return tensors[0] if len(tensors) == 1 else tuple(tensors)


class Blocks:
    def __init__(
        self,
        model: nn.Module,
        proxies: Proxies,
        recomputed: set[nn.Module],
        dtype: torch.dtype | None,
    ) -> None:
        if not isinstance(model, nn.Sequential) or type(model).forward is not nn.Sequential.forward:
            raise UsageError(f"a pipeline takes an nn.Sequential, not a {type(model).__name__}")
        self._blocks = {
            name: block for name, block in child_dict(model).items() if block is not None
        }
        self._model = model
        self._proxies = proxies
        self._recomputed = recomputed
        self._dtype = dtype
        self._own: set[str] = set()

    def build(self, world: _native.World, options: _native.Options) -> _native.Engine:
        factories = [(name, partial(self._make, name)) for name in self._blocks]
        return _native.Engine.of_blocks(world, factories, self._ties(), options)

    def drop_other_stages(self) -> None:
        """Their parameters stay in the model, on the meta device."""
        kept = {each for name in self._own for each in self._blocks[name].parameters()}
        hollow: dict[Tensor, Tensor] = {
            old: nn.Parameter(torch.empty_like(old, device="meta"), old.requires_grad)
            for old in self._model.parameters()
            if old not in kept
        }
        replace_tensors(self._model, hollow)

    def _ties(self) -> dict[str, str]:
        first_names: dict[Tensor, str] = {}
        return {
            name: first
            for prefix, block in self._blocks.items()
            for name, parameter in block.named_parameters(prefix)
            if (first := first_names.setdefault(parameter, name)) != name
        }

    def _make(self, name: str) -> _native.ModuleProxy:
        self._own.add(name)
        proxy = self._proxies.of(self._blocks[name])
        proxy.set_forward(partial(weakly(self._forward), name))
        return proxy

    def _forward(self, name: str, inputs: list[Tensor]) -> list[Tensor]:
        block = self._blocks[name]
        if self._dtype is not None and name == next(iter(self._blocks)):
            inputs = list(convert_input(tuple(inputs), self._dtype))
        torch.clear_autocast_cache()
        if block in self._recomputed:
            outputs = run_recomputed(block, block, (as_values(inputs),), {})
        else:
            outputs = block(as_values(inputs))
        return as_list(outputs, f"what block {name!r} returns")


def loader(microbatches: Microbatches) -> Callable[[int], tuple[list[Tensor], list[Tensor]]]:
    def load(index: int) -> tuple[list[Tensor], list[Tensor]]:
        microbatch = microbatches[index]
        if not isinstance(microbatch, tuple | list) or len(microbatch) != 2:
            raise UsageError("each microbatch must be a pair: (inputs, targets)")
        return as_list(microbatch[0], "the inputs"), as_list(microbatch[1], "the targets")

    return load


def scorer(loss: LossFunction) -> Callable[[list[Tensor], list[Tensor]], tuple[Tensor, int]]:
    def score(outputs: list[Tensor], targets: list[Tensor]) -> tuple[Tensor, int]:
        result = loss(as_values(outputs), as_values(targets))
        if isinstance(result, Tensor):
            return result * len(targets[0]), len(targets[0])
        return result[0], whole_number(result[1], "the loss's count")

    return score
