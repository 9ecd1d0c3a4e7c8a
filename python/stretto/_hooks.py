"""Routes the calls of a model's modules through the engine, by attributes of the instances."""

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import MethodType
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor, nn

from _stretto import _native
from _stretto.torch_internals import (
    CALL_METHODS,
    forward_pre_hook_keys,
    has_saved_tensor_hooks,
    is_compiled,
    is_in_backward,
    next_sequence_number,
    swap_compiler,
    was_computed_since,
    without_forward_pre_hooks,
)

from ._errors import UsageError
from ._nested import tensors_in, with_tensors
from ._recompute import attributes_of, run_recomputed

Function = Callable[..., Any]
_CHECKPOINT = "_gradient_checkpointing_func"


class Mark:
    """An attribute of each module that is hooked. A copy's hooks would call the original."""

    def __reduce__(self) -> NoReturn:
        raise UsageError(
            "a wrapped module with its own way of being copied cannot be: load its state_dict() "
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


@contextmanager
def replaced(holder: dict[str, Any], **values: Any) -> Iterator[None]:
    before = {key: holder[key] for key in values if key in holder}
    holder.update(values)
    try:
        yield
    finally:
        for key in values.keys() - before.keys():
            del holder[key]
        holder.update(before)


def around_own_checkpoint(module: nn.Module, around: Function) -> AbstractContextManager[None]:
    """A layer of transformers may checkpoint itself inside its forward, and so run again without
    what stands around that. Inside this, both runs become `around(the run, ...)`."""
    checkpoint = vars(module).get(_CHECKPOINT)
    if checkpoint is None:
        return nullcontext()

    def with_around(run: Function, /, *args: Any, **kwargs: Any) -> Any:
        return checkpoint(functools.partial(around, run), *args, **kwargs)

    return replaced(vars(module), **{_CHECKPOINT: with_around})


def weakly(method: Function) -> Function:
    """A weak callback for the native module, since Python's collector sees no cycle through it."""
    reference = weakref.WeakMethod(method)

    def call(*args: Any) -> Any:
        alive = reference()
        assert alive is not None, "an object outlives the native one that calls it"
        return alive(*args)

    return call


class Calls(Protocol):
    """What is told of the calls of a model's modules. See _parameters.py."""

    def before_call(self) -> None: ...
    def enter(self, module: nn.Module, is_compiled: bool) -> None: ...
    def leave(self, module: nn.Module) -> None: ...
    def after_call(self) -> None: ...


class Hooked:
    """Has a module's parameters whole while its forward and its hooks run. For a unit, which has a
    `proxy`, that takes a call of the engine."""

    def __init__(self, module: nn.Module, calls: Calls, recomputes: bool, is_seeded: bool) -> None:
        self._module = module
        self._calls = calls
        self.proxy: _native.UnitProxy | None = None
        self.parts: list[nn.Module] = []
        self._recomputes = recomputes
        self._is_seeded = is_seeded
        self._is_running = False
        mark(module)
        call = uncompiled(self._call, recursive=False)
        for name in CALL_METHODS:
            if getattr(module, name) is not None:
                override(module, name, call)

    def _call(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_running:
            return original(*args, **kwargs)
        # torch.compile is off for Stretto's own code, and as the caller had it for the module's.
        compiler = swap_compiler(None)

        def body(*args: Any, **kwargs: Any) -> Any:
            inner = swap_compiler(None)
            self._calls.enter(self._module, compiler is not None or is_compiled(self._module))
            self._is_running = True
            own_checkpoint = around_own_checkpoint(self._module, self._run_inside)
            try:
                with own_checkpoint:
                    swap_compiler(compiler)
                    try:
                        return original(*args, **kwargs)
                    finally:
                        swap_compiler(None)
            finally:
                self._is_running = False
                self._calls.leave(self._module)
                swap_compiler(inner)

        try:
            self._calls.before_call()
            result = (
                self._run(self.proxy, body, args, kwargs) if self.proxy else body(*args, **kwargs)
            )
            self._calls.after_call()
            return result
        finally:
            swap_compiler(compiler)

    def _run_inside(self, run: Function, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_running:
            return run(*args, **kwargs)
        if self.proxy:
            self.proxy.prepare_second_call()
        self._calls.enter(self._module, False)
        try:
            return run(*args, **kwargs)
        finally:
            self._calls.leave(self._module)

    def _run(self, proxy: _native.UnitProxy, body: Function, args: Any, kwargs: Any) -> Any:
        # A call in backward comes from the program's own activation checkpointing.
        if is_in_backward():
            if self._is_seeded or self._recomputes:
                raise UsageError(
                    "torch.utils.checkpoint ran a unit again, which does not work with `seed` or "
                    "`recompute`: turn it off, and give stretto.wrap recompute=True"
                )
            proxy.prepare_second_call()
            return body(*args, **kwargs)

        result = None

        def with_parameters(is_short_of_memory: bool) -> list[Tensor]:
            nonlocal result
            # A weight that autocast has kept would get its gradient in the call that first cast it.
            torch.clear_autocast_cache()
            first_node = next_sequence_number()
            # A program that handles what is saved, as by its own checkpointing, is left to do so.
            if self._recomputes or (is_short_of_memory and not has_saved_tensor_hooks()):
                result = run_recomputed(self._module, body, args, kwargs, proxy.run_again)
            else:
                result = body(*args, **kwargs)
            outputs = tensors_in(result)
            return outputs + self._side_outputs(outputs, (args, kwargs), first_node)

        tensors = proxy.call(self._module.training, with_parameters)
        return with_tensors(result, tensors)

    def _side_outputs(self, outputs: list[Tensor], arguments: Any, first_node: int) -> list[Tensor]:
        """What the call has left in its arguments or in attributes, such as a side loss. Backward
        may come to the unit by those first."""

        def is_new(tensor: Tensor) -> bool:
            return was_computed_since(tensor, first_node)

        # If it passes its inputs on, the engine gives them a node that comes before all others.
        floats = [each for each in outputs if each.is_floating_point()]
        if not torch.is_grad_enabled() or (floats and not any(map(is_new, floats))):
            return []
        kept = [
            each
            for part in self.parts
            for each in attributes_of(part).values()
            if isinstance(each, Tensor | list | tuple | dict)
        ]
        return list(filter(is_new, tensors_in((arguments, kept))))


def synchronise(norm: nn.SyncBatchNorm, proxy: Callable[[], _native.NormProxy]) -> None:
    """Has the engine's ranks take the place of a process group."""

    @uncompiled
    def forward(original: Function, input: Tensor) -> Any:
        return proxy().normalise(input, norm.momentum) if norm.training else original(input)

    mark(norm)
    override(norm, "forward", forward)


def copy_without_additions(model: nn.Module, before: dict[nn.Module, dict[str, Any]]) -> None:
    """From now on, a copy or a pickle of a module has only the attributes that are the program's.

    `before` has the modules' attributes from before they were hooked, with copies of their dicts.
    """
    for module in model.modules():
        old = before.get(module, vars(module))
        added = {
            name
            for name, each in vars(module).items()
            if callable(each) and old.get(name) is not each
        }
        if added:
            kept = {name: old[name] for name in added if name in old}
            own = forward_pre_hook_keys(vars(module)) - forward_pre_hook_keys(old)
            vars(module)["__getstate__"] = functools.partial(_state, module, added, kept, own)


def _state(
    module: nn.Module, added: set[str], replaced: dict[str, Any], hooks: set[int]
) -> dict[str, Any]:
    state = type(module).__getstate__(module)
    dropped = added | {"_stretto", "__getstate__"}
    own = {name: each for name, each in state.items() if name not in dropped}
    return without_forward_pre_hooks(own | replaced, hooks)
