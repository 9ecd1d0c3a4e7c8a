"""Gives a wrapped model's parameters the behaviour of plain ones, by changing their class.

While the model runs, a parameter is the real memory that the engine has made whole, and costs
nothing extra. What is written to it there is stored when the call ends. At all other times, every
use of it becomes a use of a ShardedTensor.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from _stretto.torch_internals import (
    DATA,
    GRAD,
    child_dict,
    instance_of,
    is_being_compiled,
    is_in_backward,
    parameter_dict,
    tree_leaves,
    use_foreach_on,
    version_of,
    without_torch_function,
)

from ._errors import UsageError
from ._hooks import uncompiled
from ._sharded_tensor import ShardedTensor, plain
from ._shards import Shards
from ._slot import Slot

# By the id of the parameter, which must not keep its engine alive.
_slots: weakref.WeakValueDictionary[int, Slot] = weakref.WeakValueDictionary()
# When a running module first used a parameter's `data`: the engine's memory, and a copy of it.
_exposed: dict[int, tuple[Tensor, Tensor]] = {}

# These need no values, or need the parameter itself.
_AS_IT_IS = frozenset(
    """__set__ __delete__ __len__ __hash__ __dir__ size dim ndimension numel nelement stride
    storage_offset element_size is_floating_point is_complex is_contiguous is_inference is_shared
    is_pinned get_device requires_grad_ register_hook retain_grad grad backward data_ptr
    untyped_storage _has_compatible_shallow_copy_type _is_view""".split()  # noqa: SIM905
)
# These are of the whole, where the parameter itself is a share.
_OF_SHAPE = frozenset(["shape", "size", "numel", "nelement", "stride", "__len__", "nbytes"])
# Those of Tensor itself need memory.
_EXPORTS = frozenset(["numpy", "tolist", "__dlpack__", "__format__"])
_VIEW_ATTRIBUTES = frozenset(["T", "mT", "H", "mH", "real"])


def slot_of(parameter: Tensor) -> Slot | None:
    return _slots.get(id(parameter))


def is_resting(parameter: Tensor) -> bool:
    """Whether it stands for the whole parameter, wherever that lies."""
    return isinstance(parameter, _Resting)


def _weight(slot: Slot, dtype: torch.dtype) -> ShardedTensor:
    if slot.shards.shows_masters:
        return ShardedTensor.of(slot.weight)
    return ShardedTensor(slot.weight, dtype, slot.device)


class _Use(torch.autograd.Function):
    """Leads the gradient of a use outside the model's forward back to the parameter."""

    @staticmethod
    def forward(ctx: Any, parameter: Tensor, slot: Slot, dtype: torch.dtype) -> Tensor:
        ctx.slot, ctx.shape = slot, DATA.__get__(parameter).shape
        return ShardedTensor(slot.weight, dtype, slot.device)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        slot, (gradient,) = ctx.slot, gradients
        if slot.is_held and not slot.is_split:
            return gradient, None, None
        share = slot.own._replace(first=0, length=ctx.shape.numel())
        if not slot.is_held or share.length != gradient.numel() // share.stride * share.run:
            raise UsageError(
                f"{slot.name!r} lies on other stages or expert ranks, so a loss can use it only "
                "through the model's forward: use the optimizer's weight decay, or detach it"
            )
        return share.take(gradient).view(ctx.shape), None, None


class _Wrapped(nn.Parameter):
    """A parameter whose gradient lies in an engine."""

    @property
    def grad(self) -> Tensor | None:
        slot = slot_of(self)
        if slot is None or is_being_compiled():
            return GRAD.__get__(self)  # type: ignore[no-any-return]
        placed = slot.shards.gradient_of(slot)
        return None if placed is None else ShardedTensor.of(placed)

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        slot = slot_of(self)
        if slot is None:
            GRAD.__set__(self, value)
        elif value is None:
            slot.shards.clear_gradients([slot])
        elif not (
            isinstance(value, ShardedTensor) and value.is_all and value.placed is slot.gradient
        ):
            slot.shards.set_gradient(slot, plain(value.detach()))

    @grad.deleter
    def grad(self) -> None:
        self.grad = None


