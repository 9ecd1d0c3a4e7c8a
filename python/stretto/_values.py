"""Turns a program's values into the bytes that a checkpoint holds, and back.

Loading runs no code from the file. So a value is first spelled in what torch.load takes with
`weights_only`: numbers, strings, tensors and lists, with each tuple a kind and its parts. Saving
accepts only what loading does.
"""

import argparse
import collections
import copyreg
import dataclasses
import datetime
import decimal
import enum
import fractions
import io
import pathlib
import pickle
import random
import sys
import types
import uuid
from functools import reduce
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from ._errors import UsageError
from ._sharded_tensor import ShardedTensor

# Version 1 held the state as it was, and so only what `weights_only` takes.
_VERSION = 3

# Building one of these, with any arguments, does nothing else.
_STANDARD_CLASSES: dict[str, type] = {
    kind.__name__: kind
    for kind in (
        *(bool, int, float, str, list, tuple, dict, set, frozenset, range, slice),
        *(collections.Counter, collections.OrderedDict, collections.defaultdict, collections.deque),
        *(datetime.date, datetime.datetime, datetime.time, datetime.timedelta, datetime.timezone),
        *(decimal.Decimal, fractions.Fraction, pathlib.PosixPath, pathlib.PurePosixPath),
        *(argparse.Namespace, types.SimpleNamespace, random.Random, uuid.UUID),
    )
}
# What pickle calls to make an instance without its constructor.
_NEW = vars(copyreg)["__newobj__"]


def pack(name: str, state: Any) -> Tensor:
    try:
        return _as_tensor(_dumps({"version": _VERSION, "state": _encode(state)}))
    except (_Unsupported, RecursionError) as error:
        held = error if isinstance(error, _Unsupported) else "itself"
        raise UsageError(
            f"cannot save {name!r}, which holds {held}: it may hold only tensors, NumPy's values, "
            "generators, numbers, strings, and containers, dataclasses and enums of them"
        ) from None


def unpack(name: str, packed: Tensor) -> Any:
    try:
        envelope = _loads(_as_bytes(packed))
        if envelope["version"] > _VERSION:
            raise UsageError(f"{name!r} was saved by a newer Stretto: upgrade to load it")
        return envelope["state"] if envelope["version"] == 1 else _decode(envelope["state"])
    except (pickle.UnpicklingError, _Unsupported, ImportError) as error:
        raise UsageError(
            f"cannot load {name!r}: define or import the classes of its values first ({error})"
        ) from error


def is_loaded_in_place(value: object) -> bool:
    kinds = Tensor, dict, list, set, collections.deque, random.Random, torch.Generator
    return isinstance(value, kinds) or _numpy_kind(value) in ("array", "Generator", "RandomState")


def load_into(own: Any, saved: Any) -> Any:
    """Returns what replaces `own`: itself wherever that can be, since others may hold it."""
    if isinstance(own, dict) and isinstance(saved, dict):
        loaded = {key: load_into(own.get(key), each) for key, each in saved.items()}
        own.clear()
        for key, each in loaded.items():
            own[key] = each
    elif isinstance(own, Tensor) and isinstance(saved, Tensor):
        if (own.shape, own.dtype) == (saved.shape, saved.dtype):
            own.detach().copy_(saved)
        else:
            own.data = saved.to(own.device)
    elif type(own) is not type(saved):
        return saved
    elif isinstance(own, list | tuple):
        items = list(map(load_into, own, saved)) if len(own) == len(saved) else saved
        if isinstance(own, tuple):
            return getattr(own, "_make", type(own))(items)
        own[:] = items
    elif isinstance(own, set | collections.deque):
        own.clear()
        own.update(saved) if isinstance(own, set) else own.extend(saved)
    elif isinstance(own, random.Random):
        own.setstate(saved.getstate())
    elif isinstance(own, torch.Generator):
        own.set_state(saved.get_state())
    else:
        return _load_into_numpy(own, saved)
    return own


