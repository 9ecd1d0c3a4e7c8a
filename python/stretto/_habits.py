"""Makes the methods of a wrapped model and optimizer work on the engine, or say what to use."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _IncompatibleKeys
from torch.optim import Optimizer

from ._engine import Engine
from ._errors import UsageError
from ._hooks import Function, cast_floats, mark, override
from ._pipeline import Values, as_list, as_values


def adapt_optimizer(optimizer: Optimizer, engine: Engine) -> None:
    def step(_: Function, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        engine._step()
        return loss

    def unsharded(*_: Any, **__: Any) -> NoReturn:
        raise UsageError(
            "each rank has only its shards of the optimizer's state: save and load it with a "
            "stretto.Checkpointer, or load it before stretto.wrap"
        )

    def grown(*_: Any, **__: Any) -> NoReturn:
        raise UsageError("add parameter groups before stretto.wrap")

    override(optimizer, "step", torch.compiler.disable(step))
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
        return _IncompatibleKeys(*engine.load_state_dict(state_dict, strict))

    def forward_in_pipeline(_: Function, input: Values) -> Values:
        if torch.is_grad_enabled():
            raise UsageError(
                "a pipeline trains by engine.run(microbatches, loss): call the model itself only "
                "under torch.no_grad()"
            )
        return as_values(engine._native.forward(as_list(input, "the input")))

    mark(model)
    override(model, "state_dict", state_dict)
    override(model, "load_state_dict", load_state_dict)
    override(model, "zero_grad", _zeroing(engine))
    if not hasattr(model, "no_sync"):
        vars(model)["no_sync"] = engine.no_sync
    if engine._blocks is not None:
        override(model, "forward", torch.compiler.disable(forward_in_pipeline))
    elif dtype is not None:
        cast = torch.compiler.disable(lambda _, *inputs: cast_floats(inputs, dtype))
        model.register_forward_pre_hook(cast, prepend=True, with_kwargs=True)


def _zeroing(engine: Engine) -> Function:
    return torch.compiler.disable(lambda _, set_to_none=True: engine._native.zero_grad())
