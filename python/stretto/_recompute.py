"""Activation checkpointing: runs a module again in backward, and keeps no activations."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from _stretto.torch_internals import buffer_dict, tree_leaves

from ._generators import generator_states, set_generator_states
from ._nested import map_tensors, tensors_in

# Larger attributes are tables and masks, whose copies would cost what recomputing saves.
_MOST_SUMS = 4096
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}


def attributes_of(module: nn.Module) -> dict[str, Any]:
    return {name: each for name, each in vars(module).items() if name not in _BOOKKEEPING}


def run_recomputed(
    module: nn.Module,
    body: Callable[..., Any],
    args: Any,
    kwargs: Any,
    run_again: Callable[[Callable[[], object]], object] = operator.call,
) -> Any:
    """Runs `body` now, and again in backward. The second run leaves no trace: it gets copies of the
    arguments, and of the module's buffers and attributes, as they were before the first."""
    if not torch.is_grad_enabled():
        return body(*args, **kwargs)
    first = [(args, kwargs)]
    as_they_were = map_tensors((args, kwargs), lambda x: x, copies=True)
    parts = list(module.modules())
    places = [(buffer_dict(part), name) for part in parts for name in buffer_dict(part)]
    buffers_before = map_tensors([owner[name] for owner, name in places], Tensor.clone)
    attributes_before = [_copy_of(attributes_of(part)) for part in parts]
    generators_before: dict[str, Any] | None = generator_states()
    own_before = {
        each: each.get_state() for each in _generators_in(attributes_before, args, kwargs)
    }

    def swap(buffers: list[Tensor | None], attributes: list[dict[str, Any]]) -> Any:
        current = [owner[name] for owner, name in places], list(map(attributes_of, parts))
        for (owner, name), buffer in zip(places, buffers, strict=True):
            owner[name] = buffer
        for part, old, new in zip(parts, current[1], attributes, strict=True):
            vars(part).update(new)
            for name in old.keys() - new.keys():
                del vars(part)[name]
        return current

    def run(*_: Tensor) -> Any:
        if first:
            own_args, own_kwargs = first.pop()
            return body(*own_args, **own_kwargs)
        own_args, own_kwargs = map_tensors(as_they_were, lambda x: x, copies=True)
        buffers = map_tensors(buffers_before, Tensor.clone)
        current = swap(buffers, list(map(_copy_of, attributes_before)))
        generators = generators_before and generator_states()
        own_now = {each: each.get_state() for each in own_before}
        try:
            _set_states(own_before)
            if generators_before:
                set_generator_states(generators_before)
            return run_again(lambda: body(*own_args, **own_kwargs))
        finally:
            swap(*current)
            _set_states(own_now)
            if generators:
                set_generator_states(generators)

    # Given the tensors, it notices a change in place, and learns which device's generator to keep.
    result = checkpoint(run, *tensors_in(as_they_were), use_reentrant=False)
    if generator_states() == generators_before:
        generators_before = None
    return result


def _generators_in(*values: Any) -> list[torch.Generator]:
    return [each for each in tree_leaves(values) if isinstance(each, torch.Generator)]


def _set_states(states: dict[torch.Generator, Tensor]) -> None:
    for generator, state in states.items():
        generator.set_state(state)


def _copy_of(attributes: dict[str, Any]) -> dict[str, Any]:
    """Of containers, and of small tensors that a forward may add to. It keeps no older graph."""

    def copy(tensor: Tensor) -> Tensor:
        if tensor.grad_fn is not None:
            tensor = tensor.detach().requires_grad_()
        is_sum = tensor.numel() <= _MOST_SUMS and not isinstance(tensor, nn.Parameter)
        return tensor.clone() if is_sum else tensor

    return attributes | {
        name: map_tensors(each, copy, "containers", copies=True)
        for name, each in attributes.items()
        if isinstance(each, Tensor | list | tuple | dict)
    }
