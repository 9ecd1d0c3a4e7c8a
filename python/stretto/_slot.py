"""A wrapped parameter, and the tensors of its shape that lie in pieces as it does."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor, nn

from ._errors import UsageError
from ._pieces import Piece, Placement, Slice

if TYPE_CHECKING:
    from ._shards import Shards


@dataclass(eq=False)
class Slot:
    """A parameter, and how it is cut. It lasts when the engine is laid out again."""

    shards: "Shards"
    parameter: nn.Parameter
    # The type that it had before the engine's `precision`.
    own_dtype: torch.dtype
    shape: torch.Size
    index: int = field(init=False)
    name: str = field(init=False)
    # See Placement.
    master: Tensor = field(init=False)
    own: Slice = field(init=False)
    pieces: list[Piece] = field(init=False)
    counts: bool = field(init=False)
    is_held: bool = field(init=False)
    # Whether tensor or expert ranks split it, so that its module computes with a share.
    is_split: bool = field(init=False)
    can_train: bool = field(init=False)
    is_resident: bool = field(init=False)
    # Those of the parameter as the model computes with it.
    dtype: torch.dtype = field(init=False)
    device: torch.device = field(init=False)
    gradient: "Placed | None" = None
    # It has left the engine, by being resized or removed.
    is_released: bool = False

    def __post_init__(self) -> None:
        self.weight = Placed(self, "weight")

    def piece_of(self, whole: Tensor) -> Tensor:
        return self.own.take(whole)

    def place(self, index: int, at: Placement) -> None:
        self.index, self.name, self.dtype = index, at.name, at.dtype
        self.master, self.own, self.pieces, self.counts = at.master, at.own, at.pieces, at.counts
        self.can_train, self.is_resident, self.is_held = at.can_train, at.is_resident, at.is_held

    @property
    def is_whole_here(self) -> bool:
        return len(self.pieces) == 1 and self.is_held

    def can_hold(self, value: Tensor) -> bool:
        """Whether the parameter keeps its shape, type and device when it is given this value."""
        if self.shards.is_converting:
            return (value.dtype, value.device) == (self.own_dtype, self.device)
        return (
            value.shape == self.shape
            and value.dtype in (self.dtype, self.own_dtype, self.master.dtype)
            and value.device in (self.device, self.master.device)
        )

    def is_cut_like(self, other: "Slot") -> bool:
        own, theirs = (
            (each.shape, [(piece.rank, piece.where) for piece in each.pieces])
            for each in (self, other)
        )
        return own == theirs and not self.shards.is_pipeline


@dataclass(eq=False)
class Placed:
    """A tensor of a parameter's shape, of which each rank has the same piece as of that."""

    slot: Slot
    kind: Literal["weight", "gradient", "state"]
    # Only a state has these.
    key: int = 0
    piece: Tensor | None = None
    # What an optimizer has gathered of a value of its own, until its step ends.
    whole: Tensor | None = None
    # The values that it had when the program assigned another tensor in its place.
    former: Tensor | None = None
    # The last copy that was handed out, and the number of changes before it.
    copy: tuple[int, Callable[[], Tensor | None]] | None = None

    def local(self) -> Tensor:
        slot = self.slot
        if slot.is_released:
            raise UsageError(f"{slot.name!r} has left the model: clone what must outlast that")
        if self.piece is not None:
            return self.piece
        if self.kind == "weight":
            return slot.master
        piece = slot.shards.gradient_piece(slot) if slot.gradient is self else None
        if piece is None:
            raise UsageError(
                f"this gradient of {slot.name!r} has been cleared: clone it before the step"
            )
        return piece

    def address(self) -> tuple[str, int | str]:
        """The same on every rank that has the tensor."""
        return self.kind, self.key if self.kind == "state" else self.slot.name

    def __str__(self) -> str:
        whose = {"weight": "", "gradient": "the gradient of ", "state": "a state of "}[self.kind]
        return f'{whose}"{self.slot.name}"'
