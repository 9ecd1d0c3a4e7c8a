"""Places a mixture's experts on ranks, and sends each token to its experts and back."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ._errors import UsageError
from ._hooks import Function, override, replaced, uncompiled
from ._parameters import is_resting
from ._world import World


def find_experts(model: nn.Module, size: int) -> set[nn.Module]:
    """The modules whose parameters are stacks with one entry for each of their `num_experts`. Each
    takes the tokens, their experts' numbers, and the weights of those."""
    found = set()
    for name, module in model.named_modules():
        count, own = vars(module).get("num_experts"), list(module.parameters(recurse=False))
        if not isinstance(count, int) or not any(each.dim() == 3 for each in own):
            continue
        is_stack = all(each.shape[:1] == (count,) for each in own)
        is_alone = len(own) == len(list(module.parameters()))
        if not (is_stack and is_alone and len(inspect.signature(module.forward).parameters) == 3):
            raise UsageError(
                f"{name!r} is not a plain stack of experts that takes the tokens, their experts "
                "and their weights: leave out `expert`, and sharding divides its weights"
            )
        if count % size != 0:
            fits = max(n for n in range(1, size) if count % n == 0)
            raise UsageError(
                f"{size} expert ranks cannot share the {count} experts of {name!r}: use "
                f"expert={fits}"
            )
        found.add(module)
    if not found:
        raise UsageError(f"a {type(model).__name__} has no stacks of experts: leave out `expert`")
    return found


def place_experts(modules: set[nn.Module], ranks: World) -> None:
    for module in modules:
        signature = inspect.signature(module.forward)
        override(module, "forward", uncompiled(partial(_forward, module, signature, ranks)))


def _forward(
    module: nn.Module,
    signature: inspect.Signature,
    ranks: World,
    original: Function,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if is_resting(next(module.parameters())):
        return original(*args, **kwargs)
    hidden, chosen, weights = signature.bind(*args, **kwargs).args
    tokens, experts = hidden.reshape(-1, hidden.size(-1)), vars(module)["num_experts"]
    order = chosen.flatten().argsort(stable=True)
    senders = order // chosen.size(-1)
    # By rank and by its expert.
    sent = chosen.flatten().bincount(minlength=experts).cpu().view(ranks.size, -1)
    received = ranks.all_to_all(sent)
    there, back = sent.sum(1).tolist(), received.sum(1).tolist()

    numbers = torch.arange(sent.size(1), device="cpu").repeat(ranks.size)
    numbers = numbers.repeat_interleave(received.flatten())
    arrived = ranks.all_to_all(tokens.index_select(0, senders), there, back)
    with replaced(vars(module), num_experts=sent.size(1)):
        results = _compute(original, arrived, numbers.to(chosen), weights)
    returned = ranks.all_to_all(results, back, there) * weights.flatten()[order, None]
    return torch.zeros_like(tokens).index_add_(0, senders, returned.to(tokens)).view_as(hidden)


def _compute(experts: Function, tokens: Tensor, numbers: Tensor, like: Tensor) -> Tensor:
    """With one token more, so that backward comes here on a rank that has been sent none."""
    tokens = nn.functional.pad(tokens, (0, 0, 0, 1))
    numbers = nn.functional.pad(numbers, (0, 1)).unsqueeze(1)
    results: Tensor = experts(tokens, numbers, like.new_ones(numbers.shape))
    return results[:-1].to(tokens.dtype)
