"""Gives a model that was built on the meta device its values, one unit at a time.

The engine first takes placeholders that have shapes and no memory. Then each unit's parameters are
made whole, filled, and handed to the engine, so no rank holds more than that beside its shards.
"""

import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from _stretto import _native
from _stretto.torch_internals import (
    NO_TORCH_FUNCTION,
    buffer_dict,
    child_dict,
    parameter_dict,
    reset_method_of,
    tensor_without_memory,
    tree_leaves,
    tree_map_only,
    writes_in_place,
)

from ._errors import UsageError
from ._proxies import saved_buffers
from ._recording import Recorded, Write, is_model_of_transformers, writes_to
from ._world import World

Initialise = Callable[[nn.Module], object]
# The whole shapes of the parameters that are split, by name.
Shapes = Mapping[str, torch.Size]
# A module's parameters or buffers, a key, and what stands there for a while.
_Substitute = tuple[dict[str, Any], str, Tensor]


def is_on_meta(model: nn.Module) -> bool:
    places = {parameter.is_meta: name for name, parameter in model.named_parameters()}
    if len(places) > 1:
        raise UsageError(
            f"{places[True]!r} is on the meta device and {places[False]!r} is not: build the whole "
            "model there, or none of it"
        )
    return True in places


def expect_recorded(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if not isinstance(parameter, Recorded):
            raise UsageError(
                f"Stretto did not see how {name!r} was initialised: import stretto first, and then "
                'build the model under torch.device("meta") from plain nn.Parameters, or give '
                "stretto.wrap a function `initialise` that fills each module's tensors"
            )


def replace_tensors(model: nn.Module, new: Mapping[Tensor, Tensor]) -> None:
    """Replaces these parameters and buffers, under all their names."""
    for module in model.modules():
        for name, old in [*parameter_dict(module).items(), *buffer_dict(module).items()]:
            if old is not None and old in new:
                setattr(module, name, new[old])


def add_placeholders(model: nn.Module) -> dict[Tensor, list[Write]]:
    """Returns the parameters and buffers that have no values yet, each with its writes."""
    new: dict[Tensor, Tensor] = {old: _blank(old) for old in model.buffers() if old.is_meta}
    for old in model.parameters():
        zeros = torch.zeros((), dtype=old.dtype, device="cpu").expand(old.shape)
        new[old] = nn.Parameter(zeros, old.requires_grad)
    replace_tensors(model, new)
    return {placeholder: writes_to(old) for old, placeholder in new.items()}


def first_ranks_seed(world: World) -> int:
    seed = torch.tensor(list(torch.initial_seed().to_bytes(8)), dtype=torch.uint8, device="cpu")
    return int.from_bytes(world.broadcast(seed).tolist())


def _mark_for(dtype: torch.dtype) -> float | int:
    if dtype.is_floating_point or dtype.is_complex:
        return math.nan
    return 0 if dtype == torch.bool else torch.iinfo(dtype).max


def _blank(like: Tensor) -> Tensor:
    return torch.full(like.shape, _mark_for(like.dtype), dtype=like.dtype, device="cpu")


def _is_blank(value: Tensor) -> bool:
    mark = _mark_for(value.dtype)
    return bool(value.isnan().any() if math.isnan(mark) else value.numel() and value.eq(mark).all())


class _Stored(Tensor):
    """Stands for a parameter that is not whole, or for a view of one. Each operation fetches the
    parameter and stores it again, so a module's initialiser may reach into any unit below it."""

    __torch_function__ = NO_TORCH_FUNCTION
    _parameters: "_Parameters"
    _own: Tensor
    _layout: Tensor
    _keeps_writes: bool

    def __new__(
        cls, parameters: "_Parameters", own: Tensor, layout: Tensor, keeps_writes: bool
    ) -> "_Stored":
        where = layout.shape, layout.stride(), layout.storage_offset()
        stored = tensor_without_memory(cls, *where, dtype=layout.dtype, device=torch.device("cpu"))
        stored._parameters, stored._own, stored._layout = parameters, own, layout
        stored._keeps_writes = keeps_writes
        return stored

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        self.copy_(value)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        arguments = args, kwargs or {}
        operands = [each for each in tree_leaves(arguments) if isinstance(each, _Stored)]
        first, parameters = operands[0], operands[0]._parameters
        if operator.is_view:
            args, kwargs = tree_map_only(_Stored, lambda x: x._layout, arguments)
            views = operator(*args, **kwargs)
            return tree_map_only(
                Tensor, lambda x: _Stored(parameters, first._own, x, first._keeps_writes), views
            )
        wholes = {
            own: parameters.read(own).clone() for own in dict.fromkeys(x._own for x in operands)
        }
        reals = {
            x: wholes[x._own].as_strided(x.shape, x.stride(), x.storage_offset()) for x in operands
        }
        args, kwargs = tree_map_only(_Stored, reals.__getitem__, arguments)
        result = operator(*args, **kwargs)
        if writes_in_place(operator):
            for own in dict.fromkeys(x._own for x in operands if x._keeps_writes):
                parameters.write(own, wholes[own])
        placeholders = {real: stored for stored, real in reals.items()}
        return tree_map_only(Tensor, lambda x: placeholders.get(x, x), result)


class _Parameters:
    """Takes a model's own parameters out of it while it is filled. In the place of each is a whole
    tensor, or else a `_Stored`. Every rank makes the same calls."""

    def __init__(self, engine: _native.Engine, model: nn.Module, shapes: Shapes) -> None:
        self._engine = engine
        self.names: dict[Tensor, str] = {own: name for name, own in model.named_parameters()}
        self._shapes = shapes
        self.places: dict[Tensor, list[tuple[nn.Module, str]]] = {own: [] for own in self.names}
        self.of: dict[nn.Module, list[Tensor]] = {}
        for module in model.modules():
            self.of[module] = list(module.parameters(recurse=False))
            for key, own in module.named_parameters(recurse=False, remove_duplicate=False):
                self.places[own].append((module, key))
        self.wholes: dict[Tensor, Tensor] = {}
        self._placed: dict[Tensor, Tensor] = {}
        self._written: set[Tensor] = set()
        self._known: set[Tensor] = set()

    @contextmanager
    def taken_out(self) -> Iterator[None]:
        try:
            for own in self.names:
                self._put(own, self.placeholder(own))
            yield
        finally:
            for own in self.names:
                self._put(own, own)

    def read(self, own: Tensor) -> Tensor:
        if own in self.wholes:
            return self.wholes[own].detach()
        if own in self._written:
            return self._engine.get_parameter(self.names[own]).to(_exact_type(own))
        return _blank(self.layout_of(own))

    def write(self, own: Tensor, value: Tensor) -> None:
        if own in self.wholes:
            self.wholes[own].copy_(value)
            return
        self._engine.set_parameter(self.names[own], value)
        self._written.add(own)
        (self._known.discard if _is_blank(value) else self._known.add)(own)

    def is_known(self, own: Tensor) -> bool:
        return not _is_blank(self.wholes[own]) if own in self.wholes else own in self._known

    def make_whole(self, own: Tensor) -> None:
        if own not in self.wholes:
            self.wholes[own] = nn.Parameter(self.read(own), own.requires_grad)
            self._put(own, self.wholes[own])

    def store(self, own: Tensor) -> None:
        self.write(own, self.wholes.pop(own).detach())
        self._put(own, self.placeholder(own))

    def sync_assignments(self, module: nn.Module) -> None:
        """An initialiser may assign a new parameter. The one that was there takes its values."""
        for own in (each for part in module.modules() for each in self.of.get(part, [])):
            for holder, key in self.places[own]:
                current = parameter_dict(holder)[key]
                if current is not None and current is not self._placed[own]:
                    self.write(own, _blank(self.layout_of(own)).copy_(current))
                    self._put(own, self._placed[own])

    def placeholder(self, own: Tensor, keeps_writes: bool = True) -> Tensor:
        return nn.Parameter(
            _Stored(self, own, self.layout_of(own), keeps_writes), own.requires_grad
        )

    def layout_of(self, own: Tensor) -> Tensor:
        shape = self._shapes.get(self.names[own], own.shape)
        return torch.empty(shape, dtype=_exact_type(own), device="meta")

    def _put(self, own: Tensor, tensor: Any) -> None:
        self._placed[own] = tensor
        for module, key in self.places[own]:
            parameter_dict(module)[key] = tensor


def _exact_type(own: Tensor) -> torch.dtype:
    return torch.promote_types(own.dtype, torch.float) if own.is_floating_point() else own.dtype


@contextmanager
def _substituted(substitutes: Iterable[_Substitute]) -> Iterator[None]:
    before = []
    try:
        for holder, key, tensor in substitutes:
            before.append((holder, key, holder[key]))
            holder[key] = tensor
        yield
    finally:
        for holder, key, tensor in reversed(before):
            holder[key] = tensor


def _tied_places(model: nn.Module, parameters: _Parameters) -> list[_Substitute]:
    """transformers ties weights after it has filled them, so what the followers get is dropped."""
    followers = {
        (part.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2])
        for part in model.modules()
        for name in vars(part).get("all_tied_weights_keys", ())
    }
    substitutes: list[_Substitute] = []
    for own, places in parameters.places.items():
        source = next((each for each in places if each not in followers), places[0])
        nothing = parameters.layout_of(own).to(own.dtype)
        substitutes += [
            (parameter_dict(m), key, nothing) for m, key in places if (m, key) != source
        ]
    return substitutes


