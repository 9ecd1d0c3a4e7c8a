"""Lets learners feed generators with whole versions of their weights."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from _stretto import _native
from _stretto.torch_internals import original_of_compiled

from ._engine import Engine
from ._errors import UsageError, whole_number
from ._hooks import is_marked
from ._libraries import engine_of
from ._world import World, join


class Publisher:
    """Every rank of the engine makes the same calls, and none of them waits for another rank.

    The name is that of an actor, which serves the last versions until the rank leaves. With
    `dtype`, floating tensors are published in that type.
    """

    __module__ = "stretto"

    def __init__(self, engine: Engine, name: str, dtype: torch.dtype | None = None) -> None:
        self._engine = engine
        self._native = _native.Publisher(engine._native, name, dtype)

    def publish(self, version: int) -> None:
        """Copies this rank's part of the parameters and buffers. Versions must rise, from 0."""
        self._engine._layout.sync()
        self._native.publish(whole_number(version, "version"))


class Subscriber:
    """`rank` is any rank of `world` that has the Publisher of that name, now or later."""

    __module__ = "stretto"

    def __init__(self, name: str, rank: int, world: World | None = None) -> None:
        self._native = _native.Subscriber((world or join())._native, name, rank)

    @property
    def received_bytes(self) -> int:
        """All that the learners have sent to this Subscriber."""
        return self._native.received_bytes()

    def pull(
        self,
        target: nn.Module | Engine | Mapping[str, Tensor],
        at_least: int = 0,
        *,
        timeout: float | None = None,
        parts: Mapping[str, tuple[int, int]] | None = None,
    ) -> int:
        """Fills the target with the newest version, and returns that. If it raises, nothing has
        changed.

        Args:
            target: A model, or tensors by name. If the model is wrapped, every rank of its engine
                calls this. All then get the same version, and each only its own pieces.
            at_least: It waits for this version or a later one.
            timeout: The most seconds to wait. By default, the job's stall timeout.
            parts: For the tensors that are a range of the published one: the dimension that is
                cut, and where this range begins.
        """
        at_least = whole_number(at_least, "at_least")
        if isinstance(target, nn.Module):
            target = original_of_compiled(target)
            target = engine_of(target) if is_marked(target) else _tensors_of(target)
        if isinstance(target, Engine):
            if parts:
                raise UsageError("a wrapped model knows its own parts")
            target._layout.sync()
            target._layout.shards.changes += 1
            return self._native.pull_into_engine(target._native, at_least, timeout)
        parts = parts or {}
        if unknown := sorted(set(parts) - set(target)):
            raise UsageError(f"parts has {unknown[0]!r}, and the target does not")
        if empty := [name for name, tensor in target.items() if tensor.is_meta]:
            raise UsageError(f"{empty[0]!r} is on the meta device, and cannot hold a value")
        # A tied tensor is published under its first name.
        firsts: dict[object, tuple[str, Tensor, tuple[int, int] | None]] = {}
        for name, tensor in target.items():
            place = tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()
            firsts.setdefault(place, (name, tensor, parts.get(name)))
        return self._native.pull(list(firsts.values()), at_least, timeout)


def _tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """A tied one is published under its first name, and a buffer only if it is persistent."""
    saved = set(map(id, model.state_dict(keep_vars=True).values()))
    buffers = {name: each for name, each in model.named_buffers() if id(each) in saved}
    return {**dict(model.named_parameters()), **buffers}
