"""Finds the parts of a model of transformers, and the loss of one microbatch of its arguments."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ._errors import UsageError
from ._mesh import share_of, share_sizes
from ._recording import is_model_of_transformers
from ._world import World

_IGNORED = -100


def transformer_in(model: nn.Module) -> Any:
    """The outermost model of transformers, which may lie in a wrapper of PEFT's, or None."""
    return next(filter(is_model_of_transformers, model.modules()), None)


def prompt_method(model: nn.Module) -> str | None:
    """The method by which a model of PEFT's adds tokens of its own, if it does."""
    config = getattr(model, "active_peft_config", None)
    return config.peft_type.value if config is not None and config.is_prompt_learning else None


@dataclass(frozen=True)
class Stack:
    """A model's layers, each of which takes what the one before returns."""

    transformer: Any
    layers: nn.ModuleList
    name: str
    # The innermost model around them, which returns their last hidden state.
    body: nn.Module

    @classmethod
    def of(cls, model: nn.Module, need: str) -> "Stack":
        """`need` begins the message if it has none."""
        transformer = transformer_in(model)
        if transformer is None:
            raise UsageError(f"{need} a model of transformers, not a {type(model).__name__}")
        lists: dict[str, nn.ModuleList] = {}
        for name, module in model.named_modules():
            is_outermost = not name.startswith(tuple(f"{each}." for each in lists))
            if isinstance(module, nn.ModuleList) and len(module) > 0 and is_outermost:
                lists[name] = module
        planned = tuple(getattr(transformer, "_pp_plan", None) or ())
        names = [name for name in lists if name.endswith(planned)] or list(lists)
        if len(names) != 1:
            raise UsageError(
                f"{need} a model with one list of layers, and a {type(transformer).__name__} has "
                f"{names or 'none'}: use sharding or tensor ranks"
            )
        (name,) = names
        path = name.split(".")
        around = [model.get_submodule(".".join(path[:depth])) for depth in range(len(path))]
        bodies = list(filter(is_model_of_transformers, around))
        return cls(transformer, lists[name], name, bodies[-1] if bodies else transformer)


def arguments_for(
    model: nn.Module, microbatch: Mapping[str, Any], context: World
) -> tuple[dict[str, Any], int]:
    """The model's arguments, and this rank's count: the loss that it then returns weighs so much.

    Where the model allows it, each context rank scores only its own positions.
    """
    if not isinstance(microbatch.get("labels"), Tensor):
        raise UsageError(f"a microbatch needs a tensor of 'labels', and has {list(microbatch)}")
    arguments, transformer = dict(microbatch), transformer_in(model)
    takes = inspect.signature((transformer or model).forward).parameters
    if transformer is not None and hasattr(transformer.config, "use_cache"):
        arguments["use_cache"] = False
    key = "shift_labels" if "shift_labels" in arguments else "labels"
    targets = arguments[key]
    # After a prompt of PEFT's, the first label counts too.
    is_causal = (
        transformer is not None
        and prompt_method(model) in (None, "PREFIX_TUNING")
        and transformer.can_generate()
        and not transformer.config.is_encoder_decoder
    )
    if is_causal and key == "labels":
        targets = nn.functional.pad(targets[..., 1:], (0, 1), value=_IGNORED)
    is_scored_apart = context.size > 1 and is_causal and "logits_to_keep" in takes
    if is_scored_apart:
        own = share_of(targets.size(-1), context.rank, context.size)
        arguments["logits_to_keep"] = torch.arange(own.start, own.stop)
        key, targets = "shift_labels", targets[..., own].contiguous()
        arguments[key] = targets
    count = len(targets) if targets.is_floating_point() else int((targets != _IGNORED).sum())
    if count == 0:  # The mean of nothing would be NaN.
        arguments[key] = torch.zeros_like(arguments[key])
    if not is_scored_apart:
        count = share_sizes(count, context.size)[context.rank]
    moved = {k: x.to(context.device) if isinstance(x, Tensor) else x for k, x in arguments.items()}
    return moved, count


def loss_in(outputs: Any) -> Tensor:
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
    loss = loss[0] if isinstance(loss, tuple) else loss
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise UsageError("given labels, the model must return its mean loss, first or as 'loss'")
    return loss.to(torch.promote_types(loss.dtype, torch.float))
