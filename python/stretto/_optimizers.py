"""All optimizers of one engine, as its step and its checkpoints call them.

A checkpoint holds each state that lies in pieces under its key, to which optimizers after the
first add their number. If the first one steps pieces, its scalars and its counts of steps are there
too, as an engine in C++ has them. All else is among Python's values.
"""

import gc
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ._errors import UsageError
from ._nested import map_tensors
from ._optimizer import ShardedOptimizer, piece_in
from ._sharded_tensor import ShardedTensor, plain
from ._shards import Shards
from ._slot import Slot
from ._world import World


class Optimizers:
    def __init__(self, shards: Shards, world: World) -> None:
        self._shards = shards
        self._world = world
        self.all: list[ShardedOptimizer] = []
        self._count_at_last_step = 1
        # What a load is about to fill, by parameter and role.
        self._loading: defaultdict[Slot, dict[str, Tensor]] = defaultdict(dict)
        # Zeros that stand for the first optimizer's state, until it has one.
        self._blanks: dict[Slot, dict[str, Tensor]] = {}
        self._groups: dict[Slot, int] = {}

    def callbacks(self) -> list[Callable[..., Any]]:
        updating: list[Callable[..., Any]] = [self._update, self._left_to_others]
        return [*updating, self._expect, self._state_of, self._steps_of, self._set_steps]

    def add(self, optimizer: Optimizer) -> ShardedOptimizer:
        if self.all and self._shards.is_pipeline:
            raise UsageError("a pipeline has one optimizer: give it a group for each part")
        self.all.append(ShardedOptimizer(optimizer, self._shards, self._world))
        return self.all[-1]

    def _numbered(self, number: int) -> ShardedOptimizer:
        if number >= len(self.all):
            raise UsageError(
                f"optimizer {number + 1} of the model is missing on this rank: make it on every "
                "rank, after engine.finish() if their work is unequal"
            )
        return self.all[number]

    def _update(self, number: int) -> list[int]:
        self._blanks.clear()
        return self._numbered(number).update()

    def _left_to_others(self, number: int) -> list[int]:
        if len(self.all) == 1:
            return []
        own = {slot.index for _, slot in self._numbered(number).members()}
        if self._count_at_last_step != len(self.all):
            self._forget_dropped()
        return list({slot.index for each in self.all for _, slot in each.members()} - own)

    def _forget_dropped(self) -> None:
        """A new optimizer often takes the place of an old one. All ranks come here together."""
        references = [weakref.ref(each) for each in self.all]
        self.all = []
        gc.collect()
        found = [reference() for reference in references]
        lives = torch.tensor([each is not None for each in found], device="cpu")
        lives = self._shards.ranks.all_reduce(lives, "min")
        self.all = [each for each, stays in zip(found, lives, strict=True) if each and stays]
        self._count_at_last_step = len(self.all)
        self.forget_layout()

    # Checkpoints. The engine asks for its parameters in order.

    def _has_fixed_keys(self, number: int) -> bool:
        return number == 0 and self.all[0].takes_pieces

    def _expect(self, index: int, role: str, dtype: torch.dtype, is_sliced: bool) -> None:
        slot = self._shards.slots[index]
        number, _ = _split(role)
        if slot.can_train and number < len(self.all) and not self._has_fixed_keys(number):
            shape = slot.master.shape if is_sliced else ()
            self._loading[slot][role] = slot.master.new_zeros(shape, dtype=dtype)

    def _state_of(self, index: int) -> list[tuple[str, Tensor]]:
        slot = self._shards.slots[index]
        found: dict[str, Tensor] = {}
        for number, each in enumerate(self.all):
            state = each.optimizer.state.get(slot.parameter, {})
            if self._has_fixed_keys(number):
                found |= self._fixed_state(slot, state)
            elif not self._loading:
                own = {key: x for key, x in state.items() if _is_sliced(key, x, slot)}
                found |= {_role(number, key): piece_in(value) for key, value in own.items()}
        return list((found | self._loading.get(slot, {})).items())

    def _fixed_state(self, slot: Slot, state: dict[str, Any]) -> dict[str, Tensor]:
        first = self.all[0]
        if slot not in self._groups or slot.index == 0:
            self._groups = dict.fromkeys(self._shards.slots, -1)
            self._groups |= {each: group for group, each in first.members()}
        if self._groups[slot] < 0:
            return {}
        sample = first.sample(self._groups[slot])
        keys = [key for key, like in sample.items() if key != "step" and like is not None]
        for key in keys:
            if not isinstance(sample[key], Tensor):
                raise UsageError(
                    f"the state of {type(first.optimizer).__name__} cannot be saved, since its "
                    f"{key!r} is no tensor: use an optimizer of torch.optim"
                )
        if state:
            first.shard(self._groups[slot], slot, state)
            self._shards.publish()
            return {key: piece_in(state[key]) for key in keys}
        if slot not in self._blanks:
            likes = {key: slot.master if sample[key].dim() > 0 else sample[key] for key in keys}
            self._blanks[slot] = {key: torch.zeros_like(like) for key, like in likes.items()}
        return self._blanks[slot]

    def _steps_of(self, index: int) -> int:
        slot = self._shards.slots[index]
        has_state = self.all and self.all[0].optimizer.state.get(slot.parameter)
        return self.all[0].updates[slot] if has_state else 0

    def _set_steps(self, index: int, steps: int) -> None:
        slot = self._shards.slots[index]
        self._shards.changes += 1
        if not self.all:
            return
        self.all[0].updates[slot] = steps
        blanks = self._blanks.pop(slot, {})
        for role, values in ((blanks if steps else {}) | self._loading.get(slot, {})).items():
            number, key = _split(role)
            each = self.all[number]
            state = each.optimizer.state[slot.parameter]
            state[key] = each.state_from(slot, values) if values.dim() > 0 else values
        if self._has_fixed_keys(0) and self._groups[slot] >= 0:
            self._count_steps(self._groups[slot], slot)
        self._shards.publish()

    def _count_steps(self, group: int, slot: Slot) -> None:
        first = self.all[0]
        steps, like = first.updates[slot], first.sample(group).get("step")
        if steps > 0 and like is not None:
            count = torch.full_like(like, steps) if isinstance(like, Tensor) else steps
            first.optimizer.state[slot.parameter]["step"] = count

    def forget_layout(self) -> None:
        """After a load, and when the engine has been laid out again."""
        self._shards.forget_gradients_elsewhere()
        self._loading.clear()
        self._blanks.clear()
        self._groups.clear()

    def values(self) -> list[dict[str, Any]]:
        """What the engine's tensors leave out, for each optimizer."""
        return [
            {"groups": each.settings(), "own_steps": each.own_steps, "state": self._rest(number)}
            for number, each in enumerate(self.all)
        ]

    def _rest(self, number: int) -> dict[str, dict[Any, Any]]:
        if self._has_fixed_keys(number):
            return {}
        states = self.all[number].optimizer.state
        return {
            slot.name: {
                key: map_tensors(value, plain, "containers")
                for key, value in states[slot.parameter].items()
                if not _is_sliced(key, value, slot)
            }
            for _, slot in self.all[number].members()
            if slot.parameter in states
        }

    def load_values(self, saved: list[dict[str, Any]]) -> None:
        if len(saved) != len(self.all):
            raise UsageError(
                f"the checkpoint has {len(saved)} optimizers, and this model {len(self.all)}: make "
                "them all before restore()"
            )
        for each, values in zip(self.all, saved, strict=True):
            each.load_settings(values["groups"])
            each.own_steps = values.get("own_steps", each.own_steps)
            for group, slot in each.members():
                if "state" in values:
                    for key, value in values["state"].get(slot.name, {}).items():
                        device = slot.master.device
                        moved = map_tensors(value, lambda x, to=device: x.to(to) if x.dim() else x)  # type: ignore[misc]
                        each.optimizer.state[slot.parameter][key] = moved
                elif each.updates[slot] == 0 and not each.takes_pieces:
                    # Before version 3, the engine had fixed keys for every optimizer.
                    each.optimizer.state.pop(slot.parameter, None)
                else:
                    self._count_steps(group, slot)


def _role(number: int, key: str) -> str:
    return f"{number}:{key}" if number else key


def _split(role: str) -> tuple[int, str]:
    number, colon, key = role.partition(":")
    return (int(number), key) if colon else (0, role)


def _is_sliced(key: object, value: object, slot: Slot) -> bool:
    is_name = isinstance(key, str) and key.isidentifier() and key not in ("model", "updates")
    return (
        is_name and isinstance(value, ShardedTensor) and value.is_all and value.placed.slot is slot
    )
