"""Points an optimizer's groups at this rank's shards, and steps it when the engine says so."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from _stretto import _native
from _stretto.torch_internals import without_step_hooks

from ._errors import UsageError
from ._hooks import Function, weakly
from ._optimizer_check import state_after_steps
from ._world import World

_NO_GRADIENT = (
    "Stretto's engine holds the gradients until optimizer.step(): give the engine `clip` in place "
    'of clip_grad_norm_. In place of a GradScaler, give it precision="bf16", or "fp16" with '
    "engine.backward, which scales the loss itself"
)


@dataclass
class Piece:
    values: Tensor
    # Its grad between steps. Reading it raises an error that says where the gradient is.
    poisoned_grad: Tensor
    # The state of a trial tensor in its group, which shows the keys and shapes to save and load.
    sample: dict[str, Any]
    steps: int = 0
    # Zeros that stand for its state, until it has one.
    blank: dict[str, Tensor] | None = None


class ShardedOptimizer:
    def __init__(self, optimizer: Optimizer, model: nn.Module, device: torch.device) -> None:
        """Checks the optimizer, and changes nothing until `attach`."""
        self._optimizer = optimizer
        names: dict[Tensor, str] = {each: name for name, each in model.named_parameters()}
        for group in optimizer.param_groups:
            if any(parameter not in names for parameter in group["params"]):
                raise UsageError(
                    "the optimizer has a parameter that is not the model's: make it after the "
                    "model is complete, or wrap an nn.ModuleList of all that it trains"
                )
        self._names = [
            [names[each] for each in group["params"]] for group in optimizer.param_groups
        ]
        self._samples = [state_after_steps(optimizer, g, device) for g in optimizer.param_groups]
        # That of a parameter on the meta device has no values.
        self._states = {
            names[key]: state for key, state in optimizer.state.items() if not key.is_meta
        }
        self._pieces: dict[int, Piece] = {}
        self._step: Callable[[], object] = optimizer.step
        self.own_steps = 0

    def attach(self, engine: _native.Engine, world: World) -> None:
        self._world = world
        # A frozen parameter has no piece, nor has one of another stage.
        shards = {
            name: (index, values, begin)
            for index, (name, values, begin) in enumerate(engine.shards())
            if values is not None
        }
        self._optimizer.state = defaultdict(dict)
        groups = self._optimizer.param_groups
        for group, names, sample in zip(groups, self._names, self._samples, strict=True):
            kept = [name for name in names if name in shards]
            group["params"] = [shards[name][1] for name in kept]
            if "param_names" in group:
                group["param_names"] = kept
            for name in kept:
                index, values, begin = shards[name]
                values.grad = poisoned_grad = _native.poisoned_grad_for(values, _NO_GRADIENT)
                self._pieces[index] = Piece(values, poisoned_grad, sample)
                self._take_state(self._pieces[index], self._states.get(name, {}), begin)
        self._states.clear()
        calls: list[Function] = [self._update, self._state_of, self._steps_of, self._set_steps]
        engine.update_with(*map(weakly, calls))

    def _take_state(self, piece: Piece, state: dict[str, Any], begin: int) -> None:
        for key, value in state.items():
            like = piece.sample.get(key)
            if isinstance(like, Tensor) and like.dim() > 0:
                value = value.flatten()[begin : begin + len(piece.values)].to(
                    piece.values, copy=True
                )
            elif isinstance(like, Tensor):
                value = torch.as_tensor(value).to(like)
            self._optimizer.state[piece.values][key] = value
        piece.steps = int(state.get("step", bool(state)))

    def step_without_gradients(self) -> None:
        """For a step that is skipped. It changes nothing, but schedulers still count it."""
        self._step_with({})

    def _step_with(self, gradients: dict[int, Tensor | None]) -> None:
        for index, piece in self._pieces.items():
            piece.values.grad = gradients.get(index)
            if piece.values.grad is not None:
                piece.steps += 1
                piece.blank = None
        # The program's hooks run around the whole step: here they would see only shards.
        with without_step_hooks(self._optimizer):
            self._step()
        for piece in self._pieces.values():
            piece.values.grad = piece.poisoned_grad

    def _update(self, gradients: list[Tensor | None]) -> None:
        groups = self._optimizer.param_groups
        own = [dict(group) for group in groups]
        self._agree_on_settings()
        agreed = [dict(group) for group in groups]
        self._step_with(dict(enumerate(gradients)))
        for group, before, during in zip(groups, own, agreed, strict=True):
            group.update({key: value for key, value in before.items() if during[key] is not value})

    def _agree_on_settings(self) -> None:
        """A rank that has served others in `finish` has not stepped its scheduler meanwhile. So all
        take the numbers of those that have called `step` most often."""
        if self._world.size == 1:
            return
        places = [
            (number, key, numbers)
            for number, group in enumerate(self._optimizer.param_groups)
            for key, value in group.items()
            if key != "params" and (numbers := _numbers_in(value))
        ]
        own = [self.own_steps, *(each for *_, numbers in places for each in numbers)]
        everyone = self._world.all_gather(torch.tensor(own, dtype=torch.double, device="cpu"))
        if (everyone == everyone[0]).all():
            return
        first, *others = (everyone[:, 0] == everyone[:, 0].max()).nonzero().flatten().tolist()
        columns = everyone[:, 1:].split([len(numbers) for *_, numbers in places], dim=1)
        for (number, key, numbers), column in zip(places, columns, strict=True):
            theirs = column[first].tolist()
            for other in others:
                if column[other].tolist() != theirs:
                    raise UsageError(
                        f"{key} of the optimizer's group {number} is {theirs} on rank {first} and "
                        f"{column[other].tolist()} on rank {other}: step schedulers on every rank, "
                        "and give them metrics that are summed over the ranks"
                    )
            if theirs != numbers:
                self._optimizer.param_groups[number][key] = theirs if theirs[1:] else theirs[0]

    # What checkpoints call. They count each parameter's steps themselves.

    def _state_of(self, index: int) -> list[tuple[str, Tensor]]:
        piece = self._pieces.get(index)
        if piece is None:
            return []
        keys = [key for key, like in piece.sample.items() if key != "step" and like is not None]
        for key in keys:
            if not isinstance(piece.sample[key], Tensor):
                raise UsageError(
                    f"the state of {type(self._optimizer).__name__} cannot be saved, since its "
                    f"{key!r} is no tensor: use an optimizer of torch.optim"
                )
        state = self._optimizer.state.get(piece.values)
        if not state:
            state = piece.blank = piece.blank or {key: _zeros_for(piece, key) for key in keys}
        return [(key, state[key]) for key in keys]

    def _steps_of(self, index: int) -> int:
        return self._pieces[index].steps if index in self._pieces else 0

    def _set_steps(self, index: int, steps: int) -> None:
        piece = self._pieces.get(index)
        if piece is None:
            return
        piece.steps = steps
        if steps == 0:
            return
        state = self._optimizer.state[piece.values]
        state.update(piece.blank or {})
        piece.blank = None
        if (like := piece.sample.get("step")) is not None:
            state["step"] = torch.full_like(like, steps) if isinstance(like, Tensor) else steps

    # The groups' settings, which schedulers change.

    def state_dict(self) -> list[dict[str, Any]]:
        groups = self._optimizer.param_groups
        return [{k: v for k, v in group.items() if k not in _MEMBERS} for group in groups]

    def load_state_dict(self, saved: list[dict[str, Any]]) -> None:
        groups = self._optimizer.param_groups
        if len(saved) != len(groups):
            raise UsageError(
                f"the checkpoint's optimizer has {len(saved)} groups, and this one {len(groups)}"
            )
        for group, settings in zip(groups, saved, strict=True):
            group.update({key: value for key, value in settings.items() if key not in _KERNELS})


_MEMBERS = ("params", "param_names")
# They choose how a step is computed, which may differ between the job that saves and the next.
_KERNELS = ("capturable", "differentiable", "foreach", "fused")


def _zeros_for(piece: Piece, key: str) -> Tensor:
    like = piece.sample[key]
    return torch.zeros_like(piece.values if like.dim() > 0 else like)


def _numbers_in(value: object) -> list[float]:
    items = value if isinstance(value, tuple | list) else [value]
    return [float(each) for each in items if isinstance(each, int | float | Tensor)]
