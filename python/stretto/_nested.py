"""Finds and replaces the tensors in a value, however it nests them."""

import copy
import dataclasses
from collections.abc import Callable, Iterable
from enum import Enum
from types import ModuleType
from typing import Any, Literal

from torch import Tensor

Depth = Literal["containers", "objects"]

_PLAIN = (type(None), bool, int, float, str, bytes, Enum, ModuleType)


def map_tensors(
    value: Any,
    change: Callable[[Tensor], Tensor],
    depth: Depth = "objects",
    copies: bool = False,
    _enclosing: tuple[int, ...] = (),
) -> Any:
    """Containers are tuples, lists, dicts and dataclasses. Objects are those and any other instance
    that cannot be called, such as a cache of keys and values.

    Whatever holds a changed tensor is copied. The rest stays as it is, unless `copies` is set.
    """
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, _PLAIN) or id(value) in _enclosing:
        return value
    members = _members(value, depth)
    if members is None:
        return value
    changed = {}
    for key, member in members.items():
        mapped = map_tensors(member, change, depth, copies, (*_enclosing, id(value)))
        if mapped is not member:
            changed[key] = mapped
    return _with(value, changed) if changed or copies else value


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(value, note)
    return found


def with_tensors(value: Any, tensors: Iterable[Tensor]) -> Any:
    """Puts these in the places of those that `tensors_in` finds."""
    supply = iter(tensors)
    return map_tensors(value, lambda _: next(supply))


def _members(item: Any, depth: Depth) -> dict[Any, Any] | None:
    if isinstance(item, tuple | list):
        return dict(enumerate(item))
    if isinstance(item, dict):
        return item
    if callable(item):
        return None
    if dataclasses.is_dataclass(item):
        return {field.name: getattr(item, field.name, None) for field in dataclasses.fields(item)}
    return getattr(item, "__dict__", None) if depth == "objects" else None


def _with(item: Any, changed: dict[Any, Any]) -> Any:
    if isinstance(item, tuple):
        members = [changed.get(place, member) for place, member in enumerate(item)]
        return getattr(item, "_make", type(item))(members)
    twin = copy.copy(item)
    if twin is item:
        return item
    for key, member in changed.items():
        if isinstance(twin, list | dict):
            twin[key] = member
        else:
            object.__setattr__(twin, key, member)
    return twin
