"""Cuts an unchanged model of transformers into the stages of a pipeline, one block for each.

Every stage runs the model's own forward, with stand-ins for the layers of the others, so each makes
its own masks and positions. The first stage has the embedding, and the last the head. All stages
have the few other parameters, such as the final norm's, as ties.
"""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from _stretto import _native
from _stretto.torch_internals import child_dict

from ._errors import UsageError
from ._hooks import Function, override, replaced, weakly
from ._microbatches import Deal, Load, Score
from ._nested import tensors_in
from ._proxies import Proxies
from ._transformer import Stack, loss_in


class _StandIn(nn.Module):
    """It has the attributes of the module whose place it takes. That is its child, so that a walk
    through the model finds it, as when transformers first adds its hooks."""

    def __init__(self, real: nn.Module, forward: Function) -> None:
        super().__init__()
        child_dict(self)["real"] = real
        vars(self)["forward"] = forward

    def __getattr__(self, name: str) -> Any:
        return getattr(child_dict(self)["real"], name)


class _EndOfStage(Exception):  # noqa: N818
    """It leaves the model's forward before the head."""


@dataclass
class _Pass:
    """One microbatch in one stage."""

    is_last: bool
    # What the latest layer has returned, and the routers' logits of all layers so far.
    result: Any = None
    logits: list[Tensor] = field(default_factory=list)
    # What the model has given its first layer.
    embedded: Tensor | None = None

    def pack(self, index: int) -> list[Tensor]:
        """The first tensor has the microbatch's number, and which entries of a tuple follow."""
        entries = list(self.result) if isinstance(self.result, tuple) else [self.result]
        if not all(isinstance(each, Tensor | None) for each in entries):
            raise UsageError("in a pipeline, a layer must return a tensor, or a tuple of them")
        form = [each is not None for each in entries] if isinstance(self.result, tuple) else []
        header = torch.tensor([index, *form], device=entries[0].device)
        return [header, *(each for each in entries if each is not None), *self.logits]

    def unpack(self, tensors: list[Tensor]) -> int:
        header, *rest = tensors
        index, *form = header.tolist()
        supply = iter(rest)
        entries = tuple(next(supply) if x else None for x in form)
        self.result = entries if form else next(supply, None)
        self.logits = list(supply)
        return int(index)


