"""Keeps snapshots of a library's trainer, so that a restarted job goes on where it was."""

import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from _stretto.torch_internals import without_torch_function

from ._checkpointer import Checkpointer
from ._libraries import engine_of
from ._sharded_tensor import ShardedTensor
from ._world import close_before_leaving


class Recovery:
    """Saves the models' engines, and what `describe` returns. It does nothing in a job that cannot
    be restarted, or if the program has a Checkpointer of its own.

    A restarted program builds its model as it first did. So no more snapshots are taken once a
    parameter has been added, frozen or unfrozen, and a recovery goes back to before that.

    The description holds the libraries' own objects, so it is pickled. It stays in the job's
    memory, and never reaches a file.
    """

    def __init__(self, models: Sequence[nn.Module], describe: Callable[[], Any]) -> None:
        self._models, self._describe = models, describe
        self._engines = [engine_of(each) for each in models]
        self._checkpointer: Checkpointer | None = None
        self._is_due = False
        self._saved = b""
        self._outline: object = self._outline_now()
        has_own = any(isinstance(x, Checkpointer) and x._native for x in close_before_leaving)
        if has_own or not self._engines[0].world._native.may_restart():
            return
        self._checkpointer = Checkpointer(self._engines[0])
        for number, each in enumerate(self._engines[1:]):
            self._checkpointer.add(f"model{number + 1}", each)
        self._checkpointer.add("trainer", self)

    def restore(self) -> Any:
        """Loads the engines, and returns the description. None if there is no snapshot."""
        if self._checkpointer is None or self._checkpointer.restore() == 0:
            return None
        return self._description()

    def restore_again(self) -> Any:
        assert self._checkpointer is not None
        self._checkpointer._restore_again()
        return self._description()

    def _description(self) -> Any:
        unpickler = pickle.Unpickler(io.BytesIO(self._saved))
        unpickler.persistent_load = self._tensor_at  # type: ignore[method-assign]
        return unpickler.load()

    def step(self) -> None:
        """Every rank calls it between two steps of the optimizer."""
        self._is_due = True
        if self._checkpointer is None:
            return
        if self._outline == self._outline_now():
            self._checkpointer.step()
        else:
            self._outline = None

    def _outline_now(self) -> object:
        optimizers = [each.optimizer for x in self._engines for each in x._layout.optimizers.all]
        with without_torch_function():
            parameters = [(x.shape, x.requires_grad) for m in self._models for x in m.parameters()]
        return parameters, [[len(x["params"]) for x in each.param_groups] for each in optimizers]

    def close(self) -> None:
        if self._checkpointer is not None:
            self._checkpointer.close()

    def state_dict(self) -> bytes:
        pickler = pickle.Pickler(file := io.BytesIO())
        pickler.persistent_id = self._address_of  # type: ignore[method-assign]
        pickler.dump(self._describe() if self._is_due else None)
        return file.getvalue()

    def load_state_dict(self, saved: bytes) -> None:
        self._saved = saved

    # The engine saves its own tensors, so the description only names them.

    def _address_of(self, value: object) -> tuple[str, int | str] | None:
        if not isinstance(value, ShardedTensor) or not value.is_all:
            return None
        is_own = value.placed.slot.shards.engine is self._engines[0]
        return value.placed.address() if is_own else None

    def _tensor_at(self, address: tuple[str, str]) -> ShardedTensor | None:
        kind, name = address
        slots = self._engines[0]._layout.slots_by_name
        return ShardedTensor.of(slots[name].weight) if kind == "weight" else None
