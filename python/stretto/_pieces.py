"""Where the pieces of each parameter lie, on this rank and on the others."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from _stretto import _native

from ._mesh import Mesh, gather_json


class Slice(NamedTuple):
    """Some elements of a whole tensor. See stretto/strategies/model/slice.hpp."""

    offset: int = 0
    run: int = 1
    stride: int = 1
    first: int = 0
    length: int = 0

    def take(self, whole: Tensor) -> Tensor:
        if self.run == self.stride:
            return whole.reshape(-1).narrow(0, self.first, self.length)
        return self._runs(whole).reshape(-1).narrow(0, self.first % self.run, self.length)

    def put(self, whole: Tensor, piece: Tensor) -> None:
        """`whole` is contiguous."""
        if self.run == self.stride:
            self.take(whole).copy_(piece)
            return
        runs = self._runs(whole)
        values = runs.clone(memory_format=torch.contiguous_format)
        values.view(-1).narrow(0, self.first % self.run, self.length).copy_(piece)
        runs.copy_(values)

    def _runs(self, whole: Tensor) -> Tensor:
        rows = slice(self.first // self.run, -(-(self.first + self.length) // self.run))
        return whole.reshape(-1, self.stride)[rows, self.offset : self.offset + self.run]


class Piece(NamedTuple):
    # Of the job, and the parameter's number there.
    rank: int
    number: int
    where: Slice


@dataclass
class Placement:
    """Of one parameter."""

    name: str
    # This rank's piece of the master weights.
    master: Tensor
    own: Slice
    # Those that this rank reads. Between them they have each element once.
    pieces: list[Piece]
    # Whether this rank's piece is the one that counts, where all ranks add theirs.
    counts: bool
    can_train: bool
    is_resident: bool
    # As the model computes with it.
    dtype: torch.dtype
    # False if only other stages have it.
    is_held: bool = True


def find_placements(
    native: _native.Shards, mesh: Mesh, parameters: dict[str, Any], shapes: dict[str, torch.Size]
) -> list[Placement]:
    """First those of the engine's table, in its order. Every rank calls it. `shapes` has the whole
    shapes of the parameters that tensor or expert ranks split."""
    group, found = native.shard_group(), []
    for number, entry in enumerate(native.layout()):
        name, master, numbers, lengths, trains, stays, is_first_replica = entry
        own = Slice(*numbers)
        counts = is_first_replica and (own.run != own.stride or mesh.tensor.rank == 0)
        pieces = [] if name in shapes else list(_in_shard_group(group, number, lengths))
        dtype = parameters[name].dtype
        found.append(Placement(name, master, own, pieces, counts, trains, stays, dtype))
    if mesh.is_split:
        _add_other_ranks(found, mesh)
    return found


def _in_shard_group(group: list[int], number: int, lengths: list[int]) -> Iterator[Piece]:
    first = 0
    for rank, length in zip(group, lengths, strict=True):
        yield Piece(rank, number, Slice(first=first, length=length))
        first += length


def _add_other_ranks(found: list[Placement], mesh: Mesh) -> None:
    own = [
        (each.name, number, each.own, each.can_train, str(each.master.dtype), str(each.dtype))
        for number, each in enumerate(found)
        if each.counts
    ]
    everyone = gather_json(mesh.everyone, (mesh.pipeline.rank, own))
    # By name and stage.
    pieces: dict[str, dict[int, list[Piece]]] = {}
    by_name = {each.name: each for each in found}
    for rank, (stage, entries) in zip(mesh.everyone._native.members(), everyone, strict=True):
        for name, number, where, trains, *types in entries:
            piece = Piece(rank, number, Slice(*where))
            pieces.setdefault(name, {}).setdefault(stage, []).append(piece)
            if name not in by_name:
                exact, dtype = (getattr(torch, each.removeprefix("torch.")) for each in types)
                device = found[0].master.device if found else mesh.everyone.device
                nothing = torch.empty(0, dtype=exact, device=device)
                by_name[name] = Placement(
                    name, nothing, Slice(), [], False, trains, False, dtype, is_held=False
                )
                found.append(by_name[name])
    for each in found:
        first = min(pieces[each.name])
        each.counts &= first == mesh.pipeline.rank
        each.pieces = (
            each.pieces or pieces[each.name][mesh.pipeline.rank if each.is_held else first]
        )