class Materialiser:
    """Visits every module, children first, as `Module.apply` does. Random numbers follow the seed
    and the names in the model, and so are the same on every layout."""

    def __init__(
        self,
        engine: _native.Engine,
        model: nn.Module,
        units: set[nn.Module],
        writes: dict[Tensor, list[Write]],
        seed: int,
        shapes: Shapes,
    ) -> None:
        self._engine = engine
        self._model = model
        self._units = units | {model}
        self._writes = writes
        self._seed = seed
        self._parameters = _Parameters(engine, model, shapes)
        self._tied = _tied_places(model, self._parameters)
        self._visited: set[nn.Module | Tensor] = set()
        # The writes that came after the `post_init` of a model of transformers.
        self._late_writes: dict[Tensor, list[Write]] = {}
        # A copy of a layer has that layer's writes, and so gets its values.
        self._labels: dict[Write, str] = {}
        for name, own in [*model.named_parameters(), *model.named_buffers()]:
            for number, write in enumerate(writes.get(own, [])):
                self._labels.setdefault(write, f"{name} {number}")

    def fill(self, initialise: Initialise | None) -> None:
        with torch.no_grad(), torch.random.fork_rng(devices=[]), self._parameters.taken_out():
            self._visit(self._model, "", initialise, None)
            for own, writes in self._late_writes.items():
                self._replay(own, writes)
        for name, own in [*self._model.named_parameters(), *self._model.named_buffers()]:
            if not self._is_known(own):
                raise UsageError(
                    f"nothing gave {name!r} a value, and what functions such as torch.ones return "
                    "on the meta device is not known: fill it in place, as nn.init does, or give "
                    "stretto.wrap a function `initialise` that fills each module's tensors"
                )
        for prefix, module in self._model.named_modules():
            for name, buffer in saved_buffers(module):
                self._engine.set_parameter(f"{prefix}.{name}".lstrip("."), buffer)

    def _visit(
        self,
        module: nn.Module,
        name: str,
        initialise: Initialise | None,
        init_weights: Initialise | None,
    ) -> None:
        if module in self._visited:
            return
        self._visited.add(module)
        # On the meta device, transformers leaves out each model's `_init_weights`.
        if is_model_of_transformers(module) and not vars(module).get("_is_hf_initialized"):
            init_weights = module._init_weights  # type: ignore[assignment]
        parameters = self._parameters
        outer = set(parameters.wholes) if module in self._units else None
        for key, child in module.named_children():
            self._visit(child, f"{name}.{key}".lstrip("."), initialise, init_weights)
        for own in parameters.of[module]:
            parameters.make_whole(own)
        if initialise:
            self._run(initialise, module, name)
        else:
            self._construct(module, name, init_weights)
        if outer is not None:
            for own in [each for each in parameters.wholes if each not in outer]:
                parameters.store(own)

    def _construct(self, module: nn.Module, name: str, init_weights: Initialise | None) -> None:
        """Does what building this module on the CPU would have done."""
        fresh = [own for own in self._tensors_of(module) if own not in self._visited]
        self._visited.update(fresh)
        if init_weights:
            for own in fresh:
                self._defer_late_writes(own)
            # It usually overwrites all that a layer's constructor drew, so that need not be drawn.
            if not child_dict(module):
                self._run(init_weights, module, name, self._tied)
                if all(map(self._is_known, fresh)):
                    return
        for own in fresh:
            self._replay(own, self._writes[own])
        if init_weights:
            self._run(init_weights, module, name, self._tied)
        self._reset_unknown(module, name)

    def _defer_late_writes(self, own: Tensor) -> None:
        writes = self._writes[own]
        early = max((n + 1 for n, each in enumerate(writes) if each.precedes_post_init), default=0)
        self._writes[own], self._late_writes[own] = writes[:early], writes[early:]

    def _reset_unknown(self, module: nn.Module, name: str) -> None:
        """A module may make its tensors by torch.ones, and say the same in `reset_parameters`."""
        reset = reset_method_of(module)
        # PyTorch's own layers have called theirs, unless they were given their weights.
        if not callable(reset) or reset.__module__.startswith("torch.nn."):
            return
        parts = list(module.modules())
        inside = dict.fromkeys(own for part in parts for own in self._tensors_of(part))
        unknown = dict.fromkeys(own for own in inside if not self._is_known(own))
        if not unknown:
            return
        # The others keep what they have.
        known: list[_Substitute] = [
            (buffer_dict(part), key, buffer.clone())
            for part in parts
            for key, buffer in buffer_dict(part).items()
            if buffer is not None and buffer not in unknown
        ]
        for own in inside.keys() - unknown.keys():
            for part, key in self._parameters.places.get(own, []):
                known.append((parameter_dict(part), key, self._parameters.placeholder(own, False)))
        self._run(lambda _: reset(), module, name, known)
        for own in unknown:
            self._replay(own, self._writes[own])

    def _run(
        self,
        initialise: Initialise,
        module: nn.Module,
        name: str,
        substitutes: Iterable[_Substitute] = (),
    ) -> None:
        self._reseed(name)
        with _substituted(substitutes):
            initialise(module)
        self._parameters.sync_assignments(module)

    def _replay(self, own: Tensor, writes: list[Write]) -> None:
        if not writes:
            return
        is_parameter = own in self._parameters.names
        value = self._parameters.read(own) if is_parameter else own
        # Integers have no NaN to spread, so a twin with another mark shows what depends on theirs.
        twin = None if value.is_floating_point() or value.is_complex() else value.clone()
        if twin is not None and _is_blank(twin):
            twin.fill_(1)
        for write in writes:
            for each in [value] if twin is None else [value, twin]:
                if write.function is None:
                    each.fill_(1 if each is twin else _mark_for(each.dtype))
                else:
                    self._reseed(self._labels[write])
                    write.replay(each)
        if twin is not None and not twin.equal(value):
            value.fill_(_mark_for(value.dtype))
        if is_parameter:
            self._parameters.write(own, value)

    def _reseed(self, label: str) -> None:
        torch.default_generator.manual_seed(zlib.crc32(f"{self._seed} {label}".encode()))

    def _tensors_of(self, module: nn.Module) -> list[Tensor]:
        """The module's own parameters and buffers that were on the meta device."""
        buffers = [each for each in module.buffers(recurse=False) if each in self._writes]
        return self._parameters.of[module] + buffers

    def _is_known(self, own: Tensor) -> bool:
        if own in self._parameters.names:
            return self._parameters.is_known(own)
        return own not in self._writes or not _is_blank(own)
