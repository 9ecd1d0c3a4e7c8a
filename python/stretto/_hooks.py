"""Routes the calls of a model's modules through the engine, by attributes of the instances."""

import functools
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch._C._dynamo.eval_frame import set_eval_frame
from torch.utils.checkpoint import checkpoint

from . import _native
from ._errors import UsageError
from ._nested import map_tensors, tensors_in, with_tensors

Function = Callable[..., Any]


class Mark:
    """An attribute of each module that is hooked. A copy's hooks would call the original."""

    def __reduce__(self) -> NoReturn:
        raise UsageError(
            "a wrapped model cannot be copied or pickled: save engine.state_dict(), or load that "
            "into a copy that was made before stretto.wrap"
        )


def mark(module: nn.Module) -> None:
    # First among its attributes, so that a copy fails here and not on a sharded parameter.
    module.__dict__ = {"_stretto": Mark()} | module.__dict__


def is_marked(module: nn.Module) -> bool:
    return "_stretto" in vars(module)


def uncompiled(function: Function, recursive: bool = True) -> Function:
    """torch.compile leaves it alone, and if `recursive`, all that it calls."""
    disabled: Function = torch.compiler.disable(function, recursive=recursive)
    return disabled


def override(owner: object, name: str, around: Function) -> None:
    """From now on `owner.name(...)` is `around(the original, ...)`."""
    original = getattr(owner, name)

    @functools.wraps(getattr(original, "__func__", original))
    def method(_: object, /, *args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    vars(owner)[name] = MethodType(uncompiled(method, recursive=False), owner)


def weakly(method: Function) -> Function:
    """For the native module to call. Python's collector would not see a cycle through there."""
    reference = weakref.WeakMethod(method)

    def call(*args: Any) -> Any:
        alive = reference()
        assert alive is not None, "an object outlives the native one that calls it"
        return alive(*args)

    return call


def cast_floats(value: Any, dtype: torch.dtype | None) -> Any:
    if dtype is None:
        return value
    return map_tensors(value, lambda x: x.to(dtype) if x.is_floating_point() else x, "containers")


def run_recomputed(module: nn.Module, body: Function, args: Any, kwargs: Any) -> Any:
    """Runs `body` now, and again in backward. The second run leaves no trace: it gets copies of the
    arguments and of the module's buffers, as they were before the first."""
    if not torch.is_grad_enabled():
        return body(*args, **kwargs)
    first = [(args, kwargs)]
    as_they_were = map_tensors((args, kwargs), lambda x: x, copies=True)
    places = [(part._buffers, name) for part in module.modules() for name in part._buffers]
    before = map_tensors([owner[name] for owner, name in places], Tensor.clone)

    def swap(buffers: list[Tensor | None]) -> list[Tensor | None]:
        current = [owner[name] for owner, name in places]
        for (owner, name), buffer in zip(places, buffers, strict=True):
            owner[name] = buffer
        return current

    def run(*_: Tensor) -> Any:
        if first:
            own_args, own_kwargs = first.pop()
            return body(*own_args, **own_kwargs)
        own_args, own_kwargs = map_tensors(as_they_were, lambda x: x, copies=True)
        current = swap(map_tensors(before, Tensor.clone))
        try:
            return body(*own_args, **own_kwargs)
        finally:
            swap(current)

    # Given the tensors, it notices a change in place, and learns which device's generator to keep.
    return checkpoint(run, *tensors_in(as_they_were), use_reentrant=False)


class Unit:
    """Has a module's parameters whole while its forward and its hooks run."""

    def __init__(
        self,
        module: nn.Module,
        mirror: _native.UnitMirror,
        dtype: torch.dtype | None,
        recomputes: bool,
        is_seeded: bool,
    ) -> None:
        self._module = module
        self._mirror = mirror
        self._dtype = dtype
        self._recomputes = recomputes
        self._is_seeded = is_seeded
        self._is_running = False
        mark(module)
        call = uncompiled(self._call, recursive=False)
        for name in ("_call_impl", "_compiled_call_impl", "forward"):
            if getattr(module, name) is not None:
                override(module, name, call)

    def _call(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_running:
            return original(*args, **kwargs)
        # torch.compile is off for Stretto's own code, and as the caller had it for the module's.
        compiler = set_eval_frame(None)

        def body(*args: Any, **kwargs: Any) -> Any:
            self._is_running = True
            outer = set_eval_frame(compiler)
            try:
                return original(*args, **kwargs)
            finally:
                set_eval_frame(outer)
                self._is_running = False

        try:
            return self._run(body, *cast_floats((args, kwargs), self._dtype))
        finally:
            set_eval_frame(compiler)

    def _run(self, body: Function, args: Any, kwargs: Any) -> Any:
        # The program's own checkpointing, in the backward pass through this unit.
        if torch._C._current_graph_task_id() >= 0:
            if self._is_seeded or self._recomputes:
                raise UsageError(
                    "torch.utils.checkpoint ran a unit again, which does not work with `seed` or "
                    "`recompute`: turn it off, and give stretto.wrap recompute=True"
                )
            return body(*args, **kwargs)

        result = None

        def with_parameters() -> list[Tensor]:
            nonlocal result
            # A weight that autocast has kept would get its gradient in the call that first cast it.
            torch.clear_autocast_cache()
            if self._recomputes:
                result = run_recomputed(self._module, body, args, kwargs)
            else:
                result = body(*args, **kwargs)
            return tensors_in(result)

        tensors = self._mirror.call(self._module.training, with_parameters)
        return with_tensors(result, tensors)


def synchronise(norm: nn.SyncBatchNorm, mirror: _native.NormMirror) -> None:
    """Has the engine's ranks take the place of a process group."""

    @uncompiled
    def forward(original: Function, input: Tensor) -> Any:
        return mirror.normalise(input, norm.momentum) if norm.training else original(input)

    mark(norm)
    override(norm, "forward", forward)
