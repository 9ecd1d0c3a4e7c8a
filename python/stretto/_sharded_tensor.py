"""A weight, a gradient or an optimizer's state as a program holds it: a tensor of the whole shape.

An operator that treats each element on its own and writes in place runs on this rank's piece, and
norms of gradients share one small exchange. Any other takes the general path: it gets the whole,
and what it writes is stored again. Inside an optimizer's step, new values stay in pieces too.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from _stretto.torch_internals import (
    NO_TORCH_FUNCTION,
    name_of_operator,
    tensor_without_memory,
    use_foreach_on,
    written_arguments,
)

from ._errors import UsageError
from ._shards import checksum
from ._slot import Placed, Slot

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

# They use only their operand's shape and type.
_FILLS_LIKE = frozenset(["empty_like", "full_like", "ones_like", "zeros_like"])
_MAKES_LIKE = _FILLS_LIKE | {"rand_like", "randint_like", "randn_like", "new_empty", "new_full"}
_MAKES_LIKE |= {"new_ones", "new_zeros", "new_empty_strided"}
# GradScaler's. It also sets a flag, which all ranks must agree on.
_UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"
_ON_LISTS = ("_foreach_", "_fused_adam", "_fused_sgd", _UNSCALE)
_REDUCES_LISTS = ("_foreach_norm", "_foreach_max", "_foreach_powsum", "_foreach_mm")
_UNTAGGED = _FILLS_LIKE | {"_to_copy", "clone", "copy_", "fill_", "masked_fill_", "zero_"}


class ShardedTensor(Tensor):
    __torch_function__ = NO_TORCH_FUNCTION
    placed: Placed
    # For a view, whose shape and strides say where it lies in the whole: the type of that whole.
    viewed_type: torch.dtype | None
    _copy: Tensor | None = None

    def __new__(
        cls,
        placed: Placed,
        dtype: torch.dtype,
        device: torch.device,
        view: Tensor | None = None,
    ) -> "ShardedTensor":
        shape = placed.slot.shape
        if view is None or ((view.shape, view.dtype) == (shape, dtype) and view.is_contiguous()):
            tensor = tensor_without_memory(cls, shape, dtype=dtype, device=device)
            tensor.viewed_type = None
        else:
            layout = view.shape, view.stride(), view.storage_offset()
            tensor = tensor_without_memory(cls, *layout, dtype=view.dtype, device=device)
            tensor.viewed_type = dtype
        tensor.placed = placed
        return tensor

    @property
    def is_all(self) -> bool:
        """Whether it is no view, and still lies in pieces."""
        return self.viewed_type is None and self.placed.former is None

    @property
    def whole_type(self) -> torch.dtype:
        return self.viewed_type or self.dtype

    @classmethod
    def of(cls, placed: Placed) -> "ShardedTensor":
        """In the type of its pieces."""
        slot = placed.slot
        like = slot.master if placed.piece is None else placed.piece
        return cls(placed, like.dtype, like.device if slot.shards.shows_masters else slot.device)

    def read(self) -> Tensor:
        """Its values, which must not be written to."""
        whole = self.placed.slot.shards.read(self.placed, self.whole_type)
        return self.view_in(whole.to(self.device, self.whole_type))

    def view_in(self, whole: Tensor) -> Tensor:
        if self.viewed_type is None:
            return whole
        if self.dtype != self.viewed_type:
            if whole.dtype != self.viewed_type:
                raise UsageError("master weights have other bits: write to them as numbers")
            whole = whole.view(-1).view(self.dtype)
        offset = whole.storage_offset() + self.storage_offset()
        return whole.as_strided(self.shape, self.stride(), offset)

    def copy(self) -> Tensor:
        """A plain copy that lives as long as this does. Ties share it, and so are saved once."""
        placed, shards = self.placed, self.placed.slot.shards
        known = placed.copy[1]() if placed.copy and placed.copy[0] == shards.changes else None
        if known is None or (known.dtype, known.device) != (self.whole_type, self.device):
            known = shards.read(placed, self.whole_type).to(self.device, self.whole_type, copy=True)
            placed.copy = shards.changes, weakref.ref(known)
        self._copy = known
        self.note_copy()
        return self.view_in(known)

    def note_copy(self) -> None:
        shards = self.placed.slot.shards
        if self.placed.kind == "weight" and not shards.is_together:
            shards.copied_at = shards.changes

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        self.detach().copy_(value)

    def numpy(self, *, force: bool = False) -> Any:
        self.note_copy()
        values = self.read().clone().numpy(force=force)
        values.flags.writeable = False  # A write to it would be lost.
        return values

    def tolist(self) -> Any:
        self.note_copy()
        return self.read().tolist()

    def data_ptr(self) -> int:
        return self.copy().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.copy().untyped_storage()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        self.note_copy()
        return self.read().clone().__dlpack__(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        reduced = self.copy().__reduce_ex__(protocol)
        if self.placed.kind == "state":
            self._copy = None  # Its optimizer holds this object for good.
        return reduced

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.read())

    def __format__(self, spec: str) -> str:
        return format(self.read(), spec)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _dispatch(operator, (args, kwargs or {}))


use_foreach_on(ShardedTensor)


def plain(value: Any) -> Any:
    """A copy of a ShardedTensor. Anything else stays as it is."""
    return value.read().clone() if isinstance(value, ShardedTensor) else value


def _map(arguments: Arguments, change: Callable[[Tensor, int | None], Any]) -> Arguments:
    """`change` takes each tensor, and its place if it is in a list."""

    def convert(value: Any, place: int | None = None) -> Any:
        if isinstance(value, list | tuple):
            return [convert(each, number) for number, each in enumerate(value)]
        return change(value, place) if isinstance(value, Tensor) else value

    args, kwargs = arguments
    return tuple(map(convert, args)), {key: convert(value) for key, value in kwargs.items()}


def _tensors_in(values: Any) -> list[Tensor]:
    if isinstance(values, list | tuple):
        return [tensor for each in values for tensor in _tensors_in(each)]
    return [values] if isinstance(values, Tensor) else []


@functools.cache
def _is_elementwise(operator: Any) -> bool:
    name = name_of_operator(operator)
    if torch.Tag.nondeterministic_seeded in operator.tags:
        return False
    if name.startswith(_ON_LISTS):
        return not name.startswith(_REDUCES_LISTS)
    return torch.Tag.pointwise in operator.tags or name in _UNTAGGED


def _dispatch(operator: Any, arguments: Arguments) -> Any:
    args, kwargs = arguments
    name = name_of_operator(operator)
    if torch.Tag.inplace_view in operator.tags:
        if name == "detach_":
            return args[0]
        raise UsageError(f"a sharded tensor cannot change its shape in place, as {name} does")
    if operator.is_view and (views := _views(operator, arguments)) is not None:
        return views
    if name in ("linalg_vector_norm", "_foreach_norm") and (norms := _norms(operator, arguments)):
        return norms if name == "_foreach_norm" else norms[0]

    if name in ("clone", "_to_copy"):
        args[0].note_copy()
    operands = _tensors_in([*args, *kwargs.values()])
    # torch.distributed does not say what it writes.
    is_collective = operator.namespace == "c10d"
    written = operands if is_collective else _tensors_in(written_arguments(operator, args, kwargs))
    if name in ("zero_", "_foreach_zero_") and (slots := _gradient_slots(written)):
        slots[0].shards.clear_gradients(slots, to_none=False)
        return args[0] if name == "zero_" else None
    if _is_elementwise(operator) and (leads := _leads(name, args, operands, written)):
        arguments = _map(arguments, lambda x, place: _operand(x, leads, place))
        if not written or _are_all_at(name, arguments, leads):
            return _on_pieces(operator, arguments, leads, written)
    if name in _MAKES_LIKE:
        like = torch.empty(args[0].shape, dtype=args[0].dtype, device=args[0].device)
        return operator(like, *args[1:], **kwargs)
    return _on_wholes(operator, arguments, written, is_collective)


def _views(operator: Any, arguments: Arguments) -> Any:
    (base, *args), kwargs = arguments
    # In inference mode, `to` and `reshape` come here before it is known whether they copy.
    if (result := operator.decompose(base, *args, **kwargs)) is not NotImplemented:
        return result
    if not isinstance(base, ShardedTensor):
        return None
    if name_of_operator(operator) == "detach" and base.is_all:
        return ShardedTensor(base.placed, base.dtype, base.device)
    whole = torch.empty(base.placed.slot.shape, dtype=base.whole_type, device="meta")
    views = operator(base.view_in(whole), *args, **kwargs)
    made = [ShardedTensor(base.placed, whole.dtype, base.device, x) for x in _tensors_in(views)]
    return made[0] if isinstance(views, Tensor) else made


def _gradient_slots(tensors: list[Tensor]) -> list[Slot]:
    """Empty unless all are the present gradients of one engine."""
    placed = [each.placed for each in tensors if isinstance(each, ShardedTensor) and each.is_all]
    slots = [each.slot for each in placed if each is each.slot.gradient]
    is_all = len(slots) == len(tensors) and all(x.shards is slots[0].shards for x in slots)
    return slots if is_all and not (slots and slots[0].shards.is_pipeline) else []


def _norms(operator: Any, arguments: Arguments) -> list[Tensor] | None:
    args, kwargs = arguments
    tensors = _tensors_in(args[0])
    placed = [each.placed for each in tensors if isinstance(each, ShardedTensor) and each.is_all]
    if len(placed) < len(tensors) or any(args[2:]) or any(kwargs.values()):
        return None
    shards = placed[0].slot.shards
    if any(each.slot.shards is not shards for each in placed):
        return None
    if not shards.is_together and any(each.kind != "gradient" for each in placed):
        return None
    norms = shards.norms(placed, args[1] if args[1:] else 2)
    return [norm.to(each.device) for norm, each in zip(norms, tensors, strict=True)]


def _leads(name: str, args: Any, operands: list[Tensor], written: list[Tensor]) -> list[Slot]:
    """How the operands are to be cut: all alike, or by their place in the lists. Empty if pieces
    will not do."""
    on_lists = name.startswith(_ON_LISTS)
    sharded = [each for each in written or operands if isinstance(each, ShardedTensor)]
    first = args[0] if on_lists else sharded[:1]
    if not first or not all(isinstance(each, ShardedTensor) and each.is_all for each in first):
        return []
    leads = [each.placed.slot for each in first]
    shards = leads[0].shards
    if any(slot.shards is not shards for slot in leads) or not (written or shards.is_together):
        return []
    for number, each in enumerate(written[:-1] if name == _UNSCALE else written):
        if not _is_cut_like(each, leads[number % len(leads)]):
            return []
    if written:
        return leads if all(each.placed.slot.shards is shards for each in sharded) else []
    # A result may be larger than the first operand.
    shapes = {each.shape for each in operands if each.dim() > 0}
    if on_lists:
        lists = [each for each in args if _tensors_in(each) and isinstance(each, list)]
        pairs = [pair for each in lists for pair in zip(each, leads, strict=True)]
        return leads if all(x.shape in ((), slot.shape) for x, slot in pairs) else []
    return leads if torch.broadcast_shapes(leads[0].shape, *shapes) == leads[0].shape else []


def _is_cut_like(tensor: Tensor, lead: Slot) -> bool:
    if not isinstance(tensor, ShardedTensor) or not tensor.is_all:
        return False
    slot = tensor.placed.slot
    is_settled = slot.shards is lead.shards or tensor.placed.kind != "gradient"
    return slot is lead or (is_settled and slot.is_cut_like(lead))


def _operand(tensor: Tensor, leads: list[Slot], place: int | None) -> Tensor:
    if isinstance(tensor, ShardedTensor) and not _is_cut_like(tensor, leads[place or 0]):
        return tensor.read()
    return tensor


def _are_all_at(name: str, arguments: Arguments, leads: list[Slot]) -> bool:
    shards = leads[0].shards
    if shards.is_together:
        return True
    kinds = set()

    def describe(tensor: Tensor, _place: int | None) -> object:
        if not isinstance(tensor, ShardedTensor):
            return checksum(tensor)
        kinds.add(tensor.placed.kind)
        return tensor.placed.address()

    subject = name, _map(arguments, describe)
    return shards.are_all_at(f'{name} on "{leads[0].name}"', subject, kinds)


def _on_pieces(
    operator: Any, arguments: Arguments, leads: list[Slot], written: list[Tensor]
) -> Any:
    name, shards = name_of_operator(operator), leads[0].shards
    on_lists = name.startswith(_ON_LISTS)

    def cut(tensor: Tensor, place: int | None) -> Tensor:
        lead = leads[place or 0]
        if isinstance(tensor, ShardedTensor):
            tensor = tensor.placed.local()
        elif tensor.dim() > 0 and not (on_lists and place is None):
            tensor = lead.piece_of(tensor.expand(lead.shape))
        elif tensor.is_cpu:
            return tensor
        return tensor.to(lead.master.device)

    args, kwargs = _map(arguments, cut)
    if not written:
        result = operator(*args, **kwargs)
        pieces = _tensors_in(result)
        made = [
            ShardedTensor.of(shards.new_state(leads[number % len(leads)], piece))
            for number, piece in enumerate(pieces)
        ]
        return made[0] if isinstance(result, Tensor) else type(result)(made)
    with shards.changing([each.placed for each in written if isinstance(each, ShardedTensor)]):
        result = operator(*args, **kwargs)
    if name == _UNSCALE:
        written[-1].copy_(shards.ranks.all_reduce(args[1], "max"))
    return written[0] if isinstance(result, Tensor) else None


def _on_wholes(
    operator: Any, arguments: Arguments, written: list[Tensor], is_collective: bool
) -> Any:
    # What is written has the type of its pieces, so that master weights keep their precision.
    wholes: dict[Placed, Tensor] = {}
    for each in written:
        if isinstance(each, ShardedTensor) and each.placed not in wholes:
            whole = each.placed.slot.shards.read(each.placed)
            wholes[each.placed] = whole.to(each.device, copy=True)
    originals: dict[int, Tensor] = {}

    def substitute(tensor: Tensor, _place: int | None) -> Tensor:
        if not isinstance(tensor, ShardedTensor):
            is_narrower = any(
                tensor.dtype == each.dtype != wholes[each.placed].dtype
                for each in written
                if isinstance(each, ShardedTensor)
            )
            return tensor.to(next(iter(wholes.values())).dtype) if is_narrower else tensor
        if tensor.placed not in wholes:
            return tensor.read()
        view = tensor.view_in(wholes[tensor.placed])
        originals[id(view)] = tensor
        return view

    args, kwargs = _map(arguments, substitute)
    result = operator(*args, **kwargs)
    if is_collective:
        _wait_for(result)
    for placed, whole in wholes.items():
        if not is_collective or not whole.equal(placed.slot.shards.read(placed).to(whole.device)):
            placed.slot.shards.write(placed, whole)
    if isinstance(result, tuple):
        return tuple(originals.get(id(each), each) for each in result)
    return originals.get(id(result), result)


def _wait_for(result: Any) -> None:
    work = result[-1] if isinstance(result, tuple) else result
    if work is not None and (unboxed := torch.distributed.Work.unbox(work)) is not None:
        unboxed.wait()
