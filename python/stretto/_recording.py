"""Records what a program writes to a model's tensors while they are on the meta device.

Such writes have no effect, so a constructor's `nn.init.zeros_` would be lost. From the import of
this module on, each parameter and buffer that is registered on that device notes them, as do its
views. `_meta` replays them on real memory. Tensors on other devices are not touched.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from _stretto.torch_internals import (
    buffer_dict,
    parameter_dict,
    set_is_parameter,
    tree_leaves,
    tree_map_only,
    version_of,
    without_torch_function,
)

# Where their result has the shape of their first argument, it has its values too.
_COPIES = {"bfloat16", "clone", "contiguous", "double", "float", "half", "pad", "to", "type"}


@dataclass(frozen=True)
class _View:
    """Stands for a view of the recorded tensor, whose values a replay lays out contiguously."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def of(self, whole: Tensor) -> Tensor:
        return whole.as_strided(self.shape, self.strides, whole.storage_offset() + self.offset)


@dataclass(frozen=True, eq=False)
class Write:
    """One call that changed a tensor. A copy of that tensor has the very same Write."""

    # None if what it wrote cannot be known, as with the result of torch.randn on the meta device.
    function: Callable[..., object] | None = None
    arguments: Any = ((), {})
    # It came before the `post_init` of a model of transformers that was being built.
    precedes_post_init: bool = field(default_factory=lambda: _is_before_post_init())

    def replay(self, value: Tensor) -> None:
        assert self.function is not None
        args, kwargs = tree_map_only(_View, lambda view: view.of(value), self.arguments)
        if "device" in kwargs:  # The mode of the meta device has added it.
            kwargs = kwargs | {"device": value.device}
        self.function(*args, **kwargs)


@dataclass
class _Record:
    """Shared by a tensor and its views."""

    layout: _View
    dtype: torch.dtype
    is_contiguous: bool
    writes: list[Write]

    @staticmethod
    def of(tensor: Tensor, writes: list[Write]) -> "_Record":
        return _Record(_layout_of(tensor), tensor.dtype, tensor.is_contiguous(), writes)


class Recorded(Tensor):
    """A tensor on the meta device that records the writes to it. It may be an nn.Parameter."""

    _record: _Record

    def __new__(cls, data: Tensor, requires_grad: bool = True, **_: object) -> Any:
        """Loaders replace a parameter by `type(parameter)(values, ...)`."""
        return nn.Parameter(data, requires_grad)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        arguments = args, kwargs or {}
        with without_torch_function():
            own = [each for each in tree_leaves(arguments) if isinstance(each, Recorded)]
            before = [(version_of(each), _view_of(each)) for each in own]
            result = function(*arguments[0], **arguments[1])
            name = getattr(function, "__name__", "")
            views = {id(each): view for each, (_, view) in zip(own, before, strict=True)}
            changed = {
                id(each._record): each
                for each, (version, _) in zip(own, before, strict=True)
                if version_of(each) != version
            }
            for target in changed.values():
                if name == "copy_" and _is_whole(target) and _is_like(args[1], target):
                    target._record.writes = writes_to(args[1])
                else:
                    target._record.writes.append(_write(function, arguments, target, views))
            for output in tree_leaves(result):
                if (
                    own
                    and type(output) is Tensor
                    and output.is_meta
                    and output.layout == torch.strided
                ):
                    _record_output(output, own, name)
        return result

    @property
    def data(self) -> Tensor:
        return _TENSOR.data.__get__(self)  # type: ignore[no-any-return]

    @data.setter
    def data(self, value: Tensor) -> None:
        with without_torch_function():
            _TENSOR.data.__set__(self, value)
            is_known = isinstance(value, Recorded)
            self._record = vars(value)["_record"] if is_known else _Record.of(self, [Write()])

    @property
    def is_meta(self) -> bool:  # type: ignore[override]
        """Some functions of nn.init ask this, and then return without a write."""
        caller = _frames()[1]
        if caller.f_globals is vars(nn.init):
            code = caller.f_code
            kwargs = {name: caller.f_locals[name] for name in code.co_varnames[: code.co_argcount]}
            with without_torch_function():
                function, views = vars(nn.init)[code.co_name], {id(self): _view_of(self)}
                self._record.writes.append(_write(function, ((), kwargs), self, views))
        return True

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        with without_torch_function():
            twin = self.detach().clone().requires_grad_(self.requires_grad)
            set_is_parameter(twin, isinstance(self, nn.Parameter))
            _start_recording(twin, _Record.of(twin, writes_to(self)))
        return memo.setdefault(id(self), twin)  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._plain())

    def _plain(self) -> Tensor:
        with without_torch_function():
            plain = self.detach()
        return nn.Parameter(plain, self.requires_grad) if isinstance(self, nn.Parameter) else plain


