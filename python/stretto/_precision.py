"""Lets a model with 16-bit parameters take fp32 tensors, without rounding them on the way.

Only the model's input is converted beforehand. Every other argument reaches its module as it is,
and is converted only at an operation that refuses operands of mixed types.
"""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from _stretto.torch_internals import parameter_dict

from ._nested import map_tensors

Function = Callable[..., Any]

# The operations of layers compute in 16 bits.
_LAYERS = frozenset(
    """linear bilinear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d prelu
    embedding_bag scaled_dot_product_attention multi_head_attention_forward gru_cell lstm_cell
    rnn_relu_cell rnn_tanh_cell""".split()  # noqa: SIM905
)
# So do these, which take fp32 weights as they are.
_NORMS = frozenset(["group_norm", "layer_norm", "rms_norm"])
# These may be given positions or angles, and compute in the wider type.
_WIDENING = frozenset(
    """__matmul__ __rmatmul__ matmul mm bmm mv dot vdot inner addmm addmv addbmm baddbmm einsum
    tensordot linalg_matmul linalg_multi_dot linalg_vecdot cross linalg_cross cdist lerp grid_sample
    complex polar index_add index_copy index_put scatter scatter_add scatter_reduce masked_scatter
    binary_cross_entropy cross_entropy nll_loss mse_loss huber_loss smooth_l1_loss""".split()  # noqa: SIM905
)
# These write to their first operand, in its type.
_WRITING = frozenset(
    """__setitem__ addmm_ baddbmm_ lerp_ index_add_ index_copy_ index_put_ scatter_ scatter_add_
    scatter_reduce_ masked_scatter_""".split()  # noqa: SIM905
)
_MIXING = _LAYERS | _NORMS | _WIDENING | _WRITING


def convert_input(value: Any, dtype: torch.dtype) -> Any:
    """Of a model's first argument: a tensor, or a tuple that begins with one."""
    if isinstance(value, Tensor):
        return _convert(value, dtype)
    if isinstance(value, tuple) and value:
        return getattr(value, "_make", type(value))([convert_input(value[0], dtype), *value[1:]])
    return value


def input_hook(model: nn.Module, dtype: torch.dtype) -> Function:
    """A forward pre-hook that takes keywords."""
    first = next(iter(inspect.signature(model.forward).parameters), None)

    def hook(_: nn.Module, args: Any, kwargs: Any) -> Any:
        if not args and first in kwargs:
            return args, kwargs | {first: convert_input(kwargs[first], dtype)}
        return convert_input(args, dtype), kwargs

    return hook


def accept_wider_arguments(module: nn.Module, blocks: set[nn.Module], dtype: torch.dtype) -> None:
    """Adapts the model, its blocks, and the layers outside those, whatever the sharding."""
    inside = {part for block in blocks for part in block.modules()}
    for part in module.modules():
        is_layer = bool(parameter_dict(part)) and part not in inside
        if part is module or part in blocks or is_layer or isinstance(part, nn.RNNBase):
            # A method of the class suits a copy of the module too.
            forward = inspect.getattr_static(part, "forward")
            if "forward" in vars(part) or not isinstance(forward, FunctionType):
                vars(part)["forward"] = _accepting(part.forward, dtype, None)
            else:
                vars(part)["forward"] = MethodType(_method(forward, dtype, type(part)), part)


def _accepting(forward: Function, dtype: torch.dtype, kind: type | None) -> Function:
    # PyTorch's recurrent layers check their input's type before any operation sees it.
    converts = kind is not None and forward.__module__ == nn.RNNBase.__module__

    def accepting(*args: Any, **kwargs: Any) -> Any:
        if not _holds_wider((args, kwargs), 5):
            return forward(*args, **kwargs)
        if converts:
            args, kwargs = map_tensors((args, kwargs), lambda x: _convert(x, dtype), "containers")
        with _MixedTypes(dtype):
            return forward(*args, **kwargs)

    # torch.compile keeps a few graphs for each code object, so classes must not share this one.
    accepting.__code__ = accepting.__code__.replace()
    return functools.wraps(forward)(accepting)


_method: Callable[[Function, torch.dtype, type], Function] = functools.cache(_accepting)


def _holds_wider(value: Any, depth: int) -> bool:
    if isinstance(value, Tensor):
        return value.dtype in (torch.float, torch.double)
    if isinstance(value, dict):
        value = list(value.values())
    elif hasattr(type(value), "__dataclass_fields__") and not isinstance(value, nn.Module):
        value = [getattr(value, name, None) for name in value.__dataclass_fields__]
    if depth == 0 or not isinstance(value, (tuple, list)):
        return False
    return any([_holds_wider(each, depth - 1) for each in value])


def _convert(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, Tensor):
        return value.to(dtype) if value.is_floating_point() else value
    if type(value) in (tuple, list):
        return type(value)([_convert(each, dtype) for each in value])
    return value


def _floating_types(values: Any) -> list[torch.dtype]:
    found = []
    for each in values:
        if isinstance(each, Tensor) and each.is_floating_point():
            found.append(each.dtype)
        elif type(each) in (tuple, list):
            found += _floating_types(each)
    return found


class _MixedTypes(TorchFunctionMode):
    """Unlike autocast, it leaves alone an operation whose operands are all fp32."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        if name in _MIXING and (dtype := self._common_type(name, args, kwargs)):
            args = _convert(args, dtype)
            kwargs = {
                key: each if key == "out" else _convert(each, dtype) for key, each in kwargs.items()
            }
        return function(*args, **kwargs)

    def _common_type(self, name: str, args: Any, kwargs: dict[str, Any]) -> torch.dtype | None:
        found = _floating_types([*args, *kwargs.values()])
        if self._dtype not in found or found.count(self._dtype) == len(found):
            return None
        if name in _WRITING:
            return found[0] if args[0].is_floating_point() else None
        if name in _WIDENING:
            return torch.double if torch.double in found else torch.float
        return None if name in _NORMS and found[0] == self._dtype else self._dtype
