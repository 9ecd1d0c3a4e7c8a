"""Splits each sequence among ranks, from a model's first layer to its last, as Ulysses does.

Around attention, an all-to-all trades a share of the positions for a share of the heads. So
attention sees whole sequences, and masks, padding and packed documents need nothing of their own.
"""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from _stretto.torch_internals import parameter_dict

from ._errors import UsageError
from ._hooks import Function, around_own_checkpoint, override, replaced, uncompiled
from ._mesh import share_of, share_sizes
from ._nested import map_tensors
from ._tensor_parallel import join_shares
from ._transformer import Stack
from ._world import World

# The arguments of a layer that have an entry for each position, and in which dimension.
_BY_POSITION = {"position_embeddings": -2, "position_ids": -1}
_OF_ATTENTION = {"full_attention", "sliding_attention"}
_INSTEAD = "leave out `context`, and use `recompute` or tensor ranks"


def check_context(stack: Stack, size: int, tensor: int) -> None:
    config = stack.transformer.config.get_text_config()
    others = set(getattr(config, "layer_types", None) or ()) - _OF_ATTENTION
    for name, module in stack.layers.named_modules(prefix=stack.name):
        counts_positions = vars(module).get("attn_temperature_tuning")
        if others or counts_positions or isinstance(module, nn.Conv1d | nn.RNNBase):
            raise UsageError(f"{name!r} uses positions outside plain attention: {_INSTEAD}")
    if not stack.transformer.is_backend_compatible():
        raise UsageError(
            f"the attention in {stack.name!r} does not go through the AttentionInterface of "
            f"transformers: {_INSTEAD}"
        )
    heads = config.num_attention_heads
    if (getattr(config, "num_key_value_heads", None) or heads) % tensor == 0:
        heads //= tensor
    if heads % size != 0:
        fits = max(n for n in range(1, size) if heads % n == 0)
        raise UsageError(
            f"{size} context ranks cannot share the {heads} heads of {stack.name!r}: use "
            f"context={fits}"
        )


class ContextParallel:
    """A layer's call depends only on its arguments, so it can run again in backward."""

    def __init__(self, stack: Stack, ranks: World, is_alone: Callable[[], bool]) -> None:
        from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

        self._interface = ALL_ATTENTION_FUNCTIONS
        self._stack = stack
        self._ranks = ranks
        self._is_alone = is_alone
        for number, layer in enumerate(stack.layers):
            signature = inspect.signature(layer.forward)
            override(layer, "forward", uncompiled(partial(self._layer, layer, number, signature)))
        override(stack.body, "forward", self._body)

    def _layer(
        self,
        layer: nn.Module,
        number: int,
        signature: inspect.Signature,
        original: Function,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if self._is_alone():
            return original(*args, **kwargs)
        named = dict(zip(signature.parameters, args, strict=False)) | kwargs
        length = self._length(named)
        own = share_of(length, self._ranks.rank, self._ranks.size)

        def take(dimension: int, whole: Tensor) -> Tensor:
            return whole.narrow(dimension, own.start, own.stop - own.start)

        positions = named.get("position_ids")
        for key in _BY_POSITION.keys() & named.keys():
            named[key] = map_tensors(named[key], partial(take, _BY_POSITION[key]), "containers")
        if number == 0:
            first = next(iter(signature.parameters))
            named[first] = take(1, named[first]).contiguous()

        def find(*args: Any) -> Function:
            attend = type(self._interface).get_interface(self._interface, *args)
            return partial(self._attend, attend, length, positions)

        def intercepted(run: Function, /, *args: Any, **kwargs: Any) -> Any:
            with replaced(vars(self._interface), get_interface=find):
                return run(*args, **kwargs)

        # A reentrant checkpoint follows only positional arguments.
        given = [named.pop(key) for key, _ in zip(signature.parameters, args, strict=False)]
        with around_own_checkpoint(layer, intercepted):
            result = intercepted(original, *given, **named)
        if number < len(self._stack.layers) - 1:
            return result
        if isinstance(result, Tensor):
            return join_shares(self._ranks, result, length, 1)
        return join_shares(self._ranks, result[0], length, 1), *result[1:]

    def _length(self, arguments: dict[str, Any]) -> int:
        for key, dimension in _BY_POSITION.items():
            value = arguments.get(key)
            if isinstance(value := value[0] if isinstance(value, tuple) else value, Tensor):
                if value.size(dimension) < self._ranks.size:
                    raise UsageError(
                        f"{self._ranks.size} context ranks cannot share {value.size(dimension)} "
                        "positions: pad the sequences"
                    )
                return value.size(dimension)
        raise UsageError(f"the layers of {self._stack.name!r} are given no positions: {_INSTEAD}")

    def _attend(
        self,
        attend: Function,
        length: int,
        positions: Tensor | None,
        /,
        module: nn.Module,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[Tensor, None]:
        """The three are [samples, heads, positions, width]. The result has positions first."""
        ranks, groups = self._ranks, queries.size(1) // keys.size(1)
        copies = ranks.size // math.gcd(keys.size(1), ranks.size)
        if copies > 1:
            keys, values = (each.repeat_interleave(copies, 1) for each in (keys, values))
        sizes = share_sizes(length, ranks.size)
        alike = [sizes[ranks.rank]] * ranks.size

        def to_heads(x: Tensor) -> Tensor:
            rows = x.unflatten(1, (ranks.size, -1)).permute(1, 3, 0, 2, 4).flatten(0, 1)
            return ranks.all_to_all(rows.contiguous(), alike, sizes).permute(1, 2, 0, 3)

        if "position_ids" in kwargs:
            kwargs["position_ids"] = positions
        # Such as attention sinks.
        of_heads = {
            name: each.chunk(ranks.size)[ranks.rank]
            for name, each in module.named_parameters(recurse=False)
            if each.shape == (queries.size(1),)
        }
        shares = {id(parameter_dict(module)[name]): each for name, each in of_heads.items()}
        kwargs = {key: shares.get(id(each), each) for key, each in kwargs.items()}
        with (
            replaced(vars(module), num_key_value_groups=groups // copies),
            replaced(parameter_dict(module), **of_heads),
        ):
            mixed, _ = attend(module, *map(to_heads, (queries, keys, values)), *args, **kwargs)
        rows = ranks.all_to_all(mixed.transpose(0, 1).contiguous(), sizes, alike)
        return rows.unflatten(0, (ranks.size, -1)).permute(2, 1, 0, 3, 4).flatten(2, 3), None

    def _body(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        """What the model has recorded in its layers, as for a router's loss, is made whole."""
        outputs = original(*args, **kwargs)
        if self._is_alone() or not hasattr(outputs, "last_hidden_state"):
            return outputs
        samples, length, _ = outputs.last_hidden_state.shape

        def whole(each: Tensor) -> Tensor:
            rows = each.reshape(samples, -1, each.size(-1))
            if rows.size(1) < length:
                rows = join_shares(self._ranks, rows, length, 1)
            return rows if each.dim() == rows.dim() else rows.flatten(0, 1)

        for key in "router_logits", "hidden_states":
            if recorded := getattr(outputs, key, None):
                setattr(outputs, key, tuple(map(whole, recorded)))
        return outputs