_TENSOR: Any = Tensor


def writes_to(tensor: Tensor) -> list[Write]:
    """In order. One that is a part of another tensor has no values that can be known."""
    if not isinstance(tensor, Recorded):
        return []
    with without_torch_function():
        return list(tensor._record.writes) if _is_whole(tensor) else [Write()]


def is_model_of_transformers(module: object) -> bool:
    return hasattr(type(module), "_initialize_weights") and hasattr(type(module), "post_init")


def _frames() -> list[FrameType]:
    """From the caller's outwards."""
    frame, frames = inspect.currentframe(), []
    while frame := frame and frame.f_back:
        frames.append(frame)
    return frames


def _is_before_post_init() -> bool:
    built = (each.f_locals.get("self") for each in _frames() if each.f_code.co_name == "__init__")
    return any(
        is_model_of_transformers(model) and "all_tied_weights_keys" not in vars(model)
        for model in built
    )


def _layout_of(tensor: Tensor) -> _View:
    return _View(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


def _is_whole(tensor: Recorded) -> bool:
    return (_layout_of(tensor), tensor.dtype) == (tensor._record.layout, tensor._record.dtype)


def _is_like(source: object, target: Tensor) -> bool:
    return isinstance(source, Recorded) and source.shape == target.shape


def _view_of(tensor: Recorded) -> _View | None:
    record = tensor._record
    if _is_whole(tensor):
        return _layout_of(torch.empty(tensor.shape, device="meta"))
    if not record.is_contiguous or tensor.dtype != record.dtype:
        return None
    view = _layout_of(tensor)
    return replace(view, offset=view.offset - record.layout.offset)


def _write(
    function: Callable[..., object], arguments: Any, target: Recorded, views: dict[int, Any]
) -> Write:
    """`views` has the recorded operands by their id, as they were before the call."""

    def is_known(operand: Tensor) -> bool:
        if isinstance(operand, Recorded):
            return operand._record is target._record and views[id(operand)] is not None
        return operand.device.type != "meta"

    if not all(is_known(each) for each in tree_leaves(arguments) if isinstance(each, Tensor)):
        return Write()
    # The program may fill a real operand again for the next layer.
    kept = tree_map_only(Tensor, lambda x: views.get(id(x)) or x.detach().cpu().clone(), arguments)
    return Write(function, kept)


def _record_output(output: Tensor, operands: list[Recorded], function: str) -> None:
    """Goes on recording in a view or a copy."""
    for operand in operands:
        if output.untyped_storage() is operand.untyped_storage():
            return _start_recording(output, operand._record)
    if function in _COPIES and output.shape == operands[0].shape:
        _start_recording(output, _Record.of(output, writes_to(operands[0])))


def _start_recording(tensor: Tensor, record: _Record) -> None:
    tensor.__class__ = Recorded
    vars(tensor)["_record"] = record


def _on_registration(module: nn.Module, name: str, tensor: Tensor | None) -> None:
    if tensor is None or type(tensor) not in (Tensor, nn.Parameter) or not tensor.is_meta:
        return
    if tensor.is_inference() or tensor.layout != torch.strided:
        return
    if isinstance(tensor, nn.Parameter):
        set_is_parameter(tensor, True)
    # The module's own `reset_parameters` says nothing about a tensor that was put in its place.
    replaces = parameter_dict(module).get(name, buffer_dict(module).get(name)) is not None
    _start_recording(tensor, _Record.of(tensor, [Write()] if replaces else []))


nn.modules.module.register_module_parameter_registration_hook(_on_registration)
nn.modules.module.register_module_buffer_registration_hook(_on_registration)
