"""Lets a trainer go on where it was, after a failure or in a later job."""

import io
import os
import pickle
from collections.abc import Callable
from datetime import datetime
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from . import _native
from ._engine import Engine
from ._errors import UsageError
from ._hooks import is_marked
from ._world import close_before_leaving

# Of the envelope in which a checkpoint holds a value of Python's.
_VERSION = 1


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> object: ...


class Checkpointer:
    """Saves an engine to a folder, and to snapshots in memory from which `stretto run` recovers.

        checkpointer = stretto.Checkpointer(engine, "checkpoints", every_steps=1000)
        checkpointer.add("scheduler", scheduler)
        for step in range(checkpointer.restore(), steps):
            ...
            checkpointer.step()
        checkpointer.save()

    Every rank makes the same calls. A process has one at a time. With a folder, it catches the
    signals that ask a job to stop until it is closed, and without an interval saves every 20 minutes.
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
        self.add(".groups", engine._optimizer)

    def add(
        self,
        name: str,
        value: Engine | Stateful | Tensor | dict[Any, Any],
        *,
        per_rank: bool = False,
        regroup: Callable[[list[Any]], Any] | None = None,
    ) -> None:
        """Saves more, which `restore` then loads in place: a further engine, a tensor, a dict, or
        anything with `state_dict` and `load_state_dict`, such as a scheduler.

        It is rank 0's, unless `per_rank` is set. That takes the same number of ranks to load, or a
        function `regroup` that makes this rank's state from those of all the ranks that saved.
        """
        if isinstance(value, Engine):
            self._open().add_engine(name, value._native)
            self._engines.append(value)
            return self.add(f"{name}.groups", value._optimizer)
        if regroup and not per_rank:
            raise UsageError(f"cannot add {name!r}: regroup needs per_rank=True")
        get, put = _accessors(name, value)
        _unpack(name, _pack(name, get()))  # What cannot be saved is refused now, not hours later.
        self._open().add_value(
            name,
            lambda: _pack(name, get()),
            lambda saved: put(_unpack(name, saved)),
            per_rank,
            regroup and (lambda saved: _pack(name, regroup([_unpack(name, x) for x in saved]))),
        )

    def restore(self) -> int:
        """Loads the newest whole snapshot or checkpoint, and returns how often `step` had been
        called by then: 0 if there is none."""
        return self._open().restore()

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
            engine._follow_model()
        return self._native


def _accessors(name: str, value: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    if isinstance(value, Tensor):
        return value.detach, partial(_load_into, value)
    if isinstance(value, dict):
        return partial(dict, value), partial(_load_into, value)
    if isinstance(value, torch.nn.Module) and is_marked(value):
        raise UsageError(f"cannot add {name!r}, which is wrapped: its engine is what is saved")
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return value.state_dict, value.load_state_dict
    raise UsageError(
        f"cannot add {name!r}, since a {type(value).__name__} cannot be loaded in place: put it in "
        "a dict"
    )


def _load_into(own: Any, saved: Any) -> Any:
    """Returns what replaces `own`. Its tensors and dicts stay, since others may hold them."""
    if isinstance(own, dict) and isinstance(saved, dict):
        loaded = {key: _load_into(own.get(key), each) for key, each in saved.items()}
        own.clear()
        own.update(loaded)
    elif isinstance(own, list | tuple) and type(saved) is type(own) and len(own) == len(saved):
        return type(own)(map(_load_into, own, saved))
    elif not (isinstance(own, Tensor) and isinstance(saved, Tensor)):
        return saved
    elif (own.shape, own.dtype) == (saved.shape, saved.dtype):
        own.detach().copy_(saved)
    else:
        own.data = saved.to(own.device)
    return own


def _pack(name: str, state: Any) -> Tensor:
    file = io.BytesIO()
    try:
        torch.save({"version": _VERSION, "state": state}, file)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise _not_plain(name) from error
    return torch.frombuffer(bytearray(file.getbuffer()), dtype=torch.uint8)


def _unpack(name: str, packed: Tensor) -> Any:
    data = bytearray(len(packed))
    torch.frombuffer(data, dtype=torch.uint8).copy_(packed)
    try:
        # It runs no code from the file.
        envelope = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise _not_plain(name) from error
    if envelope["version"] > _VERSION:
        raise UsageError(f"{name!r} was saved by a newer Stretto: upgrade to load it")
    return envelope["state"]


def _not_plain(name: str) -> UsageError:
    return UsageError(
        f"{name!r} may hold only tensors, numbers, strings, and lists, tuples and dicts of them"
    )
