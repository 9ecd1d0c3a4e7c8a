"""An engine's weights, gradients and optimizer state, as whole tensors that lie in pieces.

A weight or a state is read by one rank alone, from its peers' loops. All else begins with a join
(see stretto/strategies/ordering/uneven_join.hpp), and is then an op in the call log, so that ranks
which are at their step already, or out of work, take part too. Inside an optimizer's step all ranks
run the same code, and need neither. A join spans the data ranks only. So where tensor ranks or
stages share a microbatch, each of them must make the call.
"""

import ctypes
import json
import weakref
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from _stretto import _native
from _stretto.torch_internals import DATA, norm_of_each, without_torch_function

from ._errors import UsageError
from ._hooks import replaced, weakly
from ._mesh import Mesh, is_same_on_all
from ._pieces import Slice, find_placements
from ._slot import Placed, Slot
from ._world import serve_before_leaving

_READ, _WRITE = _native.Urgency.read, _native.Urgency.write
# The keys below it are those of weights.
_FIRST_STATE_KEY = 1 << 32


def checksum(tensor: Tensor) -> int:
    plain = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
    return zlib.crc32((ctypes.c_char * plain.nbytes).from_address(plain.data_ptr()))


class Shards:
    def __init__(self, engine: _native.Engine, mesh: Mesh, shapes: dict[str, torch.Size]) -> None:
        """`shapes` are the whole ones of the parameters that are split."""
        self._engine = engine
        self.mesh = mesh
        self.ranks = mesh.everyone
        self._shapes = shapes
        self.is_pipeline = mesh.pipeline.size > 1
        # Inside Engine.run and its like, which every rank calls.
        self.is_in_run = False
        # Inside any other call of the model without gradients, for which this rank fetches all.
        self.is_alone = False
        # While the other stages take no part in a write.
        self._is_within_stage = False
        # Which parameters of other stages have a gradient, and whether it is spent, if known.
        self._elsewhere: dict[int, bool] | None = {}
        self._fetched: dict[Placed, Tensor] | None = None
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
        for index, at in enumerate(
            find_placements(self._native, self.mesh, parameters, self._shapes)
        ):
            own = parameters[at.name]
            shape = self._shapes.get(at.name, own.shape)
            if not at.is_held:
                own.data = torch.zeros((), dtype=at.dtype, device=self.ranks.device).expand(shape)
            slot = known.get(id(own)) or Slot(self, own, own_dtypes[at.name], shape)
            slot.place(index, at)
            slot.device, slot.is_split = own.device, at.name in self._shapes
            self.slots.append(slot)
        self._named = {slot.name: slot for slot in self.slots}

    # Reading.

    def read(self, placed: Placed, dtype: torch.dtype | None = None) -> Tensor:
        """The whole, which must not be written to. With `dtype`, it need be no more exact."""
        slot = placed.slot
        if placed.former is not None:
            return placed.former
        if placed.kind == "gradient" and not self.is_together:
            is_spread = not slot.is_whole_here or self.is_pipeline
            if is_spread or self._native.has_unsettled():
                self._join_to_read(placed, ["gather", slot.index])
            placed.local()
            if is_spread:
                whole: Tensor = self._run(f"read {placed}", "gather", slot.index)
                return whole
        piece = placed.local()
        if slot.is_whole_here:
            return piece.view(slot.shape)
        if self.is_together:
            whole = placed.whole if placed.whole is not None else self._gather(slot, piece)
            if placed.key >= self._published_below:
                placed.whole = whole
            return whole
        is_at_hand = placed.kind == "weight" and slot.is_resident and not slot.is_split
        if is_at_hand and slot.dtype == (dtype or piece.dtype):
            with without_torch_function():
                return DATA.__get__(slot.parameter)  # type: ignore[no-any-return]
        if self._fetched is None:
            return self._fetch(placed)
        if placed not in self._fetched:
            self._fetched[placed] = self._fetch(placed)
        return self._fetched[placed]

    def _fetch(self, placed: Placed) -> Tensor:
        slot = placed.slot
        wanted = [(x.rank, placed.key or x.number, x.where.length) for x in slot.pieces]
        joined = self._native.fetch(wanted, placed.local())
        if not self.mesh.is_split:
            return joined.view(slot.shape)
        whole = joined.new_empty(slot.shape)
        for piece, values in zip(slot.pieces, joined.split([x[2] for x in wanted]), strict=True):
            piece.where.put(whole, values)
        return whole

    def norms(self, tensors: list[Placed], order: float) -> list[Tensor]:
        """Of gradients, or inside a step of any tensors, with one exchange for all."""
        if self.is_together:
            return self._norms([(each.slot, each.local()) for each in tensors], order)
        indices = [each.slot.index for each in tensors]
        self._join_to_read(tensors[0], ["norms", indices, order])
        for each in tensors:
            each.local()
        norms: list[Tensor] = self._run(f"took the norm of {tensors[0]}", "norms", indices, order)
        return norms

    def _join_to_read(self, gradient: Placed, op: list[Any]) -> None:
        is_spent = not self._native.has_unsettled() and self._is_spent(gradient.slot)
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
        self._fetched = {}
        try:
            yield
        finally:
            self._fetched = None
            self._native.keep_fetched(False)

    def running(self) -> AbstractContextManager[None]:
        return replaced(vars(self), is_in_run=True)

    def expect_every_rank(self) -> None:
        """A rank that is out of work fails at once, since it cannot follow what comes next."""
        self._native.log(json.dumps(["refuse"]), "called a model that has expert ranks")

    # Gradients.

    def gradient_of(self, slot: Slot) -> Placed | None:
        if self.is_converting and (self.is_pipeline or self._has_no_use(slot)):
            return None
        if not self.is_together and self._native.has_unsettled():
            self._join(_READ, "reading a gradient", ["settle"], settles=True)
        if not self._has_gradient(slot):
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
        return is_zero or self._is_spent(slot)

    def _has_gradient(self, slot: Slot) -> bool:
        elsewhere = self._gradients_elsewhere()
        return self._native.has_gradient(slot.index) if slot.is_held else slot.index in elsewhere

    def _is_spent(self, slot: Slot) -> bool:
        if slot.is_held:
            return self._native.is_spent(slot.index)
        return self._gradients_elsewhere().get(slot.index, False)

    def _gradients_elsewhere(self) -> dict[int, bool]:
        """The stages ask each other when the program first looks at a new gradient."""
        if not self.is_pipeline or self.is_together:
            return {}
        if self._elsewhere is None:
            slots, native = sorted(self.slots, key=lambda slot: slot.name), self._native
            own = [
                1 + native.is_spent(x.index) if x.is_held and native.has_gradient(x.index) else 0
                for x in slots
            ]
            states = self.mesh.pipeline.all_reduce(torch.tensor(own, device="cpu"), "max").tolist()
            self._elsewhere = {x.index: n > 1 for x, n in zip(slots, states, strict=True) if n}
        return self._elsewhere

    def forget_gradients_elsewhere(self) -> None:
        self._elsewhere = None

    def gradient_piece(self, slot: Slot) -> Tensor | None:
        if not slot.is_held:
            return None if self.is_together else slot.master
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
        if old and (held := old()) and self._has_gradient(slot):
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
        leader, is_unanimous = self._join_to_write(f"writing to {placed}", op, {placed.kind})
        source = None if is_unanimous and must_agree else leader
        words = f"wrote to {placed}" + (f" values with checksum {digest:08x}" if digest else "")
        self._native.log(json.dumps([*op, source, self._is_within_stage]), words)
        self._op_store(*placed.address(), digest, source, self._is_within_stage, whole)

    def are_all_at(self, what: str, subject: object, kinds: Collection[str] = ("weight",)) -> bool:
        """Waits for the other ranks. True if each is about to make this same write."""
        return self.is_together or self._join_to_write(what, subject, kinds)[1]

    def _join_to_write(
        self, what: str, subject: object, kinds: Collection[str]
    ) -> tuple[int, bool]:
        """Afterwards no rank is reading. Each stage has its own optimizer's state."""
        lines = {"tensor ranks": self.mesh.tensor}
        if not self._is_within_stage and set(kinds) != {"state"}:
            lines["stages"] = self.mesh.pipeline
        for name, ranks in lines.items():
            if ranks.size > 1 and not is_same_on_all(ranks, zlib.crc32(repr(subject).encode())):
                raise UsageError(f"{what} differs between {name}: make the same write on all")
        return self._join(_WRITE, what, subject, settles="gradient" in kinds)

    def within_stage(self, is_so: bool = True) -> AbstractContextManager[None]:
        return replaced(vars(self), _is_within_stage=is_so)

    @contextmanager
    def changing(self, written: Sequence[Placed]) -> Iterator[None]:
        """Every rank writes to its pieces of these inside it."""
        self.changes += 1
        changed = [each.slot for each in written if each.kind == "weight"]
        weights = [slot.index for slot in changed if slot.is_held]
        if self._fetched:
            self._fetched.clear()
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
            self._native.end_change(
                weights, self.is_pipeline and (self._is_within_stage or not changed)
            )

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
            if not placed.slot.is_whole_here:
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
        if (
            self.mesh.is_split
            or self._native.has_unsettled()
            or (self._native.has_gradient(slot.index) and not self._has_no_use(slot))
        ):
            raise UsageError(
                f"{slot.name!r} cannot move to another type or device in a split model, or while "
                "the ranks hold its gradient: move it after the step, or move a copy.deepcopy of it"
            )
        for placed in list(self._states.values()):
            if placed.slot is slot:
                placed.former = self.read(placed).clone()

    @contextmanager
    def taken_out(self, kept: set[int]) -> Iterator[None]:
        """Inside it the engine is made anew and opened. The parameters with these ids, their
        gradients and their states then get their values back, one at a time."""
        if not self.are_all_at("a change to the model", "layout", ["gradient"]):
            raise UsageError(
                "a parameter was added, removed, resized or unfrozen, but not on every rank: "
                "change the model on all of them, after engine.finish() if their work is unequal"
            )
        self._native.begin_change()
        self._native.end_change([], False)
        live = [slot for slot in self.slots if not slot.is_released]
        before = {slot: (slot.own, slot.master, self.gradient_piece(slot)) for slot in live}
        spent = {slot for slot in live if self._native.is_spent(slot.index)}
        for slot in live:
            # The engine takes only the shape of a parameter that stays.
            values = torch.zeros((), dtype=slot.own_dtype, device="cpu").expand(slot.shape)
            if id(slot.parameter) not in kept:
                values = self._merge(slot, slot.own, slot.master).to(slot.device, slot.own_dtype)
                slot.is_released = True
            slot.parameter.data = values
        yield
        self._dead_keys, self._zeroed = [], set()
        with self.changing([slot.weight for slot in self.slots]):
            for slot in (each for each in live if not each.is_released):
                old, master, gradient = before[slot]
                slot.master.copy_(slot.piece_of(self._merge(slot, old, master)))
                if gradient is not None and slot not in spent:
                    self._set_piece(slot, self._merge(slot, old, gradient))
            self._cut_states_again({slot: each[0] for slot, each in before.items()})

    def _cut_states_again(self, old: dict[Slot, Slice]) -> None:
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
            whole = self._merge(placed.slot, old[placed.slot], piece)
            placed.piece = placed.slot.piece_of(whole).to(piece.device, copy=True)
        self._published_below = _FIRST_STATE_KEY
        self.publish()

    def _merge(self, slot: Slot, where: Slice, piece: Tensor) -> Tensor:
        whole = torch.zeros(slot.shape, dtype=piece.dtype, device=self.ranks.device)
        if slot.counts:
            where.put(whole, piece)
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
        self._elsewhere = None
        self._settlings += self._native.settle()

    def _op_refuse(self) -> None:
        raise UsageError(
            "this rank is out of work, and the others need its experts: give all ranks equally "
            "many microbatches, or use engine.run"
        )

    def _op_discard(self) -> None:
        self._elsewhere = {}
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
        return self._norms(
            [(self.slots[index], self._settled_piece(index)) for index in indices], order
        )

    def _op_mean(self, value: float = 0, count: int = 0) -> float:
        sums = torch.tensor([value, count], dtype=torch.double, device="cpu")
        total, ranks = self.mesh.data.all_reduce(sums).tolist()
        return float(total / ranks)

    def _op_store(
        self,
        kind: str,
        key: Any,
        _digest: int,
        source: int | None,
        is_within_stage: bool,
        whole: Tensor | None = None,
    ) -> None:
        if kind == "state":
            if key not in self._states:
                raise UsageError("a peer wrote to an optimizer's state that this rank has dropped")
            placed = self._states[key]
        else:
            slot = self._named[key]
            placed = slot.weight if kind == "weight" else Placed(slot, "gradient")
        slot = placed.slot
        if source is not None:
            dtype = (placed.local() if kind == "state" else slot.master).dtype
            shared = torch.empty(slot.shape, dtype=dtype, device=self.ranks.device)
            if whole is not None and source == self.mesh.data.rank:
                shared.copy_(whole.detach())
            whole = self.mesh.data.broadcast(shared, source)
        assert whole is not None
        with self.within_stage(is_within_stage):
            self._store(placed, whole.detach())

    def _store(self, placed: Placed, whole: Tensor) -> None:
        with self.changing([placed]):
            if placed.kind == "gradient":
                self._set_piece(placed.slot, whole)
            else:
                placed.local().copy_(placed.slot.piece_of(whole))

    def _set_piece(self, slot: Slot, whole: Tensor) -> None:
        if slot.is_held:
            self._native.set_gradient(slot.index, slot.piece_of(whole).to(slot.master, copy=True))
        elif self._elsewhere is not None:
            self._elsewhere[slot.index] = False

    def _settled_piece(self, index: int) -> Tensor:
        piece = self.gradient_piece(self.slots[index])
        assert piece is not None, "every rank has a piece of the same gradients"
        return piece

    def _gather(self, slot: Slot, piece: Tensor) -> Tensor:
        if slot.is_split or self.is_pipeline:
            return self._merge(slot, slot.own, piece).to(piece.device)
        return self._native.gather(slot.index, piece).to(piece.device)

    def _norms(self, tensors: list[tuple[Slot, Tensor]], order: float) -> list[Tensor]:
        pieces = [piece if slot.counts else piece[:0] for slot, piece in tensors]
        if order == 2 and self._engine.is_reproducible():
            bins = [self._engine.binned_squares([x]).to(self.ranks.device) for x in pieces]
            roots = self.ranks.all_reduce(torch.stack(bins)).to(pieces[0].device).sum(1).sqrt()
            return [root.to(each.dtype) for root, each in zip(roots, pieces, strict=True)]
        nothing = torch.inf if order < 0 else 0.0
        wide = [each.to(torch.promote_types(each.dtype, torch.float)) for each in pieces]
        own = norm_of_each([x if len(x) else x.new_full((1,), nothing) for x in wide], order)
        parts = torch.stack([each.double() for each in own]).to(self.ranks.device)
        rows = self.ranks.all_gather(parts).to(pieces[0].device)
        norms = rows.sum(0) if order == 0 else torch.linalg.vector_norm(rows, order, dim=0)
        return [norm.to(each.dtype) for norm, each in zip(norms, pieces, strict=True)]
