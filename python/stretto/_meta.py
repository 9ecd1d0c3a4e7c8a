"""Gives values to a model that was built on the meta device, one unit at a time.

The engine first takes stand-ins that have shapes and no memory. Then each unit's parameters are
made whole, filled, and handed to the engine, so no rank holds more than that beside its shards.
"""

import math
import zlib
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from . import _native
from ._errors import UsageError
from ._mirror import saved_buffers

Initialise = Callable[[nn.Module], object]


def is_on_meta(model: nn.Module) -> bool:
    places = {parameter.is_meta: name for name, parameter in model.named_parameters()}
    if len(places) > 1:
        raise UsageError(
            f"{places[True]!r} is on the meta device and {places[False]!r} is not: build the whole "
            "model there, or none of it"
        )
    return True in places


def replace_tensors(model: nn.Module, new: Mapping[Tensor, Tensor]) -> None:
    """Replaces these parameters and buffers, under all their names."""
    for module in model.modules():
        for name, old in [*module._parameters.items(), *module._buffers.items()]:
            if old is not None and old in new:
                setattr(module, name, new[old])


def add_stand_ins(model: nn.Module) -> set[Tensor]:
    """Returns the buffers that have no values yet."""
    new: dict[Tensor, Tensor] = {old: _blank(old) for old in model.buffers() if old.is_meta}
    blank = set(new.values())
    for old in model.parameters():
        zeros = torch.zeros((), dtype=old.dtype, device="cpu").expand(old.shape)
        new[old] = nn.Parameter(zeros, old.requires_grad)
    replace_tensors(model, new)
    return blank


def _mark_for(dtype: torch.dtype) -> float | int:
    if dtype.is_floating_point or dtype.is_complex:
        return math.nan
    return 0 if dtype == torch.bool else torch.iinfo(dtype).max


def _blank(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    dtype = dtype or like.dtype
    return torch.full(like.shape, _mark_for(dtype), dtype=dtype, device="cpu")


def _expect_filled(name: str, value: Tensor) -> None:
    mark = _mark_for(value.dtype)
    is_blank = value.isnan().any() if math.isnan(mark) else value.numel() and (value == mark).all()
    if is_blank:
        raise UsageError(
            f"nothing gave {name!r} a value, and it was on the meta device: give stretto.wrap a "
            "function `initialise` that fills each module's tensors"
        )


def _reset(module: nn.Module) -> None:
    for name in ("reset_parameters", "_reset_parameters"):
        if callable(reset := getattr(module, name, None)):
            reset()
            return


class Filling:
    """Calls `initialise` on every module, children first, as `Module.apply` does. Random numbers
    follow the seed and the module's name, and so are the same on every layout."""

    def __init__(self, engine: _native.Engine, units: set[nn.Module], seed: int) -> None:
        self._engine = engine
        self._units = units
        self._seed = seed
        # By the model's own parameter: its name, and what stands in its place while it is filled.
        self._whole: dict[Tensor, tuple[str, nn.Parameter]] = {}
        self._filled: set[Tensor] = set()

    def fill(self, model: nn.Module, initialise: Initialise | None, blank: set[Tensor]) -> None:
        """`blank` are the buffers that were on the meta device."""
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            self._fill_unit(model, "", initialise)
        for prefix, module in model.named_modules():
            for name, buffer in module.named_buffers(prefix, recurse=False):
                if buffer in blank:
                    _expect_filled(name, buffer)
            for name, buffer in saved_buffers(module):
                self._engine.set_parameter(f"{prefix}.{name}".lstrip("."), buffer)

    def _fill_unit(self, unit: nn.Module, name: str, initialise: Initialise | None) -> None:
        outer = set(self._whole)
        places: list[tuple[nn.Module, str, Tensor]] = []
        try:
            self._visit(unit, name, initialise, places)
        finally:
            for module, key, own in reversed(places):
                setattr(module, key, own)
        for own in [each for each in self._whole if each not in outer]:
            full, value = self._whole.pop(own)
            _expect_filled(full, value)
            self._engine.set_parameter(full, value)
            self._filled.add(own)

    def _visit(
        self,
        module: nn.Module,
        name: str,
        initialise: Initialise | None,
        places: list[tuple[nn.Module, str, Tensor]],
    ) -> None:
        # A model of transformers has one function for all its modules.
        initialise = initialise or getattr(module, "_init_weights", None)
        for key, child in module.named_children():
            full = f"{name}.{key}".lstrip(".")
            if child in self._units:
                self._fill_unit(child, full, initialise)
            else:
                self._visit(child, full, initialise, places)
        for key, own in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if any(own is whole for _, whole in self._whole.values()):
                continue  # The module has two names.
            places.append((module, key, own))
            setattr(module, key, self._whole_of(own, f"{name}.{key}".lstrip(".")))
        torch.default_generator.manual_seed(zlib.crc32(f"{self._seed} {name}".encode()))
        (initialise or _reset)(module)

    def _whole_of(self, own: Tensor, name: str) -> nn.Parameter:
        if own not in self._whole:
            exact = torch.promote_types(own.dtype, torch.float) if own.is_floating_point() else None
            value = self._engine.get_parameter(name) if own in self._filled else _blank(own, exact)
            self._whole[own] = name, nn.Parameter(value, own.requires_grad)
        return self._whole[own][1]
