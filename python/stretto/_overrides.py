"""Makes the methods of a wrapped model and optimizer work on the engine, or say what to use."""

import inspect
import os
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from _stretto.torch_internals import (
    CONVERT_METHOD,
    leave_unscaling_to_scaler,
    load_state_dict_result,
    step_post_hooks,
    step_pre_hooks,
    tree_map_only,
)

from ._engine import Engine
from ._errors import UsageError
from ._hooks import Function, mark, override, uncompiled
from ._microbatches import Values
from ._optimizer import ShardedOptimizer
from ._parameters import slot_of
from ._pipeline import Blocks, as_list, as_values
from ._precision import input_hook
from ._proxies import saved_buffers
from ._sharded_tensor import ShardedTensor, plain
from ._shards import checksum

NOT_THE_MODELS = (
    "the optimizer has a parameter that is not the model's: make it after the model is complete, "
    "or wrap an nn.ModuleList of all that it trains"
)


def adopt_if_wrapped(optimizer: Optimizer, *_: object) -> None:
    if "_stretto" in vars(optimizer):
        return
    for group in optimizer.param_groups:
        for slot in filter(None, map(slot_of, group["params"])):
            assert isinstance(slot.shards.engine, Engine)
            adopt(optimizer, slot.shards.engine)
            return


@cache
def _watch_optimizers() -> None:
    """Optimizers have no hook for being made. One that was made before `wrap`, and not given to it,
    is found in its first step, which is right too, but slow."""
    add_param_group = Optimizer.add_param_group

    @wraps(add_param_group)
    def add_and_adopt(optimizer: Optimizer, param_group: dict[str, Any]) -> None:
        add_param_group(optimizer, param_group)
        adopt_if_wrapped(optimizer)

    zero_grad = Optimizer.zero_grad

    @wraps(zero_grad)
    def clear_at_once(optimizer: Optimizer, set_to_none: bool = True) -> None:
        """Libraries' stand-ins for an optimizer inherit this, and pass its attributes on."""
        sharded = getattr(optimizer, "_stretto", None)
        if sharded is None or sharded.optimizer is optimizer:
            return zero_grad(optimizer, set_to_none)
        sharded.optimizer.zero_grad(set_to_none)

    Optimizer.add_param_group = add_and_adopt  # type: ignore[method-assign, assignment]
    Optimizer.zero_grad = clear_at_once  # type: ignore[method-assign, assignment]
    register_optimizer_step_pre_hook(adopt_if_wrapped)


def adopt(optimizer: Optimizer, engine: Engine) -> ShardedOptimizer:
    layout = engine._layout
    shards, sharded = layout.shards, layout.optimizers.add(optimizer)

    def step(original: Function, closure: Callable[[], Any] | None = None) -> Any:
        if shards.is_together:  # It is a part of another optimizer.
            return original(closure) if closure else original()
        for hook in step_pre_hooks(optimizer):
            hook(optimizer, (optimizer, closure), {})
        layout.sync()
        strangers = sharded.strangers()
        if any(slot_of(each) is None and each.grad is not None for each in strangers):
            raise UsageError(NOT_THE_MODELS)
        repeats = closure and not sharded.takes_pieces and _repeats_closure(optimizer)
        if repeats or any(map(slot_of, strangers)):
            loss = sharded.step_alone(closure)
        else:
            with torch.enable_grad():
                loss = closure() if closure else None
            engine._step(sharded)
        for after in step_post_hooks(optimizer):
            after(optimizer, (optimizer, closure), {})
        return loss

    def zero_grad(_: Function, set_to_none: bool = True) -> None:
        slots = [slot for _, slot in sharded.members()]
        if len(layout.optimizers.all) == 1 and not shards.is_together:
            slots = shards.slots  # No other optimizer would ever clear the rest.
        shards.clear_gradients(slots, set_to_none)
        for each in sharded.strangers():
            each.grad = None

    def load_state_dict(original: Function, state_dict: dict[str, Any]) -> None:
        whole = tree_map_only(ShardedTensor, plain, state_dict)
        digests = tree_map_only(Tensor, checksum, whole["state"])
        if not shards.are_all_at("optimizer.load_state_dict", digests, ["state"]):
            raise UsageError("every rank must load the same state into an optimizer")
        with shards.showing_masters():
            original(whole)
        sharded.shard_state()

    def refuse_in_pipeline(*_: Any, **__: Any) -> None:
        raise UsageError(
            "each rank has only the state of its own stages: save and load it with a "
            "stretto.Checkpointer, or load it before stretto.wrap"
        )

    vars(optimizer)["_stretto"] = sharded
    leave_unscaling_to_scaler(optimizer)
    override(optimizer, "step", uncompiled(step))
    override(optimizer, "zero_grad", uncompiled(zero_grad))
    override(optimizer, "load_state_dict", load_state_dict)
    for name in ("state_dict", "load_state_dict") if shards.is_pipeline else ():
        override(optimizer, name, refuse_in_pipeline)
    return sharded