class _Resting(_Wrapped):
    """A parameter between the calls of its module."""

    plain_class: type[nn.Parameter]

    @classmethod
    @uncompiled
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "__get__" and getattr(function.__self__, "__name__", "") in _VIEW_ATTRIBUTES:
            name = ""
        with without_torch_function():
            asked = getattr(function.__self__, "__name__", "") if name == "__get__" else name
            if asked in _OF_SHAPE and args and (slot := slot_of(args[0])) and slot.is_split:
                return function(
                    torch.empty(slot.shape, dtype=slot.dtype, device="meta"), *args[1:], **kwargs
                )
            if name in _AS_IT_IS or name == "__get__":
                return function(*args, **kwargs)
            originals: dict[int, Tensor] = {}
            operands = tree_leaves((args, kwargs))
            met = {
                x.dtype for x in operands if isinstance(x, Tensor) and not isinstance(x, _Resting)
            }

            def substitute(value: Any) -> Any:
                if type(value) in (tuple, list):
                    return type(value)(map(substitute, value))
                if not isinstance(value, _Resting) or (slot := slot_of(value)) is None:
                    return value
                trains = value.requires_grad and torch.is_grad_enabled()
                # Under `precision` it is exact, unless it meets a tensor of 16 bits.
                dtype = slot.dtype if slot.dtype in met else slot.own_dtype
                made = _Use.apply(value, slot, dtype) if trains else _weight(slot, dtype)
                originals[id(made)] = value
                return made

            if name in _EXPORTS:
                function = getattr(ShardedTensor, name)
            args = substitute(args)
            result = function(*args, **{key: substitute(each) for key, each in kwargs.items()})
            return originals.get(id(result), result)

    def detach(self) -> Tensor:
        slot = slot_of(self)
        return DATA.__get__(self) if slot is None else _weight(slot, slot.own_dtype)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        slot = slot_of(self)
        is_itself = isinstance(value, ShardedTensor) and value.is_all and value.placed.slot is slot
        if value is self or (is_itself and value.placed.kind == "weight"):  # type: ignore[attr-defined]
            return
        if slot is None or not slot.can_hold(value):
            values = plain(value.detach())
            if slot is not None:
                release(slot, keeps_state=value.shape == slot.shape)
            DATA.__set__(self, values)
            return
        slot.shards.detach_holders(slot)
        self.detach().copy_(value.detach())

    def _shown(self) -> Tensor:
        slot = slot_of(self)
        return slot.master if slot is not None and slot.shards.shows_masters else self

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        with without_torch_function():
            return Tensor.dtype.__get__(self._shown())  # type: ignore[attr-defined, no-any-return]

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        with without_torch_function():
            return Tensor.device.__get__(self._shown())

    def register_post_accumulate_grad_hook(self, hook: Any) -> Any:
        raise UsageError(
            "a gradient is complete only once every rank's backward has ended, so no hook can have "
            "it: use it after backward"
        )

    def plain_copy(self) -> nn.Parameter:
        made = instance_of(self.plain_class, self.detach().clone(), self.requires_grad)
        vars(made).update(vars(self))
        return made

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return self.plain_copy()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain_copy().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.plain_copy())


class _Running(_Wrapped):
    """A parameter while its module runs. A write through `data` leaves no trace but the values."""

    @property
    def data(self) -> Tensor:
        values: Tensor = DATA.__get__(self)
        if id(self) not in _exposed:
            _exposed[id(self)] = values, values.clone()
        return values

    @data.setter
    def data(self, value: Tensor) -> None:
        if value.shape != self.data.shape:
            raise UsageError("a parameter cannot change its shape while its module runs")
        DATA.__set__(self, plain(value.detach()).to(self.dtype))


@functools.cache
def _classes_for(kind: type[nn.Parameter]) -> tuple[type[_Resting], type[_Running]]:
    resting, running = (
        type(
            kind.__name__, (base,) if kind is nn.Parameter else (base, kind), {"plain_class": kind}
        )
        for base in (_Resting, _Running)
    )
    use_foreach_on(resting)
    return resting, running


def _plain_class(parameter: nn.Parameter) -> type[nn.Parameter]:
    return getattr(parameter, "plain_class", type(parameter))


def release(slot: Slot, keeps_state: bool) -> None:
    """Makes the parameter a plain one on this rank. To train, the engine is then laid out again."""
    if keeps_state:
        slot.shards.make_states_whole(slot)
    slot.shards.detach_holders(slot)
    slot.is_released = True
    slot.parameter.__class__ = _plain_class(slot.parameter)
    del _slots[id(slot.parameter)]


class _Entry:
    def __init__(self, slot: Slot) -> None:
        self.slot = slot
        self.plain_class = _plain_class(slot.parameter)
        self.resting, self.running = _classes_for(self.plain_class)
        # Its class in each running call that uses it, and its version as the first began.
        self.calls: list[type[nn.Parameter]] = []
        self.version = 0