class Stages:
    def __init__(self, model: nn.Module, proxies: Proxies, options: _native.Options) -> None:
        self._model = model
        self._proxies = proxies
        self._stack = stack = Stack.of(model, "a pipeline takes an nn.Sequential or")
        self._names = {module: name for name, module in model.named_modules()}
        self._embedding = stack.transformer.get_input_embeddings()
        self._head = stack.transformer.get_output_embeddings()
        costs = [float(_count(layer)) for layer in stack.layers]
        costs[-1] += _count(self._head) if self._head else 0
        ends = itertools.accumulate(options.take_stages(costs), initial=0)
        self._layers = [range(*pair) for pair in itertools.pairwise(ends)]
        self._pass: _Pass | None = None
        self._unchecked = set(range(1, len(self._layers)))
        self._deal: Deal | None = None

    def build(self, world: _native.World, options: _native.Options) -> _native.Engine:
        stages = range(len(self._layers))
        first_names: dict[Tensor, str] = {}
        ties: dict[str, str] = {}
        for stage in stages:
            own: dict[Tensor, str] = {}
            for name, module, is_whole in self._members(stage):
                for full, each in module.named_parameters(name, recurse=is_whole):
                    own.setdefault(each, full)
            ties |= {
                name: first
                for each, name in own.items()
                if (first := first_names.setdefault(each, name)) != name
            }
        factories = [("", partial(self._make, stage)) for stage in stages]
        engine = _native.Engine.of_blocks(world, factories, ties, options)
        self._proxies.add_entry(self._model)
        return engine

    def hook(self) -> None:
        override(self._stack.body, "forward", self._body)

    def schedule(self, deal: Deal) -> tuple[Load, Score]:
        """Every stage takes the model's arguments from the deal, by the microbatch's number."""
        if deal.loss is not None:
            raise UsageError("this model computes its own loss: give dicts with 'labels', and none")
        self._deal = deal
        return (
            lambda index: ([torch.tensor([index], device="cpu")], []),
            lambda outputs, _: (outputs[0], int(outputs[1])),
        )

    def _members(self, stage: int) -> Iterator[tuple[str, nn.Module, bool]]:
        """Each module's name in this stage, and whether its children come with it."""
        layers = list(self._stack.layers)
        own = [layers[number] for number in self._layers[stage]]
        own += [self._embedding] * (stage == 0) + [self._head] * (stage == len(self._layers) - 1)
        wholes = [*layers, self._embedding, self._head]
        inside = {part for each in wholes if each is not None for part in each.modules()}
        for module, name in self._names.items():
            if module in own:
                yield name, module, True
            elif module not in inside:
                yield f"stage {stage}.{name}".rstrip(".") if stage else name, module, False

    def _make(self, stage: int) -> _native.ModuleProxy:
        proxies = {"": _native.ModuleProxy()}

        def at(name: str, made: _native.ModuleProxy | None = None) -> _native.ModuleProxy:
            if name not in proxies:
                parent, _, key = name.rpartition(".")
                proxies[name] = made or _native.ModuleProxy()
                at(parent).add_child(key, proxies[name])
            return proxies[name]

        for name, module, is_whole in self._members(stage):
            if is_whole:
                at(name, self._proxies.of(module))
            else:
                self._proxies.fill(at(name), module, with_buffers=stage == 0)
        proxies[""].set_forward(partial(weakly(self._forward), stage))
        return proxies[""]

    def _forward(self, stage: int, inputs: list[Tensor]) -> list[Tensor]:
        assert self._deal is not None
        current = _Pass(is_last=stage == len(self._layers) - 1)
        index = current.unpack(inputs)
        arguments, count = self._deal.arguments(index)
        torch.clear_autocast_cache()
        try:
            with self._only(stage, current):
                return [
                    loss_in(self._model(**arguments)) * count,
                    torch.tensor(count, device="cpu"),
                ]
        except _EndOfStage:
            return current.pack(index)

    @contextmanager
    def _only(self, stage: int, current: _Pass) -> Iterator[None]:
        holder = child_dict(self._stack.layers)
        layers = {
            key: _StandIn(layer, partial(self._layer, stage, number, layer, current))
            for number, (key, layer) in enumerate(holder.items())
            if layer is not None
        }
        with ExitStack() as changes:
            changes.enter_context(replaced(vars(self), _pass=current))
            changes.enter_context(replaced(holder, **layers))
            if stage > 0:
                path, _, key = self._names[self._embedding].rpartition(".")
                stand_in = {key: _StandIn(self._embedding, self._blank)}
                holder = child_dict(self._model.get_submodule(path))
                changes.enter_context(replaced(holder, **stand_in))
            yield

    def _blank(self, ids: Tensor) -> Tensor:
        """NaN shows any use of the embedding beside the first layer's."""
        weight = self._embedding.weight
        nan = torch.full((), torch.nan, dtype=weight.dtype, device=ids.device)
        return nan.expand(*ids.shape, weight.size(-1)).clone()

    def _layer(
        self,
        stage: int,
        number: int,
        layer: nn.Module,
        current: _Pass,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if number == 0:
            current.embedded = tensors_in((args, kwargs))[0].detach()
        own = self._layers[stage]
        if number == own.start and stage in self._unchecked:
            self._unchecked.remove(stage)
            others = tensors_in((args, kwargs))[1:]
            if any(x.is_floating_point() and x.isnan().any() for x in others):
                raise UsageError(
                    f"the layers of {self._stack.name!r} also take values of the embedding, which "
                    "only the first stage has: use sharding or tensor ranks"
                )
        if number in own:
            current.result = layer(*args, **kwargs)
        if number < own.stop:
            return current.result
        # With context ranks, the result has only a share of the positions that the model expects.
        is_tuple = isinstance(current.result, tuple)
        return (current.embedded, *current.result[1:]) if is_tuple else current.embedded

    def _body(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        outputs = original(*args, **kwargs)
        if (current := self._pass) is None:
            return outputs
        if getattr(outputs, "hidden_states", None) or getattr(outputs, "attentions", None):
            raise UsageError(
                "a stage has only its own layers' hidden states and attentions: turn their output "
                "off, or use sharding, tensor or context ranks"
            )
        current.logits += getattr(outputs, "router_logits", None) or ()
        if not current.is_last:
            raise _EndOfStage
        if current.logits:
            outputs.router_logits = tuple(current.logits)
        return outputs


def _count(module: nn.Module) -> int:
    return sum(each.numel() for each in module.parameters())