def _repeats_closure(optimizer: Optimizer) -> bool:
    """Those that need one, as L-BFGS does, or that hold another optimizer, as SAM does."""
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    holds_another = any(isinstance(each, Optimizer) for each in vars(optimizer).values())
    return holds_another or (closure is not None and closure.default is closure.empty)


def adapt_model(model: nn.Module, engine: Engine, dtype: torch.dtype | None) -> None:
    shards = engine._layout.shards

    def refuse_in_pipeline(*_: Any, **__: Any) -> None:
        raise UsageError(
            "each rank has only its own stages' buffers: call engine.state_dict() and "
            "engine.evaluate() on every rank"
        )

    def zero_grad(_: Function, set_to_none: bool = True) -> None:
        shards.clear_gradients(shards.slots, set_to_none)

    def convert(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        with shards.converting():
            return original(*args, **kwargs)

    def generate(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        needed = sum(slot.shape.numel() * slot.dtype.itemsize for slot in shards.slots)
        has_room = 2 * needed < _free_bytes(engine.world.device, len(shards.group))
        with shards.keeping_fetched() if has_room else nullcontext():
            return original(*args, **kwargs)

    def load_state_dict(
        _: Function, state_dict: Any, strict: bool = True, assign: bool = False
    ) -> Any:
        missing, unexpected = engine.load_state_dict(state_dict, strict)
        if not strict:  # As in PyTorch, that lists the absent keys of a tied weight too.
            missing = [key for key in engine._entries()[1] if key not in state_dict]
        return load_state_dict_result(missing, unexpected)

    def forward_in_pipeline(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if shards.is_in_run:
            return original(*args, **kwargs)
        if torch.is_grad_enabled():
            raise UsageError(
                "a pipeline trains by engine.run(microbatches): call the model itself only under "
                "torch.no_grad()"
            )
        if isinstance(engine._blocks, Blocks):
            return forward_in_turn(*args, **kwargs)
        return (refuse_in_pipeline if has_buffers_elsewhere else original)(*args, **kwargs)

    def forward_in_turn(input: Values) -> Values:
        with shards.running():
            return as_values(engine._native.forward(as_list(input, "the input")))

    has_buffers_elsewhere = shards.is_pipeline and any(map(saved_buffers, model.modules()))
    mark(model)
    _watch_optimizers()
    if has_buffers_elsewhere:
        override(model, "state_dict", refuse_in_pipeline)
    override(model, "load_state_dict", load_state_dict)
    override(model, CONVERT_METHOD, convert)
    override(model, "zero_grad", uncompiled(zero_grad))
    if inspect.ismethod(getattr(model, "generate", None)):
        override(model, "generate", generate)
    if not hasattr(model, "no_sync"):
        vars(model)["no_sync"] = engine.no_sync
    if engine._blocks is not None:
        override(model, "forward", uncompiled(forward_in_pipeline))
    if dtype is not None and not isinstance(engine._blocks, Blocks):
        hook = uncompiled(input_hook(model, dtype))
        model.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)
    for part in model.modules():
        if hasattr(type(part), "save_pretrained"):
            vars(part)["save_pretrained"] = partial(_save_pretrained, part)


def _save_pretrained(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """transformers writes the type of the model's parameters to the config, and converts the
    weights to that when it loads them. So it is shown the weights that it is given."""
    save = type(model).save_pretrained
    call = inspect.signature(save).bind(model, *args, **kwargs)
    if "state_dict" not in call.signature.parameters:
        return save(model, *args, **kwargs)
    state = call.arguments.get("state_dict")
    state = model.state_dict() if state is None else state
    state = {key: x.copy() if isinstance(x, ShardedTensor) else x for key, x in state.items()}
    call.arguments["state_dict"] = state
    weights = [x for x in state.values() if isinstance(x, Tensor) and x.is_floating_point()]
    if not weights:
        return save(model, *args, **kwargs)
    # A few buffers may have another type.
    largest = max(weights, key=Tensor.numel)
    _name_type(getattr(model, "config", None), largest.dtype)
    vars(model)["parameters"] = lambda recurse=True: iter([largest, *weights])
    try:
        return save(*call.args, **call.kwargs)
    finally:
        del vars(model)["parameters"]


def _name_type(config: Any, dtype: torch.dtype) -> None:
    """Sets the dtype in the configs of the models inside, where they name one."""
    for key in getattr(config, "sub_configs", ()):
        inner = getattr(config, key, None)
        if inner is not None and getattr(inner, "dtype", None) is not None:
            inner.dtype = dtype
        _name_type(inner, dtype)


def _free_bytes(device: torch.device, ranks: int) -> int:
    """This rank's share, if all the ranks were on one host."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // ranks