class Parameters:
    """Those of one engine. A module's call is between `enter` and `leave`."""

    def __init__(self, shards: Shards, model: nn.Module, units: set[nn.Module]) -> None:
        self._shards = shards
        self._model = model
        self._units = units
        self._writes: dict[Slot, Tensor] = {}
        self._depth = self._unit_depth = 0
        self.before_training: Callable[[], None] = lambda: None

    def take(self) -> None:
        """Of the layout that the engine has now."""
        entries = {id(slot.parameter): _Entry(slot) for slot in self._shards.slots}
        for key, entry in entries.items():
            _slots[key] = entry.slot
            entry.slot.parameter.__class__ = entry.resting
        self._entries = entries
        self._enclosing: dict[int, list[nn.Module]] = {}
        self._find_units(self._model, [])
        self._of_module: dict[nn.Module, list[_Entry]] = {}
        self._used_by(self._model)  # Now, since a pipeline calls it with stand-ins for its layers.
        self._frozen = [slot for slot in self._shards.slots if not slot.can_train]
        holders = [get(x) for x in self._model.modules() for get in (parameter_dict, child_dict)]
        self._contents = [
            (each, list(each.values()), [*map(id, each.values())]) for each in holders
        ]

    def give_back(self) -> None:
        for key, entry in self._entries.items():
            entry.slot.parameter.__class__ = entry.plain_class
            _slots.pop(key, None)

    def has_changed(self) -> bool:
        """Whether the model has gained or lost a parameter, or one that cannot train should."""
        if any(slot.is_released for slot in self._shards.slots):
            return True
        with without_torch_function():
            if any(slot.parameter.requires_grad for slot in self._frozen):
                return True
        if all([*map(id, holder.values())] == ids for holder, _, ids in self._contents):
            return False
        # torch.func.functional_call puts other tensors in their places for a while.
        return all(isinstance(each, nn.Parameter) for each in self._model.parameters())

    def enter(self, module: nn.Module, is_compiled: bool) -> None:
        shards = self._shards
        if self._depth == 0:
            shards.is_alone = not (torch.is_grad_enabled() or shards.is_in_run)
        self._depth += 1
        self._unit_depth += module in self._units
        for entry in self._used_by(module):
            if shards.is_alone and (entry.slot.is_split or shards.is_pipeline):
                entry.calls.append(entry.resting)
                continue
            entry.calls.append(entry.plain_class if is_compiled else entry.running)
            if entry.slot.is_released:
                continue
            entry.slot.parameter.__class__ = entry.calls[-1]
            if len(entry.calls) == 1:
                entry.version = version_of(entry.slot.parameter)
                # An earlier call inside the same unit has written to it, and it was gathered again.
                if entry.slot in self._writes and not entry.slot.is_resident:
                    DATA.__get__(entry.slot.parameter).copy_(self._writes[entry.slot])

    def leave(self, module: nn.Module) -> None:
        self._depth -= 1
        self._unit_depth -= module in self._units
        for entry in self._used_by(module):
            parameter = entry.slot.parameter
            if entry.calls.pop() is entry.resting or entry.slot.is_released:
                continue
            if entry.calls:
                parameter.__class__ = entry.calls[-1]
                continue
            memory, before = _exposed.pop(id(parameter), (None, None))
            is_suspect = before is not None or version_of(parameter) != entry.version
            # A second run in backward would write the same again.
            if is_suspect and not is_in_backward():
                values = DATA.__get__(parameter)
                if before is None or not values.equal(before):
                    self._writes[entry.slot] = values.clone()
            if memory is not None:
                DATA.__set__(parameter, memory)
            parameter.__class__ = entry.resting

    def before_call(self) -> None:
        if self._depth == 0 and torch.is_grad_enabled() and not is_in_backward():
            self.before_training()

    def after_call(self) -> None:
        while self._writes and self._unit_depth == 0:
            slot = next(iter(self._writes))
            seen = self._writes.pop(slot)
            if slot.is_split:
                raise UsageError(f"{slot.name!r} is split: write to it outside the model's forward")
            if seen.dtype != slot.master.dtype:
                exact = self._shards.read(slot.weight).to(seen.device)
                seen = torch.where(seen == exact.to(seen.dtype), exact, seen)
            with self._shards.within_stage():
                self._shards.write(slot.weight, seen)

    def _used_by(self, module: nn.Module) -> list[_Entry]:
        """A sharded one is whole only in the innermost unit that encloses all its uses."""
        if module not in self._of_module:
            inside = (self._entries.get(id(each)) for each in module.parameters())
            self._of_module[module] = [
                entry
                for entry in inside
                if entry is not None
                and entry.slot.is_held
                and (
                    entry.slot.is_resident
                    or self._enclosing[id(entry.slot.parameter)][-1:] == [module]
                )
            ]
        return self._of_module[module]

    def _find_units(self, module: nn.Module, around: list[nn.Module]) -> None:
        around = [*around, module] if module in self._units else around
        for each in module.parameters(recurse=False):
            known = self._enclosing.get(id(each), around)
            self._enclosing[id(each)] = [unit for unit in known if unit in around]
        for child in module.children():
            self._find_units(child, around)
