"""An engine's weights, gradients and optimizer state, as whole tensors that lie in pieces.

A weight or a state is read by one rank alone, from its peers' loops. All else begins with a join
(see stretto/strategies/ordering/uneven_join.hpp), and is then an op in the call log, so that ranks
which are at their step already, or out of work, take part too. Inside an optimizer's step all ranks
run the same code, and need neither.
"""

import ctypes
import json
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn

from _stretto import _native
from _stretto.torch_internals import DATA, norm_of_each, without_torch_function

from ._errors import UsageError
from ._hooks import weakly
from ._world import World, serve_before_leaving

_READ, _WRITE = _native.Urgency.read, _native.Urgency.write
# The keys below it are those of weights.
_FIRST_STATE_KEY = 1 << 32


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
    # This rank's piece of the master weights, where that begins, and the size of every shard's.
    master: Tensor = field(init=False)
    begin: int = field(init=False)
    counts: list[int] = field(init=False)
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
        return whole.reshape(-1).narrow(0, self.begin, len(self.master))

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
        own, theirs = ((each.shape, each.counts, each.shards.group) for each in (self, other))
        return own == theirs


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

    def address(self) -> tuple[str, int]:
        """The same on every rank."""
        return self.kind, self.key if self.kind == "state" else self.slot.index

    def __str__(self) -> str:
        whose = {"weight": "", "gradient": "the gradient of ", "state": "a state of "}[self.kind]
        return f'{whose}"{self.slot.name}"'


def checksum(tensor: Tensor) -> int:
    plain = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    return zlib.crc32((ctypes.c_char * plain.nbytes).from_address(plain.data_ptr()))


