"""Lets a trainer's data loader go on in the middle of a pass, with the same random numbers.

A pass starts again from the generators' states at its start, so it has the same order. Where a
batch sampler gives the batches, those that are done are skipped without being loaded. What loading
draws must then not depend on them: a worker is seeded anew for each batch, and without workers the
states before the last few batches are kept, since a library may load ahead. Any other loader loads
its batches again, and drops them.
"""

import copy
import random
import sys
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from ._generators import generator_states, set_generator_states

# Accelerate and Lightning each load one batch ahead.
_KEPT_STATES = 3


class RandomState:
    """That of the host's global generators."""

    def __init__(self) -> None:
        self.of_torch = torch.get_rng_state()
        self._others = generator_states()

    def restore(self) -> None:
        torch.set_rng_state(self.of_torch)
        set_generator_states(self._others)


@dataclass
class Position:
    done: int
    passes: int = 0
    # At the start of the pass: the workers' seed, the global generators, and the loader's own.
    seed: int = 0
    start: RandomState | None = None
    generators: dict[str, Tensor] = field(default_factory=dict)
    # By the number of the batch that was loaded next.
    recent: dict[int, RandomState] = field(default_factory=dict)


class Replayed:
    """Stands for a loader, whose attributes it shows."""

    def __init__(self, loader: Any, rank: int) -> None:
        self._rank = rank
        self._batches: _Batches | None = None
        # Accelerate's loaders hold PyTorch's.
        base = getattr(loader, "base_dataloader", loader)
        if _has_plain_batches(base):
            if base is loader:
                base = loader = copy.copy(loader)
            self._batches = vars(base)["batch_sampler"] = _Batches(base)
        self.original = loader
        self.latest: Pass | None = None
        self._passes = 0
        self._resumed: Position | None = None
        # Lightning looks for these without calling __getattr__.
        for name in ("state_dict", "load_state_dict"):
            if hasattr(type(loader), name):
                vars(self)[name] = getattr(loader, name)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "original"), name)

    def __len__(self) -> int:
        return len(self.original)

    def __iter__(self) -> "Pass":
        self.latest = Pass(self, self._resumed)
        self._resumed = None
        return self.latest

    def next_pass(self) -> Position:
        start = RandomState()
        states = {path: each.get_state() for path, each in _generators(self.original).items()}
        numbers = torch.cat([start.of_torch, *states.values()]).tolist()
        seed = zlib.crc32(repr((numbers, self._passes, self._rank)).encode())
        return Position(0, self._passes + 1, seed, start, states)

    def resume(self, position: Position) -> None:
        """The next pass goes on from there."""
        self._resumed = position


class Pass:
    """One pass over a loader. It starts when its first batch is asked for."""

    def __init__(self, loader: Replayed, resumed: Position | None) -> None:
        self._loader = loader
        self._at = resumed
        self._batches: Iterator[Any] | None = None

    @property
    def done(self) -> int:
        return self._at.done if self._at else 0

    def position(self, unused: int = 0) -> Position:
        """Before the last `unused` batches that it has handed out."""
        if self._at is None:
            return self._loader.next_pass()
        at, passes = self._at, max(self._at.passes, self._loader._passes)
        return replace(at, done=at.done - unused, passes=passes, recent=dict(at.recent))

    def __iter__(self) -> "Pass":
        return self

    def __next__(self) -> Any:
        if self._batches is None:
            self._batches = self._start()
        batch = next(self._batches)
        assert self._at is not None
        self._at.done += 1
        return batch

    def _start(self) -> Iterator[Any]:
        loader, sampler, before = self._loader.original, self._loader._batches, RandomState()
        if self._at is None or self._at.start is None:
            self._at = replace(self._loader.next_pass(), done=self._at.done if self._at else 0)
        at, self._loader._passes = self._at, self._at.passes
        assert at.start is not None
        at.start.restore()
        for path, each in _generators(loader).items():
            each.set_state(at.generators.get(path, each.get_state()))

        # The last one is loaded, since the library's loader may load the next beside it.
        can_skip = at.done > 0 and sampler is not None and len(sampler) == len(loader)
        skipped = at.done - 1 if can_skip else 0
        with sampler.dealing(at, skipped) if sampler is not None else nullcontext():
            batches: Iterator[Any] = iter(loader)
            if at.done == 0:
                return chain(list(islice(batches, 1)), batches)
            deque(islice(batches, at.done - skipped), maxlen=0)
        before.restore()
        return batches


def _has_plain_batches(loader: Any) -> bool:
    return (
        getattr(type(loader), "__iter__", None) is DataLoader.__iter__
        and loader.batch_sampler is not None
        and hasattr(loader.batch_sampler, "__len__")
        and not isinstance(loader.dataset, IterableDataset)
    )


def _generators(holder: Any, path: str = "") -> dict[str, torch.Generator]:
    own = getattr(holder, "generator", None)
    found = {path: own} if isinstance(own, torch.Generator) else {}
    for name in ("sampler", "batch_sampler"):
        if (inner := getattr(holder, name, None)) is not None:
            found |= _generators(inner, f"{path}.{name}")
    return found


class _Batches:
    """Stands for a loader's batch sampler."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._sampler: Any = loader.batch_sampler
        self._has_workers = loader.num_workers > 0
        self._wanted: tuple[Position, int] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_sampler"), name)

    def __len__(self) -> int:
        return len(self._sampler)

    @contextmanager
    def dealing(self, position: Position, skipped: int) -> Iterator[None]:
        """An iterator that is made inside it is that pass's. Any other is the sampler's own."""
        self._wanted = position, skipped
        try:
            yield
        finally:
            self._wanted = None

    def __iter__(self) -> Iterator[Any]:
        if self._wanted is None:
            return iter(self._sampler)
        position, skipped = self._wanted
        # The sampler may draw as its iterator is made, so that is not put off.
        return self._deal(position, islice(enumerate(self._sampler), skipped, None))

    def _deal(self, position: Position, batches: Iterable[tuple[int, Any]]) -> Iterator[Any]:
        for number, indices in batches:
            if self._has_workers:
                yield _ForWorker(indices, zlib.crc32(repr((position.seed, number)).encode()))
                continue
            if number in position.recent:
                position.recent[number].restore()
            position.recent[number] = RandomState()
            position.recent.pop(number - _KEPT_STATES, None)
            yield indices


@dataclass
class _ForWorker:
    """A worker unpickles each batch's indices just before it loads them, and that seeds it."""

    indices: Any
    seed: int

    def __reduce__(self) -> tuple[Any, ...]:
        return _seeded, (self.indices, self.seed)


def _seeded(indices: Any, seed: int) -> Any:
    random.seed(seed)
    torch.default_generator.manual_seed(seed + 1)  # Equal seeds would give related numbers.
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed((seed + 2) % 2**32)
    return indices
