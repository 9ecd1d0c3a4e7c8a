"""The optimizers of one engine. Each keeps the model's own parameters, and a state in pieces.

One that is known to treat each element on its own steps this rank's pieces, as plain tensors, and
so does most of Muon. Any other runs on all ranks together, and sees ShardedTensors.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from _stretto.torch_internals import without_step_hooks

from ._errors import UsageError
from ._generators import torch_generators
from ._muon import Matrix, step_muon
from ._optimizer_check import is_pytorchs, state_after_steps, takes_pieces
from ._parameters import slot_of
from ._sharded_tensor import ShardedTensor, plain
from ._shards import Shards
from ._slot import Slot
from ._world import World

_MEMBERS = ("params", "param_names")
# They choose how a step is computed, which may differ between the job that saves and the next.
_KERNELS = ("capturable", "differentiable", "foreach", "fused")


class ShardedOptimizer:
    def __init__(self, optimizer: Optimizer, shards: Shards, world: World) -> None:
        self.optimizer = optimizer
        self._shards = shards
        self._world = world
        self._step: Callable[..., Any] = optimizer.step
        self._samples: dict[int, dict[str, Any]] = {}
        self.own_steps = 0
        # How often each parameter has been updated.
        self.updates: defaultdict[Slot, int] = defaultdict(int)

    @cached_property
    def takes_pieces(self) -> bool:
        return takes_pieces(self.optimizer, self._device(), self._shards.is_pipeline)

    @cached_property
    def _is_muon(self) -> bool:
        return is_pytorchs(self.optimizer, torch.optim.Muon)

    def members(self) -> Iterator[tuple[int, Slot]]:
        """Its parameters that this engine has in this stage, each with the number of its group."""
        for number, group in enumerate(self.optimizer.param_groups):
            for each in group["params"]:
                if (slot := slot_of(each)) and slot.shards is self._shards and slot.is_held:
                    yield number, slot

    def strangers(self) -> list[Tensor]:
        return [
            each
            for group in self.optimizer.param_groups
            for each in group["params"]
            if (slot := slot_of(each)) is None or slot.shards is not self._shards
        ]

    def sample(self, group: int) -> dict[str, Any]:
        """The state of a trial piece in that group, which shows its keys and shapes."""
        if group not in self._samples:
            settings = self.optimizer.param_groups[group]
            self._samples[group] = state_after_steps(self.optimizer, settings, self._device())
        return self._samples[group]

    def shard_state(self) -> None:
        """Cuts the whole tensors that the optimizer has made or loaded. Every rank calls it."""
        for slot in self._shards.slots:
            if not slot.is_held:
                self.optimizer.state.pop(slot.parameter, None)
        for group, slot in self.members():
            if state := self.optimizer.state.get(slot.parameter):
                self.shard(group, slot, state)
                self.updates[slot] = int(state.get("step", 1))
        self._shards.publish()

    def update(self) -> list[int]:
        """Every rank calls it, inside the engine's step. Returns the parameters it changed."""
        with self._agreed_settings(), without_step_hooks(self.optimizer):
            return self._shards.update_together(self._update)

    def step_alone(self, closure: Callable[[], Any] | None) -> Any:
        """Outside the engine's step, where a closure may run the model again and again. Each
        operator then waits for the other ranks, and the state is whole on each."""

        def evaluate() -> Any:
            assert closure is not None
            self._shards.shows_masters = False
            loss = closure()
            self._shards.shows_masters = True
            if isinstance(loss, Tensor):
                return torch.full_like(loss, self._shards.mean(loss.item()))
            return self._shards.mean(loss) if isinstance(loss, float) else loss

        with without_step_hooks(self.optimizer), self._shards.showing_masters():
            return self._step(evaluate) if closure else self._step()

    def _device(self) -> torch.device:
        return self._shards.slots[0].master.device if self._shards.slots else torch.device("cpu")

    def shard(self, group: int, slot: Slot, state: dict[Any, Any]) -> None:
        for key, value in state.items():
            if isinstance(value, ShardedTensor) and value.placed.slot is slot:
                continue
            like = self.sample(group).get(key) if self.takes_pieces else value
            if value is None or not isinstance(like, Tensor):
                continue
            if like.dim() > 0 and value.shape == slot.shape and isinstance(key, str):
                piece = slot.piece_of(plain(value.detach()))
                dtype = slot.master.dtype if piece.dtype == slot.dtype else piece.dtype
                piece = piece.to(slot.master.device, dtype, copy=True)
                state[key] = ShardedTensor.of(self._shards.new_state(slot, piece))
            elif like.dim() == 0 and not isinstance(value, Tensor):
                state[key] = torch.full_like(like, value)
            elif like.dim() == 0:
                state[key] = value.to(like.device)

    def _update(self) -> None:
        used = [
            (group, slot, gradient)
            for group, slot in self.members()
            if (gradient := self._shards.gradient_piece(slot)) is not None
        ]
        for _, slot, _ in used:
            has_state = bool(self.optimizer.state.get(slot.parameter))
            self.updates[slot] = self.updates[slot] + 1 if has_state else 1
        if not self.takes_pieces and not self._is_muon:
            with self._same_random_numbers():
                self._step()
            return
        with self._shards.changing([slot.weight for _, slot, _ in used]):
            if self._is_muon:
                step_muon(self.optimizer, self._shards, [self._matrix(*each) for each in used])
            else:
                self._step_pieces(used)

    def _matrix(self, group: int, slot: Slot, gradient: Tensor) -> Matrix:
        state = self.optimizer.state[slot.parameter]
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = self.state_from(slot, torch.zeros_like(gradient))
        self.shard(group, slot, state)
        momentum = piece_in(state["momentum_buffer"])
        return Matrix(slot, self.optimizer.param_groups[group], gradient, momentum)

    # An empty piece is stepped too, so that every rank has the optimizer's counters.
    def _step_pieces(self, used: list[tuple[int, Slot, Tensor]]) -> None:
        optimizer, groups = self.optimizer, self.optimizer.param_groups
        whole_state, parameters = optimizer.state, [group["params"] for group in groups]
        inner: defaultdict[Tensor, dict[str, Any]] = defaultdict(dict)
        pieces: list[list[Tensor]] = [[] for _ in groups]
        for group, slot, gradient in used:
            slot.master.grad = gradient
            pieces[group].append(slot.master)
            state = whole_state[slot.parameter]
            self.shard(group, slot, state)
            inner[slot.master] = {key: piece_in(value) for key, value in state.items()}
        try:
            optimizer.state = inner
            for settings, own in zip(groups, pieces, strict=True):
                settings["params"] = own
            self._step()
        finally:
            optimizer.state = whole_state
            for settings, own in zip(groups, parameters, strict=True):
                settings["params"] = own
        for _, slot, _ in used:
            slot.master.grad = None
            state = whole_state[slot.parameter]
            for key, value in inner[slot.master].items():
                if value is piece_in(state.get(key)):
                    continue
                is_piece = isinstance(value, Tensor) and value.shape == slot.master.shape
                state[key] = self.state_from(slot, value) if is_piece else value

    def state_from(self, slot: Slot, piece: Tensor) -> ShardedTensor:
        return ShardedTensor.of(self._shards.new_state(slot, piece))

    @contextmanager
    def _same_random_numbers(self) -> Iterator[None]:
        """An optimizer may add noise, so every rank draws what the first does."""
        ranks, lent = self._shards.ranks, []
        for generator in torch_generators(self._device()):
            own = generator.get_state()
            if not own.equal(first := ranks.broadcast(own.clone())):
                generator.set_state(first)
                lent.append((generator, own))
        yield
        for generator, own in lent:
            generator.set_state(own)

    @contextmanager
    def _agreed_settings(self) -> Iterator[None]:
        groups = self.optimizer.param_groups
        own = [dict(group) for group in groups]
        self._agree_on_settings()
        agreed = [dict(group) for group in groups]
        yield
        for group, before, during in zip(groups, own, agreed, strict=True):
            group.update({key: value for key, value in before.items() if during[key] is not value})

    def _agree_on_settings(self) -> None:
        """A rank that has served others in `finish` has not stepped its scheduler meanwhile. So all
        take the numbers of those that have called `step` most often."""
        if self._world.size == 1:
            return
        places = [
            (number, key, numbers)
            for number, group in enumerate(self.optimizer.param_groups)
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
                        "after engine.finish() if their epochs are unequal, and give them metrics "
                        "that are summed over the ranks"
                    )
            if theirs != numbers:
                self.optimizer.param_groups[number][key] = theirs if theirs[1:] else theirs[0]

    # The groups' settings, which schedulers change.

    def settings(self) -> list[dict[str, Any]]:
        groups = self.optimizer.param_groups
        return [{k: v for k, v in group.items() if k not in _MEMBERS} for group in groups]

    def load_settings(self, saved: list[dict[str, Any]]) -> None:
        groups = self.optimizer.param_groups
        if len(saved) != len(groups):
            raise UsageError(
                f"the checkpoint's optimizer has {len(saved)} groups, and this one {len(groups)}"
            )
        for group, settings in zip(groups, saved, strict=True):
            group.update({key: value for key, value in settings.items() if key not in _KERNELS})


def piece_in(value: Any) -> Any:
    return value.placed.local() if isinstance(value, ShardedTensor) else value


def _numbers_in(value: object) -> list[float]:
    items = value if isinstance(value, tuple | list) else [value]
    return [float(each) for each in items if isinstance(each, int | float | Tensor)]
