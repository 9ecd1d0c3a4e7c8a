"""Makes the methods of a wrapped model and optimizer work on the engine, or say what to use."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from _stretto.torch_internals import load_state_dict_result, step_post_hooks, step_pre_hooks

from ._engine import Engine
from ._errors import UsageError
from ._hooks import Function, mark, override, uncompiled
from ._pipeline import Values, as_list, as_values
from ._precision import input_hook

_wrapped_parameters = WeakIdKeyDictionary()


def _refuse_other_optimizers(optimizer: Optimizer, *_: object) -> None:
    """Another optimizer would find no gradient on a wrapped parameter, and silently do nothing.
    The wrapped optimizer passes, since it holds pieces in place of the parameters."""
    if any(
        each in _wrapped_parameters for group in optimizer.param_groups for each in group["params"]
    ):
        raise UsageError(
            f"this {type(optimizer).__name__} has parameters of a wrapped model, which has one "
            "optimizer: put them in a group of that one before stretto.wrap, or wrap each part of "
            "the model with its own"
        )


@cache
def _watch_other_optimizers() -> None:
    register_optimizer_step_pre_hook(_refuse_other_optimizers)


def adapt_optimizer(optimizer: Optimizer, engine: Engine) -> None:
    def step(_: Function, closure: Callable[[], Any] | None = None) -> Any:
        for hook in step_pre_hooks(optimizer):
            hook(optimizer, (optimizer, closure), {})
        with torch.enable_grad():
            loss = closure() if closure else None
        engine._step()
        for after in step_post_hooks(optimizer):
            after(optimizer, (optimizer, closure), {})
        return loss

    def unsharded(*_: Any, **__: Any) -> NoReturn:
        raise UsageError(
            "each rank has only its shards of the optimizer's state: save and load it with a "
            "stretto.Checkpointer, or load it before stretto.wrap"
        )

    def grown(*_: Any, **__: Any) -> NoReturn:
        raise UsageError("add parameter groups before stretto.wrap")

    override(optimizer, "step", uncompiled(step))
    override(optimizer, "zero_grad", _zeroing(engine))
    override(optimizer, "state_dict", unsharded)
    override(optimizer, "load_state_dict", unsharded)
    override(optimizer, "add_param_group", grown)


def adapt_model(
    model: nn.Module, engine: Engine, dtype: torch.dtype | None, is_whole: bool
) -> None:
    """`is_whole` says that each rank's own parameters are all of the model, in full precision."""

    def state_dict(original: Function, *args: Any, **kwargs: Any) -> Any:
        if not is_whole:
            raise UsageError(
                "no rank has the whole model in full precision: call engine.state_dict() on every "
                "rank, and save that on one, as with save_pretrained(folder, state_dict=...)"
            )
        state = original(*args, **kwargs)
        # Parameters share their storage, which savers would take for ties.
        copies: dict[tuple[int, torch.Size], Tensor] = {}
        for key, value in state.items():
            if type(value) is Tensor:
                place = value.data_ptr(), value.shape
                state[key] = copies[place] = copies[place] if place in copies else value.clone()
        return state

    def load_state_dict(
        _: Function, state_dict: Any, strict: bool = True, assign: bool = False
    ) -> Any:
        return load_state_dict_result(*engine.load_state_dict(state_dict, strict))

    def forward_in_pipeline(_: Function, input: Values) -> Values:
        if torch.is_grad_enabled():
            raise UsageError(
                "a pipeline trains by engine.run(microbatches, loss): call the model itself only "
                "under torch.no_grad()"
            )
        return as_values(engine._native.forward(as_list(input, "the input")))

    mark(model)
    _wrapped_parameters.update((each, True) for each in model.parameters())
    _watch_other_optimizers()
    override(model, "state_dict", state_dict)
    override(model, "load_state_dict", load_state_dict)
    override(model, "zero_grad", _zeroing(engine))
    if not hasattr(model, "no_sync"):
        vars(model)["no_sync"] = engine.no_sync
    if engine._blocks is not None:
        override(model, "forward", uncompiled(forward_in_pipeline))
    elif dtype is not None:
        hook = uncompiled(input_hook(model, dtype))
        model.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)
    for part in model.modules():
        if hasattr(type(part), "save_pretrained"):
            vars(part)["save_pretrained"] = partial(_save_pretrained, part)


def _save_pretrained(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """transformers writes the type of the model's parameters to the config, and converts the
    weights to that when it loads them. So it is shown the weights that it is given."""
    save = type(model).save_pretrained
    state = inspect.signature(save).bind(model, *args, **kwargs).arguments.get("state_dict") or {}
    weights = [x for x in state.values() if isinstance(x, Tensor) and x.is_floating_point()]
    if not weights:
        return save(model, *args, **kwargs)
    # A few buffers may have another type.
    largest = max(weights, key=Tensor.numel)
    _name_type(getattr(model, "config", None), largest.dtype)
    vars(model)["parameters"] = lambda recurse=True: iter([largest, *weights])
    try:
        return save(model, *args, **kwargs)
    finally:
        del vars(model)["parameters"]


def _name_type(config: Any, dtype: torch.dtype) -> None:
    """Sets the dtype in the configs of the models inside, where they name one."""
    for key in getattr(config, "sub_configs", ()):
        inner = getattr(config, key, None)
        if inner is not None and getattr(inner, "dtype", None) is not None:
            inner.dtype = dtype
        _name_type(inner, dtype)


def _zeroing(engine: Engine) -> Function:
    return uncompiled(lambda _, set_to_none=True: engine._native.zero_grad())
