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
    value: Any, change: Callable[[Tensor], Tensor], depth: Depth = "objects", copies: bool = False
) -> Any:
    """Containers are tuples, lists, dicts and dataclasses. Objects are those and any other instance
    that cannot be called, such as a cache of keys and values.

    Whatever holds a changed tensor is copied. The rest stays as it is, unless `copies` is set.
    """
    enclosing: set[int] = set()

    def visit(item: Any) -> Any:
        if isinstance(item, Tensor):
            return change(item)
        if isinstance(item, _PLAIN) or id(item) in enclosing:
            return item
        members = _members(item, depth)
        if members is None:
            return item
        enclosing.add(id(item))
        mapped = {key: visit(member) for key, member in members.items()}
        enclosing.remove(id(item))
        changed = {key: member for key, member in mapped.items() if member is not members[key]}
        return _with(item, changed) if changed or copies else item

    try:
        return visit(value)
    finally:
        del visit  # It refers to itself, and would keep the tensors until the next collection.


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
