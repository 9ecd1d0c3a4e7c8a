"""Shows the engine an nn.Sequential as blocks, each of which takes what the one before returns."""

from collections import deque
from functools import partial

import torch
from torch import Tensor, nn

from _stretto import _native
from _stretto.torch_internals import child_dict

from ._errors import UsageError
from ._hooks import weakly
from ._microbatches import Deal, Load, Score, Values
from ._precision import convert_input
from ._proxies import Proxies
from ._recompute import run_recomputed


def as_list(values: Values, what: str) -> list[Tensor]:
    if isinstance(values, Tensor):
        return [values]
    is_tuple = isinstance(values, tuple | list) and len(values) > 1
    if is_tuple and all(isinstance(each, Tensor) for each in values):
        return list(values)
    raise UsageError(f"in a pipeline, {what} must be a tensor, or a tuple of two or more tensors")


def as_values(tensors: list[Tensor]) -> Values:
    return tensors[0] if len(tensors) == 1 else tuple(tensors)


def is_sequence(model: nn.Module) -> bool:
    return isinstance(model, nn.Sequential) and type(model).forward is nn.Sequential.forward


class Blocks:
    def __init__(
        self,
        model: nn.Module,
        proxies: Proxies,
        recomputed: set[nn.Module],
        dtype: torch.dtype | None,
    ) -> None:
        self._blocks = {
            name: block for name, block in child_dict(model).items() if block is not None
        }
        self._proxies = proxies
        self._recomputed = recomputed
        self._dtype = dtype

    def build(self, world: _native.World, options: _native.Options) -> _native.Engine:
        factories = [(name, partial(self._make, name)) for name in self._blocks]
        return _native.Engine.of_blocks(world, factories, self._ties(), options)

    def schedule(self, deal: Deal) -> tuple[Load, Score]:
        """What the engine calls for each microbatch. It scores the one that it loaded last."""
        if deal.loss is None:
            raise UsageError("a pipeline of an nn.Sequential needs a loss function")

        def load(index: int) -> tuple[list[Tensor], list[Tensor]]:
            inputs, targets = deal.pair(index)
            numbers.append(index)
            return as_list(inputs, "the inputs"), as_list(targets, "the targets")

        def score(outputs: list[Tensor], targets: list[Tensor]) -> tuple[Tensor, int]:
            return deal.score(numbers[-1], as_values(outputs), as_values(targets))

        numbers: deque[int] = deque(maxlen=1)
        return load, score

    def _ties(self) -> dict[str, str]:
        first_names: dict[Tensor, str] = {}
        return {
            name: first
            for prefix, block in self._blocks.items()
            for name, parameter in block.named_parameters(prefix)
            if (first := first_names.setdefault(parameter, name)) != name
        }

    def _make(self, name: str) -> _native.ModuleProxy:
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