class Shards:
    def __init__(self, engine: _native.Engine, is_pipeline: bool) -> None:
        self._engine = engine
        self.ranks = World(engine.data_ranks())
        self.is_pipeline = is_pipeline
        self.engine: object = None
        self.slots: list[Slot] = []
        # Inside an optimizer's step.
        self.is_together = False
        # Whether parameters show the type and device of their master weights.
        self.shows_masters = False
        # Inside `to`, `half` and their like.
        self.is_converting = False
        # The parameters whose gradients zero_grad has filled with zeros.
        self._zeroed: set[int] = set()
        self.changes = 0
        # The number of changes before a weight was last copied or saved.
        self.copied_at: int | None = None
        self._settlings = 0
        self._written: set[int] = set()
        self._states: weakref.WeakValueDictionary[int, Placed] = weakref.WeakValueDictionary()
        self._next_key = self._published_below = _FIRST_STATE_KEY
        self._dead_keys: list[int] = []
        # The ranks of a pipeline have equal work.
        if not is_pipeline:
            serve_before_leaving(self)

    def open(
        self,
        model: nn.Module,
        own_dtypes: dict[str, torch.dtype],
        callbacks: Sequence[Callable[..., Any]],
    ) -> None:
        """Takes the engine's layout. `callbacks` are those of Optimizers."""
        self._native = _native.Shards(self._engine, *map(weakly, [self._follow, *callbacks]))
        self._number = self._native.number()
        self.group = self._native.shard_group()
        parameters = dict(model.named_parameters(remove_duplicate=False))
        known = {id(slot.parameter): slot for slot in self.slots if not slot.is_released}
        self.slots = []
        for index, (name, master, begin, counts, trains, stays) in enumerate(self._native.layout()):
            own = parameters[name]
            slot = known.get(id(own)) or Slot(self, own, own_dtypes[name], own.shape)
            slot.index, slot.name, slot.dtype, slot.device = index, name, own.dtype, own.device
            slot.master, slot.begin, slot.counts = master, begin, counts
            slot.can_train, slot.is_resident = trains, stays
            self.slots.append(slot)

    # Reading.

    def read(self, placed: Placed, dtype: torch.dtype | None = None) -> Tensor:
        """The whole, which must not be written to. With `dtype`, it need be no more exact."""
        slot = placed.slot
        if placed.former is not None:
            return placed.former
        if placed.kind == "gradient" and not self.is_together:
            if len(slot.counts) > 1 or self._native.has_unsettled():
                self._join_to_read(placed, ["gather", slot.index])
            placed.local()
            if len(slot.counts) > 1:
                whole: Tensor = self._run(f"read {placed}", "gather", slot.index)
                return whole
        piece = placed.local()
        if len(slot.counts) == 1:
            return piece.view(slot.shape)
        if self.is_together:
            whole = placed.whole if placed.whole is not None else self._gather(slot, piece)
            if placed.key >= self._published_below:
                placed.whole = whole
            return whole
        if placed.kind == "weight" and slot.is_resident and slot.dtype == (dtype or piece.dtype):
            with without_torch_function():
                return DATA.__get__(slot.parameter)  # type: ignore[no-any-return]
        return self._native.fetch(placed.address()[1], piece, slot.counts).view(slot.shape)

    def norms(self, tensors: list[Placed], order: float) -> list[Tensor]:
        """Of gradients, or inside a step of any tensors, with one exchange for all."""
        if self.is_together:
            return self._norms([each.local() for each in tensors], order)
        indices = [each.slot.index for each in tensors]
        self._join_to_read(tensors[0], ["norms", indices, order])
        for each in tensors:
            each.local()
        norms: list[Tensor] = self._run(f"took the norm of {tensors[0]}", "norms", indices, order)
        return norms

    def _join_to_read(self, gradient: Placed, op: list[Any]) -> None:
        is_spent = self._native.is_spent(gradient.slot.index) and not self._native.has_unsettled()
        before = self._settlings
        self._join(_READ, "reading a gradient", op, settles=True)
        if is_spent and self._settlings != before:
            raise UsageError(
                f"other ranks have begun the next backward pass, which replaces {gradient}: call "
                "zero_grad after the step, so that they wait for this rank"
            )

    def mean(self, value: float) -> float:
        """Over the ranks that work."""
        self._join(_READ, "optimizer.step", ["mean"])
        self._native.log(json.dumps(["mean"]), "evaluated an optimizer's closure")
        return self._op_mean(value, 1)

    @contextmanager
    def keeping_fetched(self) -> Iterator[None]:
        """Inside it, a unit that is called without gradients is fetched only once."""
        self._native.keep_fetched(True)
        try:
            yield
        finally:
            self._native.keep_fetched(False)

    # Gradients.

    def gradient_of(self, slot: Slot) -> Placed | None:
        if self.is_converting and self._has_no_use(slot):
            return None
        if not self.is_together and self._native.has_unsettled():
            if self.is_pipeline:
                raise UsageError("a pipeline's gradients are whole only in its step: use `clip`")
            self._join(_READ, "reading a gradient", ["settle"], settles=True)
        if not self._native.has_gradient(slot.index):
            slot.gradient = None
        elif slot.gradient is None:
            slot.gradient = Placed(slot, "gradient")
        return slot.gradient

    @contextmanager
    def converting(self) -> Iterator[None]:
        """Hides gradients that have no more use, so that one rank can convert the model alone."""
        before, self.is_converting = self.is_converting, True
        try:
            yield
        finally:
            self.is_converting = before

    def _has_no_use(self, slot: Slot) -> bool:
        is_zero = slot.index in self._zeroed and not self._native.has_unsettled()
        return is_zero or self._native.is_spent(slot.index)

    def gradient_piece(self, slot: Slot) -> Tensor | None:
        return self._native.gradient(slot.index)

    def clear_gradients(self, slots: Sequence[Slot], to_none: bool = True) -> None:
        indices = sorted({slot.index for slot in slots if slot.can_train})
        is_all = len(indices) == sum(slot.can_train for slot in self.slots)
        is_all = self.is_pipeline or (is_all and to_none)
        op = ["discard"] if is_all else ["clear", indices, to_none]
        if self.is_together:
            self._op_clear(indices, to_none)
        else:
            self._join(_WRITE, "optimizer.zero_grad", op, settles=not is_all)
            self._run("called optimizer.zero_grad", *op)

    def set_gradient(self, slot: Slot, whole: Tensor) -> None:
        if not slot.can_train or whole.shape != slot.shape:
            raise UsageError(f"{slot.name!r} is frozen, or has another shape than this gradient")
        old, slot.gradient = slot.gradient and weakref.ref(slot.gradient), None
        if old and (held := old()) and self._native.has_gradient(slot.index):
            slot.gradient = held
            held.former, slot.gradient = self.read(held).clone(), None
        self.write(Placed(slot, "gradient"), whole)

    def detach_holders(self, slot: Slot) -> None:
        """Before an assignment to `data`, after which what the program holds keeps its values."""
        old, slot.weight = weakref.ref(slot.weight), Placed(slot, "weight")
        if (held := old()) is not None:
            held.former = self.read(held).clone()

    # Writing.

    def write(self, placed: Placed, whole: Tensor, must_agree: bool = True) -> None:
        """Ranks that write must have the same values, or else all take those of the first."""
        if placed.former is not None:
            placed.former, placed.copy = whole, None
            return
        if self.is_together:
            self._store(placed, whole)
            if placed.key >= self._published_below:
                placed.whole = whole
            return
        digest = checksum(whole) if must_agree and self.ranks.size > 1 else 0
        op = ["store", *placed.address(), digest]
        leader, is_unanimous = self._join(
            _WRITE, f"writing to {placed}", op, settles=placed.kind == "gradient"
        )
        source = None if is_unanimous and must_agree else leader
        words = f"wrote to {placed}" + (f" values with checksum {digest:08x}" if digest else "")
        self._native.log(json.dumps([*op, source]), words)
        self._op_store(*placed.address(), digest, source, whole)

    def are_all_at(self, what: str, subject: object, settles: bool = False) -> bool:
        """Waits for the other ranks. True if each is about to make this same write."""
        return self.is_together or self._join(_WRITE, what, subject, settles)[1]

    @contextmanager
    def changing(self, written: Sequence[Placed]) -> Iterator[None]:
        """Every rank writes to its pieces of these inside it."""
        self.changes += 1
        weights = [each.slot.index for each in written if each.kind == "weight"]
        self._zeroed -= {each.slot.index for each in written if each.kind == "gradient"}
        for each in written:
            each.whole = None
        if self.is_together:
            self._written.update(weights)
        if self.is_together or all(each.kind == "gradient" for each in written):
            yield
            return
        self._native.begin_change()
        try:
            yield
        finally:
            self._native.end_change(weights)

    # An optimizer's own tensors.

    def new_state(self, slot: Slot, piece: Tensor) -> Placed:
        """Every rank makes the same ones in the same order. Peers can read it after `publish`."""
        placed = self._states[self._next_key] = Placed(slot, "state", self._next_key, piece)
        self._next_key += 1
        return placed

    def on_owners(
        self, pieces: dict[Slot, Tensor], compute: Callable[[Slot, Tensor], Tensor]
    ) -> dict[Slot, Tensor]:
        """Inside a step: this rank's pieces of what `compute` makes of each whole, on one rank."""
        results: dict[Slot, Tensor] = {}
        for dtype in dict.fromkeys(each.dtype for each in pieces.values()):
            slots = [slot for slot, piece in pieces.items() if piece.dtype == dtype]
            made = self._native.on_owners(
                [slot.index for slot in slots],
                [pieces[slot] for slot in slots],
                lambda index, whole: compute(self.slots[index], whole),
            )
            results.update(zip(slots, made, strict=True))
        return results

    def publish(self) -> None:
        if self._published_below == self._next_key:
            return
        while self._dead_keys:
            self._native.retire(self._dead_keys.pop())
        for key, placed in list(self._states.items()):
            if key < self._published_below:
                continue
            placed.whole = None
            if len(placed.slot.counts) > 1:
                self._native.publish(key, placed.local())
                weakref.finalize(placed, self._dead_keys.append, key)
        self._published_below = self._next_key

    @contextmanager
    def showing_masters(self) -> Iterator[None]:
        before, self.shows_masters = self.shows_masters, True
        try:
            yield
        finally:
            self.shows_masters = before

    def update_together(self, update: Callable[[], object]) -> list[int]:
        """Runs an optimizer's step, and returns the parameters that it has written to."""
        self.is_together = True
        self.changes += 1
        self._written, self._zeroed = set(), set()
        try:
            with self.showing_masters():
                update()
        finally:
            self.is_together = False
        self.publish()
        return list(self._written)

    # A model that changes.

    def make_states_whole(self, slot: Slot) -> None:
        """For a parameter that moves to another type or device, which its optimizers outlast."""
        has_gradient = self._native.has_gradient(slot.index) and not self._has_no_use(slot)
        if self.is_pipeline or has_gradient or self._native.has_unsettled():
            raise UsageError(
                f"{slot.name!r} cannot move to another type or device in a pipeline, or while the "
                "ranks hold its gradient: move it after the step, or move a copy.deepcopy of it"
            )
        for placed in list(self._states.values()):
            if placed.slot is slot:
                placed.former = self.read(placed).clone()

    @contextmanager
    def taken_out(self, kept: set[int]) -> Iterator[None]:
        """Inside it the engine is made anew and opened. The parameters with these ids, their
        gradients and their states then get their values back, one at a time."""
        if not self.are_all_at("a change to the model", "layout", settles=True):
            raise UsageError(
                "a parameter was added, removed, resized or unfrozen, but not on every rank: "
                "change the model on all of them, after engine.finish() if their work is unequal"
            )
        self._native.begin_change()
        self._native.end_change([])
        live = [slot for slot in self.slots if not slot.is_released]
        before = {slot: (slot.begin, slot.master, self.gradient_piece(slot)) for slot in live}
        spent = {slot for slot in live if self._native.is_spent(slot.index)}
        for slot in live:
            # The engine takes only the shape of a parameter that stays.
            values = torch.zeros((), dtype=slot.own_dtype, device="cpu").expand(slot.shape)
            if id(slot.parameter) not in kept:
                values = self._merge(slot, slot.begin, slot.master).to(slot.device, slot.own_dtype)
                slot.is_released = True
            slot.parameter.data = values
        yield
        self._dead_keys, self._zeroed = [], set()
        with self.changing([slot.weight for slot in self.slots]):
            for slot in (each for each in live if not each.is_released):
                begin, master, gradient = before[slot]
                slot.master.copy_(slot.piece_of(self._merge(slot, begin, master)))
                if gradient is not None and slot not in spent:
                    self._set_piece(slot, self._merge(slot, begin, gradient))
            self._cut_states_again({slot: each[0] for slot, each in before.items()})

    def _cut_states_again(self, begins: dict[Slot, int]) -> None:
        # A rank may have dropped one that its peers still hold.
        held = dict(self._states)
        keys = sorted(held)
        count = self.ranks.all_reduce(torch.tensor(len(keys), device="cpu"), "max")
        table = torch.tensor(keys + [0] * (int(count) - len(keys)), dtype=torch.long, device="cpu")
        shared = set(keys).intersection(*self.ranks.all_gather(table).tolist())
        for key, placed in sorted(held.items()):
            if key not in shared or placed.slot.is_released:
                del self._states[key]
                continue
            piece = placed.local()
            whole = self._merge(placed.slot, begins[placed.slot], piece)
            placed.piece = placed.slot.piece_of(whole).to(piece.device, copy=True)
        self._published_below = _FIRST_STATE_KEY
        self.publish()

    def _merge(self, slot: Slot, begin: int, piece: Tensor) -> Tensor:
        whole = torch.zeros(slot.shape, dtype=piece.dtype, device=self.ranks.device)
        if self.ranks.rank < len(self.group):
            whole.view(-1).narrow(0, begin, len(piece)).copy_(piece)
        # Each byte is zero on all ranks but one.
        self.ranks.all_reduce(whole.view(-1).view(torch.uint8))
        return whole

    # Ops. A rank that follows has only their arguments.

    def _join(
        self, urgency: _native.Urgency, what: str, subject: object, settles: bool = False
    ) -> tuple[int, bool]:
        fingerprint = zlib.crc32(repr((self._number, subject)).encode())
        leader, is_unanimous, has_unsettled = self._native.join(what, urgency, fingerprint)
        if settles and has_unsettled:
            self._run("used a gradient", "settle")
        return leader, is_unanimous

    def _run(self, words: str, *op: object) -> Any:
        payload = json.dumps(op)
        self._native.log(payload, words)
        return self._follow(payload)

    def _follow(self, payload: str) -> Any:
        name, *arguments = json.loads(payload)
        with torch.no_grad():
            return getattr(self, f"_op_{name}")(*arguments)

    def _op_settle(self) -> None:
        self.changes += 1
        self._zeroed = set()
        self._settlings += self._native.settle()

    def _op_discard(self) -> None:
        self._native.discard_gradients()
        for slot in self.slots:
            slot.gradient = None

    def _op_clear(self, indices: list[int], to_none: bool) -> None:
        self.changes += 1
        for slot in (self.slots[index] for index in indices):
            self._native.reset_gradient(slot.index, not to_none)
            if to_none:
                slot.gradient = None
            else:
                self._zeroed.add(slot.index)

    def _op_gather(self, index: int) -> Tensor:
        return self._gather(self.slots[index], self._settled_piece(index))

    def _op_norms(self, indices: list[int], order: float) -> list[Tensor]:
        return self._norms([self._settled_piece(index) for index in indices], order)

    def _op_mean(self, value: float = 0, count: int = 0) -> float:
        sums = torch.tensor([value, count], dtype=torch.double, device="cpu")
        total, ranks = self.ranks.all_reduce(sums).tolist()
        return float(total / ranks)

    def _op_store(
        self, kind: str, number: int, _digest: int, source: int | None, whole: Tensor | None = None
    ) -> None:
        if kind == "state":
            if number not in self._states:
                raise UsageError("a peer wrote to an optimizer's state that this rank has dropped")
            placed = self._states[number]
        else:
            slot = self.slots[number]
            placed = slot.weight if kind == "weight" else Placed(slot, "gradient")
        slot = placed.slot
        if source is not None:
            dtype = (placed.local() if kind == "state" else slot.master).dtype
            shared = torch.empty(slot.shape, dtype=dtype, device=self.ranks.device)
            if whole is not None and source == self.ranks.rank:
                shared.copy_(whole.detach())
            whole = self.ranks.broadcast(shared, source)
        assert whole is not None
        self._store(placed, whole.detach())

    def _store(self, placed: Placed, whole: Tensor) -> None:
        with self.changing([placed]):
            if placed.kind == "gradient":
                self._set_piece(placed.slot, whole)
            else:
                placed.local().copy_(placed.slot.piece_of(whole))

    def _set_piece(self, slot: Slot, whole: Tensor) -> None:
        self._native.set_gradient(slot.index, slot.piece_of(whole).to(slot.master, copy=True))

    def _settled_piece(self, index: int) -> Tensor:
        piece = self._native.gradient(index)
        assert piece is not None, "every rank has a piece of the same gradients"
        return piece

    def _gather(self, slot: Slot, piece: Tensor) -> Tensor:
        return self._native.gather(slot.index, piece).to(piece.device)

    def _norms(self, pieces: list[Tensor], order: float) -> list[Tensor]:
        nothing = torch.inf if order < 0 else 0.0
        wide = [each.to(torch.promote_types(each.dtype, torch.float)) for each in pieces]
        own = norm_of_each([x if len(x) else x.new_full((1,), nothing) for x in wide], order)
        parts = torch.stack([each.double() for each in own]).to(self.ranks.device)
        # The first ranks have one whole model between them.
        rows = self.ranks.all_gather(parts)[: len(self.group)].to(pieces[0].device)
        norms = rows.sum(0) if order == 0 else torch.linalg.vector_norm(rows, order, dim=0)
        return [norm.to(each.dtype) for norm, each in zip(norms, pieces, strict=True)]
