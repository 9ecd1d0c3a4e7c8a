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
from dataclasses import dataclass, field, replace
from itertools import islice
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
    # At the start of the pass: the global generators, and the loader's own.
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
        self._loader = loader
        self._pass = Position(0)
        self._resumed: Position | None = None
        # Lightning looks for these without calling __getattr__.
        for name in ("state_dict", "load_state_dict"):
            if hasattr(type(loader), name):
                vars(self)[name] = getattr(loader, name)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def __len__(self) -> int:
        return len(self._loader)

    def position(self, unused: int = 0) -> Position:
        """In the present pass, before the last `unused` batches that it has handed out."""
        recent = dict(self._batches.recent) if self._batches is not None else {}
        now = self._pass
        return replace(now, done=now.done - unused, passes=now.passes - 1, recent=recent)

    def next_pass(self) -> Position:
        states = {path: each.get_state() for path, each in _generators(self._loader).items()}
        return Position(0, self._pass.passes, RandomState(), states)

    def resume(self, position: Position) -> None:
        """The next pass goes on from there."""
        self._resumed = position

    def __iter__(self) -> Iterator[Any]:
        resumed, self._resumed = self._resumed or self.next_pass(), None
        if resumed.start is None:
            resumed = replace(self.next_pass(), done=resumed.done)
        assert resumed.start is not None
        before = RandomState()
        resumed.start.restore()
        for path, each in _generators(self._loader).items():
            each.set_state(resumed.generators.get(path, each.get_state()))
        now = self._pass = replace(resumed, passes=resumed.passes + 1)

        skipped = 0
        if self._batches is not None:
            # The last one is loaded, since the library's loader may load the next beside it.
            if resumed.done > 0 and len(self._batches) == len(self._loader):
                skipped = resumed.done - 1
            self._batches.begin(self._seed(now), skipped, resumed.recent)
        batches = iter(self._loader)
        if resumed.done > 0:
            deque(islice(batches, resumed.done - skipped), maxlen=0)
            before.restore()
        for batch in batches:
            now.done += 1
            yield batch

    def _seed(self, start: Position) -> tuple[int, ...]:
        assert start.start is not None
        states = [start.start.of_torch, *start.generators.values()]
        return zlib.crc32(bytes(torch.cat(states).tolist())), start.passes, self._rank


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
        self.begin((), 0, {})

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_sampler"), name)

    def __len__(self) -> int:
        return len(self._sampler)

    def begin(self, seed: tuple[int, ...], skipped: int, states: dict[int, RandomState]) -> None:
        self._seed, self._skipped, self._replayed = seed, skipped, states
        self.recent: deque[tuple[int, RandomState]] = deque(maxlen=_KEPT_STATES)

    def __iter__(self) -> Iterator[Any]:
        # The sampler may draw as its iterator is made, so that is not put off.
        return self._deal(islice(enumerate(self._sampler), self._skipped, None))

    def _deal(self, batches: Iterable[tuple[int, Any]]) -> Iterator[Any]:
        for number, indices in batches:
            if self._has_workers:
                yield _ForWorker(indices, zlib.crc32(repr((self._seed, number)).encode()))
                continue
            if number in self._replayed:
                self._replayed[number].restore()
            self.recent.append((number, RandomState()))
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
