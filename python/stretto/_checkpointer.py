"""Lets a trainer go on where it was, after a failure or in a later job."""

import os
from collections.abc import Callable
from datetime import datetime
from functools import partial
from typing import Any

import torch
from torch import Tensor

from _stretto import _native

from ._engine import Engine
from ._errors import UsageError
from ._generators import generator_states, set_generator_states
from ._hooks import is_marked
from ._values import is_loaded_in_place, load_into, pack, unpack
from ._world import close_before_leaving


class Checkpointer:
    """Saves an engine to a folder, and to snapshots in memory from which `stretto run` recovers.

        checkpointer = stretto.Checkpointer(engine, "checkpoints", every_steps=1000)
        checkpointer.add("scheduler", scheduler)
        for step in range(checkpointer.restore(), steps):
            ...
            checkpointer.step()
        checkpointer.save()

    Every rank makes the same calls. A process has one at a time. With a folder, it catches the
    signals that ask a job to stop until it is closed. Without an interval, it then saves every
    20 minutes.
    """

    def __init__(
        self,
        engine: Engine,
        folder: str | os.PathLike[str] | None = None,
        *,
        every_steps: int = 0,
        every_seconds: float | None = None,
        keep: int = 2,
        deadline: datetime | None = None,
    ) -> None:
        local = deadline and deadline.astimezone().replace(tzinfo=None)
        every = None if every_seconds is None else float(every_seconds)
        self._native: _native.Checkpointer | None = _native.Checkpointer.open(
            engine._native, folder, every_steps, every, keep, local
        )
        self._engines = [engine]
        close_before_leaving.add(self)
        self.add(".groups", _RankState(engine, has_generators=True))

    def add(
        self,
        name: str,
        value: object,
        *,
        per_rank: bool = False,
        regroup: Callable[[list[Any]], Any] | None = None,
    ) -> None:
        """Saves more, which `restore` then loads in place: a further engine, a tensor or array, a
        dict or list, a generator, or anything with `state_dict` and `load_state_dict`, such as a
        scheduler.

        Each rank gets its own back, and a rank that is new gets rank 0's. With `per_rank`, another
        number of ranks is refused instead, unless a function `regroup` makes this rank's state from
        those of all the ranks that saved.
        """
        if isinstance(value, Engine):
            self._open().add_engine(name, value._native)
            self._engines.append(value)
            return self.add(f"{name}.groups", _RankState(value, has_generators=False))
        if regroup and not per_rank:
            raise UsageError(f"cannot add {name!r}: regroup needs per_rank=True")
        get, put = _accessors(name, value)
        pack(name, get())  # What cannot be saved is refused now, not hours later.
        self._open().add_value(
            name,
            lambda: pack(name, get()),
            lambda saved: put(unpack(name, saved)),
            per_rank,
            regroup and (lambda saved: pack(name, regroup([unpack(name, x) for x in saved]))),
        )

    def restore(self) -> int:
        """Loads the newest whole snapshot or checkpoint, and returns how often `step` had been
        called by then: 0 if there is none."""
        return int(self._load(self._open().restore))

    def _restore_again(self) -> None:
        """Undoes what the program has done to the engines and the generators since `restore`."""
        self._load(self._open().restore_again)

    def _load(self, load: Callable[[], Any]) -> Any:
        try:
            return load()
        finally:
            for engine in self._engines:
                engine._layout.optimizers.forget_layout()

    def step(self) -> None:
        """Counts a step, and starts whatever save is due. Call it last in each step.

        If the job must stop, for a signal or the deadline, it saves and raises SystemExit.
        """
        if not self._open().step():
            raise SystemExit(self._engines[0].world._native.exit_status())

    def save(self) -> None:
        """Returns once the last step is on disk."""
        self._open().save()

    def close(self) -> None:
        """Waits for a save that is under way, and gives back the folder and the signals."""
        self._native = None

    def __del__(self) -> None:
        self.close()  # Before the engines, which it reads.

    def _open(self) -> _native.Checkpointer:
        if self._native is None:
            raise UsageError("this Checkpointer is closed")
        for engine in self._engines:
            engine._layout.sync()
        return self._native


class _RankState:
    """What a rank has beside an engine: its optimizers' values, and with the first engine, the
    generators that LibTorch does not know."""

    def __init__(self, engine: Engine, has_generators: bool) -> None:
        self._optimizers = engine._layout.optimizers
        self._ranks = engine.world.size
        self._has_generators = has_generators

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizers": self._optimizers.values(),
            "ranks": self._ranks,
            "generators": generator_states() if self._has_generators else None,
        }

    def load_state_dict(self, saved: dict[str, Any] | list[dict[str, Any]]) -> None:
        if isinstance(saved, list):  # Version 1 has only the groups.
            return self._optimizers.load_values([{"groups": saved}])
        # Version 2 has the values of its one optimizer at the top.
        self._optimizers.load_values(saved.get("optimizers", [saved]))
        # As with PyTorch's: on another number of ranks, two of them would draw the same.
        if saved["generators"] and saved["ranks"] == self._ranks:
            set_generator_states(saved["generators"])


def _accessors(name: str, value: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    def load(saved: Any) -> None:
        if load_into(value, saved) is not value:
            raise UsageError(f"{name!r} was saved with another type or shape: put it in a dict")

    if isinstance(value, Tensor):
        return value.detach, load
    if isinstance(value, dict):
        return partial(dict, value), load
    if isinstance(value, torch.nn.Module) and is_marked(value):
        raise UsageError(f"cannot add {name!r}, which is wrapped: its engine is what is saved")
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return value.state_dict, value.load_state_dict
    if is_loaded_in_place(value):
        return lambda: value, load
    raise UsageError(
        f"cannot add {name!r}, since a {type(value).__name__} cannot be loaded in place: put it in "
        "a dict"
    )