def _load_into_numpy(own: Any, saved: Any) -> Any:
    match _numpy_kind(own):
        case "array" if (own.shape, own.dtype) == (
            saved.shape,
            saved.dtype,
        ) and own.flags.writeable:
            own[...] = saved
        case "Generator":
            own.bit_generator.state = saved.bit_generator.state
        case "RandomState":
            own.set_state(saved.get_state(legacy=False))
        case _:
            return saved
    return own


class _Unsupported(Exception):
    """Its message describes the value."""


def _encode(value: Any) -> Any:
    kind = type(value)
    if kind is int and value.bit_length() > 1024:
        return "int", hex(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind is list:
        return [_encode(each) for each in value]
    if kind is tuple or kind is dict:
        return kind.__name__, _encode(list(value.items() if kind is dict else value))
    if kind is bytes or kind is bytearray:
        return kind.__name__, _as_tensor(value)
    if isinstance(value, Tensor) and isinstance(value.detach(), ShardedTensor):
        return _encode(value.detach().clone())
    if kind in (Tensor, nn.Parameter) and value.layout == torch.strided and not value.is_meta:
        # Without their devices, the equal values of two ranks have equal bytes.
        return kind.__name__, value.detach().cpu(), value.requires_grad
    if kind is torch.Generator:
        return "generator", value.device.type, value.get_state()
    if numpy_kind := _numpy_kind(value):
        return "numpy", numpy_kind, _encode(_parts_of_numpy(numpy_kind, value))
    if isinstance(value, type):
        return "class", *_name_of(value)
    if isinstance(value, enum.Enum):
        return "enum", _encode(kind), _encode(value.value)
    if kind in _STANDARD_CLASSES.values() or _is_record(kind):
        return _encode_instance(value)
    try:
        _loads(_dumps(value))
    except Exception:
        raise _Unsupported(f"a {kind.__name__}") from None
    return "torch", value


def _decode(encoded: Any) -> Any:
    match encoded:
        case list():
            return [_decode(each) for each in encoded]
        case ("int", digits):
            return int(digits, 16)
        case ("tuple" | "dict" as kind, items):
            return _STANDARD_CLASSES[kind](_decode(items))
        case ("bytes" | "bytearray" as kind, data):
            return bytes(_as_bytes(data)) if kind == "bytes" else _as_bytes(data)
        case ("Tensor", tensor, requires_grad):
            return tensor.requires_grad_(requires_grad)
        case ("Parameter", tensor, requires_grad):
            return nn.Parameter(tensor, requires_grad)
        case ("generator", device, state):
            return torch.Generator(device).set_state(state)
        case ("numpy", kind, parts):
            return _numpy_from(kind, _decode(parts))
        case ("class", module, name):
            return _class_named(module, name)
        case ("enum", kind, value) if issubclass(kind := _decode(kind), enum.Enum):
            return kind(_decode(value))
        case ("instance", parts):
            return _instance_from(*_decode(parts))
        case ("torch", value):
            return value
        case tuple():
            raise _Unsupported("an unknown kind of value")
    return encoded


def _is_record(kind: type) -> bool:
    return dataclasses.is_dataclass(kind) or (issubclass(kind, tuple) and hasattr(kind, "_fields"))


def _name_of(kind: type) -> tuple[str, str]:
    if kind in _STANDARD_CLASSES.values():
        return "", kind.__name__
    if _class_named(kind.__module__, kind.__qualname__) is not kind:
        raise _Unsupported(f"the class {kind.__qualname__}, whose name now means another")
    return kind.__module__, kind.__qualname__


def _class_named(module: str, name: str) -> Any:
    """Looks only among the modules that are imported already, so that loading runs no code."""
    if not module and name in _STANDARD_CLASSES:
        return _STANDARD_CLASSES[name]
    found: Any = sys.modules.get(module)
    found = reduce(lambda owner, part: getattr(owner, part, None), name.split("."), found)
    if isinstance(found, type) and (_is_record(found) or issubclass(found, enum.Enum)):
        return found
    raise _Unsupported(f"the class {module}.{name}")


def _encode_instance(value: Any) -> Any:
    make, args, state, items, pairs = (*value.__reduce_ex__(4), None, None, None)[:5]
    if make is not _NEW and make not in _STANDARD_CLASSES.values():
        raise _Unsupported(f"a {type(value).__name__}")
    parts = [None if make is _NEW else make, args, state, list(items or ()), list(pairs or ())]
    return "instance", _encode(parts)


def _instance_from(make: Any, args: Any, state: Any, items: Any, pairs: Any) -> Any:
    if make is not None and make not in _STANDARD_CLASSES.values():
        raise _Unsupported(f"a call of {make}")
    value = (make or _NEW)(*args)
    if state is not None and hasattr(value, "__setstate__"):
        value.__setstate__(state)
    elif state is not None:
        # With slots, it is a pair of dicts.
        for attributes in state if isinstance(state, tuple) else [state]:
            for name, each in (attributes or {}).items():
                object.__setattr__(value, name, each)
    for each in items:
        value.append(each)
    for key, each in pairs:
        value[key] = each
    return value


def _numpy_kind(value: object) -> str | None:
    if (numpy := sys.modules.get("numpy")) is None:
        return None
    if type(value) is numpy.ndarray:
        return "array"
    if isinstance(value, numpy.generic | numpy.dtype):
        return "scalar" if isinstance(value, numpy.generic) else "dtype"
    if (generators := sys.modules.get("numpy.random")) is None:
        return None
    if type(value) in (generators.Generator, generators.RandomState):
        return type(value).__name__
    return "BitGenerator" if isinstance(value, generators.BitGenerator) else None


def _parts_of_numpy(kind: str, value: Any) -> Any:
    numpy = sys.modules["numpy"]
    if kind in ("Generator", "RandomState", "BitGenerator"):
        bits = value.bit_generator if kind == "Generator" else value
        state = value.get_state(legacy=False) if kind == "RandomState" else bits.state
        _bit_generator_for(state)
        return state
    array = numpy.empty(0, value) if kind == "dtype" else numpy.asarray(value)
    if array.dtype == object:
        return array.shape, list(array.flat)
    if array.dtype.hasobject:
        raise _Unsupported(f"an array of {array.dtype}")
    numpy.save(file := io.BytesIO(), array, allow_pickle=False)
    return file.getvalue()


def _numpy_from(kind: str, parts: Any) -> Any:
    numpy = import_module("numpy")
    if kind == "RandomState":
        generator = numpy.random.RandomState(_bit_generator_for(parts))
        generator.set_state(parts)
        return generator
    if kind in ("Generator", "BitGenerator"):
        bits = _bit_generator_for(parts)
        bits.state = parts
        return numpy.random.Generator(bits) if kind == "Generator" else bits
    if isinstance(parts, bytes):
        array = numpy.load(io.BytesIO(parts), allow_pickle=False)
    else:
        array = numpy.fromiter(parts[1], object, len(parts[1])).reshape(parts[0])
    return array if kind == "array" else array.dtype if kind == "dtype" else array[()]


def _bit_generator_for(state: dict[str, Any]) -> Any:
    generators = import_module("numpy.random")
    kind = getattr(generators, state["bit_generator"], None)
    if not (isinstance(kind, type) and issubclass(kind, generators.BitGenerator)):
        raise _Unsupported(f"a {state['bit_generator']}")
    return kind()


def _dumps(value: Any) -> bytes:
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def _loads(data: bytes | bytearray) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def _as_tensor(data: bytes | bytearray) -> Tensor:
    if not data:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _as_bytes(tensor: Tensor) -> bytearray:
    data = bytearray(len(tensor))
    if data:
        torch.frombuffer(data, dtype=torch.uint8).copy_(tensor)
    return data
