"""Has the modules of a plan compute with their shares of the weights.

Between split layers an activation is whole, and alike on all tensor ranks. Where a split parameter
is resting, and so stands for the whole one, its module runs as it always did.
"""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from _stretto import _native
from _stretto.torch_internals import assert_on_device, parameter_dict

from ._hooks import Function, override, replaced, uncompiled
from ._mesh import share_of, share_sizes
from ._nested import map_tensors
from ._parameters import is_resting
from ._plan import Linear, TensorPlan, is_transposed
from ._world import World

_Mapping = Callable[[Tensor], Tensor]


class _Transfer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, forward: _Mapping, backward: _Mapping) -> Tensor:
        ctx.mapping = backward
        return forward(value)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return ctx.mapping(gradients[0]), None, None


def _transfer(value: Tensor, forward: _Mapping, backward: _Mapping) -> Tensor:
    return _Transfer.apply(value, forward, backward)  # type: ignore[no-any-return]


def join_shares(ranks: World, share: Tensor, extent: int, dimension: int) -> Tensor:
    """The ranks' shares of `extent`, end to end. Its backward sums the ranks' gradients."""
    sizes = share_sizes(extent, ranks.size)
    if sizes[ranks.rank] < sizes[0]:
        share = torch.cat([share, torch.zeros_like(share.narrow(dimension, 0, 1))], dimension)
    shares = zip(ranks.all_gather(share.contiguous()), sizes, strict=True)
    return torch.cat([each.narrow(dimension, 0, size) for each, size in shares], dimension)


def multiply(engine: _native.Engine, layer: nn.Module, original: Function, input: Tensor) -> Any:
    """A linear layer's product by the engine, which can defer its weight's gradient."""
    weight, bias = parameter_dict(layer)["weight"], parameter_dict(layer).get("bias")
    is_plain = type(layer).forward is nn.Linear.forward or is_transposed(layer)
    if not is_plain or is_resting(weight) or input.dtype != weight.dtype:
        return original(input)
    return engine.multiply(input, weight, bias, is_transposed(layer))


