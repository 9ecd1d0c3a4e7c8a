"""An engine's ranks, as a grid of pipeline x data x tensor.

Expert and context groups are consecutive data ranks, so sharding applies across them too.
"""

import json
from dataclasses import dataclass
from typing import Any

import torch

from _stretto import _native

from ._world import World


@dataclass(frozen=True)
class Mesh:
    """Its lines through this rank."""

    everyone: World
    data: World
    pipeline: World
    tensor: World
    expert: World
    context: World
    # Those that have other samples: one of each context group.
    samples: World

    @classmethod
    def of(cls, engine: _native.Engine, everyone: World, expert: int, context: int) -> "Mesh":
        data, pipeline, tensor = map(World, engine.mesh())

        def group(size: int) -> World:
            first = data.rank - data.rank % size
            return data.subset(range(first, first + size))

        samples = data.subset(range(data.rank % context, data.size, context))
        everyone = World(everyone._native.in_programs_order())
        return cls(everyone, data, pipeline, tensor, group(expert), group(context), samples)

    @property
    def is_split(self) -> bool:
        """Whether a shard group may lack parts of the model."""
        return self.pipeline.size * self.tensor.size * self.expert.size > 1


def share_of(extent: int, rank: int, size: int) -> slice:
    """As the engine divides: the first ranks take one more if it does not come out even."""
    each, spare = divmod(extent, size)
    begin = rank * each + min(rank, spare)
    return slice(begin, begin + each + (rank < spare))


def share_sizes(extent: int, size: int) -> list[int]:
    return [extent // size + (rank < extent % size) for rank in range(size)]


def is_same_on_all(ranks: World, number: int) -> bool:
    own = torch.tensor(number, device="cpu")
    return bool((ranks.all_gather(own) == own).all())


def gather_json(ranks: World, own: object) -> list[Any]:
    """Every rank's value."""
    text = bytearray(json.dumps(own).encode())
    longest = int(ranks.all_reduce(torch.tensor(len(text), device="cpu"), "max"))
    rows = ranks.all_gather(torch.frombuffer(text.ljust(longest), dtype=torch.uint8))
    return [json.loads(bytes(row)) for row in rows.tolist()]