class TensorParallel:
    def __init__(self, plan: TensorPlan, engine: _native.Engine, ranks: World) -> None:
        self._engine = engine
        self._ranks = ranks
        self._plan = plan
        # The input of the latest column layer, and what stands for it. Q, K and V share one sum.
        self._shared: tuple[weakref.ref[Tensor], Tensor] | None = None
        for layer, (linear, features) in plan.linears.items():
            forward = self._by_columns if linear.by == "columns" else self._by_rows
            self._take(layer, partial(forward, layer, linear, features))
        for embedding in plan.embeddings:
            self._take(embedding, partial(self._look_up, embedding))
        others: dict[str, Function] = {
            "replicated_with_grad_allreduce": self._on_shares,
            "mla_kv_a_proj": self._share_rotary_key,
            "moe_tp_experts": self._split_experts,
            "split_size": self._around_fused,
        }
        for module, style in plan.others.items():
            if style != "moe_tp_experts" or any(each is module for each, _ in plan.splits):
                self._take(module, partial(others[style], module))

    def _take(self, module: nn.Module, forward: Function) -> None:
        """It follows the nearest split parameter."""
        around, witness = module, None
        while witness is None:
            places = ((each, key) for each in around.modules() for key in parameter_dict(each))
            witness = next(filter(self._plan.splits.__contains__, places), None)
            around = self._plan.parents.get(around, around)
        holder, key = witness

        def choose(original: Function, /, *args: Any, **kwargs: Any) -> Any:
            if is_resting(parameter_dict(holder)[key]):
                return original(*args, **kwargs)
            return forward(original, *args, **kwargs)

        override(module, "forward", uncompiled(choose))

    def _sum(self, terms: Tensor) -> Tensor:
        return self._ranks.all_reduce(terms.clone(memory_format=torch.contiguous_format))

    def _sum_terms(self, terms: Tensor) -> Tensor:
        self._shared = None
        return _transfer(terms, self._sum, lambda x: x)

    def _sum_gradients(self, value: Tensor) -> Tensor:
        return _transfer(value, lambda x: x.view_as(x), self._sum) if value.requires_grad else value

    def _shares_of(self, features: int) -> tuple[_Mapping, _Mapping]:
        """From whole features to this rank's share, and back."""
        own = share_of(features, self._ranks.rank, self._ranks.size)
        return lambda x: x[..., own].clone(), lambda x: join_shares(self._ranks, x, features, -1)

    def _by_columns(
        self, layer: nn.Module, linear: Linear, features: int, original: Function, input: Tensor
    ) -> Tensor:
        if self._shared is None or self._shared[0]() is not input:
            self._shared = weakref.ref(input), self._sum_gradients(input)
        share: Tensor = multiply(self._engine, layer, original, self._shared[1])
        if not linear.is_whole_outside:
            return share
        self._shared = None
        take, join = self._shares_of(features)
        return _transfer(share, join, take)

    def _by_rows(
        self, layer: nn.Module, linear: Linear, features: int, original: Function, input: Tensor
    ) -> Tensor:
        if linear.is_whole_outside:
            input = _transfer(input, *self._shares_of(features))
        bias = parameter_dict(layer).get("bias")
        with replaced(parameter_dict(layer), bias=None):
            weight = parameter_dict(layer)["weight"]
            if is_transposed(layer):  # Its own forward cannot do without a bias.
                original = lambda x: nn.functional.linear(x, weight.t())  # noqa: E731
            total = self._sum_terms(multiply(self._engine, layer, original, input))
        return total if bias is None else total + bias.to(total.dtype)

    def _look_up(self, embedding: nn.Embedding, original: Function, ids: Tensor) -> Tensor:
        rows, padding = embedding.num_embeddings, embedding.padding_idx
        assert_on_device(((ids >= 0) & (ids < rows)).all(), "an id is outside the embedding")
        own = share_of(rows, self._ranks.rank, self._ranks.size)
        is_elsewhere = (ids < own.start) | (ids >= own.stop)
        has_padding = padding is not None and own.start <= padding < own.stop
        with replaced(vars(embedding), padding_idx=padding - own.start if has_padding else None):
            found = original((ids - own.start).masked_fill(is_elsewhere, 0))
        return self._sum_terms(found.masked_fill(is_elsewhere.unsqueeze(-1), 0))

    def _on_shares(self, module: nn.Module, original: Function, *args: Any, **kwargs: Any) -> Any:
        """Its parameters are whole, and meet this rank's heads, as a norm's gain does."""
        with ExitStack() as changes:
            for holder in map(parameter_dict, module.modules()):
                changes.enter_context(replaced(holder, **map_tensors(holder, self._sum_gradients)))
            return original(*args, **kwargs)

    def _share_rotary_key(self, module: nn.Module, original: Function, input: Tensor) -> Tensor:
        """Its last outputs are the part of the key that all heads have in common."""
        width: int = self._plan.parents[module].qk_rope_head_dim  # type: ignore[assignment]
        outputs = original(input)
        return torch.cat([outputs[..., :-width], self._sum_gradients(outputs[..., -width:])], -1)

    def _split_experts(self, _: nn.Module, original: Function, *args: Any, **kwargs: Any) -> Tensor:
        args, kwargs = map_tensors((args, kwargs), self._sum_gradients, "containers")
        return self._sum_terms(original(*args, **kwargs))

    def _around_fused(
        self, module: nn.Module, original: Function, *args: Any, **kwargs: Any
    ) -> Any:
        """It cuts the outputs of a fused layer into parts of a size that it has stored."""
        with replaced(vars(module), split_size=vars(module)["split_size"] // self._ranks.size):
            return original(*args, **kwargs)
