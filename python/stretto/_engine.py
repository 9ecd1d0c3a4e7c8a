"""What `stretto.wrap` returns: the calls that a model and an optimizer have no name for."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, SupportsFloat

import torch
from torch import Tensor, nn

from _stretto import _native
from _stretto.torch_internals import mark_stepped

from ._errors import UsageError, whole_number
from ._generators import generator_states
from ._layout import Layout
from ._microbatches import Deal, LossFunction, Microbatches
from ._optimizer import ShardedOptimizer
from ._pipeline import Blocks
from ._sharded_tensor import plain
from ._stages import Stages
from ._world import World


@dataclass(frozen=True)
class StepResult:
    """The same on every rank, but for `wait_seconds`."""

    step: int
    """From 1."""
    loss: float
    """The mean over all ranks' items. NaN after `loss.backward()`, whose loss no engine sees."""
    count: int
    """The items of all ranks. After `loss.backward()`, the ranks that called it."""
    grad_norm: float
    """Before clipping."""
    skipped: bool
    """The gradient was not finite, or the count was 0, so no rank changed a parameter."""
    loss_scale: float
    wait_seconds: float
    """How long this rank waited for communication since the last step."""


class Engine:
    """Get one from `stretto.wrap`. Every rank makes the same calls, except that a rank may run
    fewer backward passes than others before a step, and fewer steps before `finish`."""

    def __init__(
        self,
        native: _native.Engine,
        world: World,
        model: nn.Module,
        layout: Layout,
        blocks: Blocks | Stages | None,
    ) -> None:
        self._native = native
        self._world = world
        self._model = model
        self._local_state_dict = model.state_dict
        self._layout = layout
        # A tensor of the engine keeps all of it alive.
        layout.shards.engine = self
        self._blocks = blocks
        self._last_step: StepResult | None = None
        # Whether passes draw from Python's or NumPy's generator. The first run finds out.
        self._draws: bool | None = None if native.is_reproducible() else False

    @property
    def world(self) -> World:
        return self._world

    @property
    def data_ranks(self) -> World:
        """The ranks with other samples: all, unless stages, tensor or context ranks share them."""
        return self._layout.shards.mesh.samples

    @property
    def last_step(self) -> StepResult:
        """Of this rank's latest `optimizer.step()`."""
        if self._last_step is None:
            raise UsageError("there is no last_step before the first optimizer.step()")
        return self._last_step

    def backward(self, loss_sum: Tensor, count: SupportsFloat) -> None:
        """In place of `loss.backward()`, for a loss that is summed over `count` items. Every item
        of a step then weighs the same, whichever rank and microbatch holds it."""
        self._native.backward(loss_sum, whole_number(count, "count"))

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Under ddp and zero1, backward passes inside it leave the sending to a later one. It never
        changes the gradient."""
        before = self._native.expect_more(True)
        try:
            yield
        finally:
            self._native.expect_more(before)

    def finish(self) -> None:
        """Says that this rank is out of work, and serves the others until they are too."""
        self._layout.sync()
        self._native.finish()

    def run(self, microbatches: Microbatches, loss: LossFunction | None = None) -> None:
        """Runs forward and backward over a global batch, on any layout.

        All ranks give the same sequence, and read only the items that are dealt to them, which
        with `reproducible` may be any. Each is a dict of the model's arguments with `labels`, and
        every label that counts weighs the same. Or it is `(inputs, targets)`, and `loss` takes
        outputs and targets, and returns a mean over the samples, or a sum and a count.
        """
        shards = self._layout.shards
        deal = Deal(self._model, shards.mesh, microbatches, loss)

        def run_pass(index: int) -> None:
            is_last = index + shards.mesh.data.size >= deal.count
            with nullcontext() if is_last else self.no_sync():
                self._native.backward(*deal.compute(index))
            if self._native.is_reproducible():
                self._layout.proxies.sync_buffers()

        before = generator_states() if self._draws is None and deal.count else {}
        with shards.running():
            if self._blocks is not None:
                self._native.run(deal.count, *self._blocks.schedule(deal))
            else:
                self._native.deal(deal.count, run_pass)
        if before:
            self._draws = any(before[x] not in (None, y) for x, y in generator_states().items())
        if self._draws:
            self._native.note_draws()

    @property
    def is_repeating(self) -> bool:
        """Whether `run` is repeating a microbatch as a check. A loss function that keeps totals
        of its own then skips them."""
        return self._native.is_repeating()

    def evaluate(self, microbatches: Microbatches, loss: LossFunction | None = None) -> float:
        """The mean loss of what `run` takes, in evaluation mode and without gradients."""
        shards = self._layout.shards
        deal = Deal(self._model, shards.mesh, microbatches, loss)
        modes = {module: module.training for module in self._model.modules()}
        self._model.eval()
        try:
            with shards.running(), torch.no_grad():
                if self._blocks is not None:
                    return self._native.evaluate(deal.count, *self._blocks.schedule(deal))
                totals = torch.zeros(2, dtype=torch.double, device=self._world.device)
                for total, count in map(deal.compute, deal.own()):
                    totals[0] += total.reshape(()) if count else 0
                    totals[1] += count
                total, items = shards.mesh.data.all_reduce(totals)
                return float(total / items)
        finally:
            for module, was_training in modes.items():
                module.training = was_training

    def get_parameter(self, name: str) -> Tensor:
        """A copy of a whole parameter or buffer, in full precision, on the CPU."""
        self._layout.sync()
        return self._native.get_parameter(name)

    def set_parameter(self, name: str, value: Tensor) -> None:
        """Gives a whole parameter or buffer the value that rank 0 passes."""
        self._layout.sync()
        self._set(name, value)

    def state_dict(self, rank: int | None = None) -> dict[str, Any]:
        """The whole model in full precision, on the CPU, under the model's own keys.

        Every rank calls it. If `rank` is given, the others get an empty dict and keep nothing.
        """
        if rank is not None and rank not in range(self._world.size):
            raise UsageError(f"there is no rank {rank} among {self._world.size}")
        state, names = self._entries()
        wholes = {}
        for name in dict.fromkeys(names.values()):
            whole = self._native.get_parameter(name)
            if rank in (None, self._world.rank):
                wholes[name] = whole
        if not wholes:
            return {}
        state.update({key: wholes[name] for key, name in names.items()})
        return state

    def load_state_dict(
        self, state: Mapping[str, Any], strict: bool = True
    ) -> tuple[list[str], list[str]]:
        """Every rank calls it with the same keys, and takes rank 0's values. A tied weight needs
        only one of its keys. Returns the keys that are missing, and those that are unexpected."""
        own, names = self._entries()
        given = {names[key]: key for key in names if key in state}
        missing = [key for key, name in names.items() if name not in given]
        unexpected = [key for key in state if key not in own]
        if strict and (missing or unexpected):
            raise UsageError(f"the state_dict lacks {missing}, and has too many: {unexpected}")
        if extra := [key for key in own if key in state and key not in names]:
            raise UsageError(f"{extra} are no parameters or buffers: load them before stretto.wrap")
        for key in given.values():
            if state[key].shape != own[key].shape:
                shapes = list(state[key].shape), list(own[key].shape)
                raise UsageError(f"{key!r} has the shape {shapes[0]}, and the model {shapes[1]}")
        for name, key in given.items():
            self._set(name, state[key])
        return missing, unexpected

    def _entries(self) -> tuple[dict[str, Any], dict[str, str]]:
        """The model's own state_dict, and by its keys the names that the engine knows."""
        self._layout.sync()
        state = self._local_state_dict(keep_vars=True)
        named = [*self._model.named_parameters(), *self._model.named_buffers()]
        names = {id(tensor): name for name, tensor in named}
        return state, {key: names[id(each)] for key, each in state.items() if id(each) in names}

    def _set(self, name: str, value: Tensor) -> None:
        shards, value = self._layout.shards, plain(value.detach())
        slot = self._layout.slots_by_name.get(name)
        if slot is not None and value.shape == slot.shape and not shards.mesh.is_split:
            return shards.write(slot.weight, value, must_agree=False)
        shards.are_all_at("engine.set_parameter", name)  # No peer is reading then.
        shards.changes += 1
        return self._native.set_parameter(name, value)

    def _step(self, optimizer: ShardedOptimizer) -> None:
        optimizer.own_steps += 1
        mark_stepped(optimizer.optimizer)
        before = self._last_step
        number = self._layout.optimizers.all.index(optimizer)
        result = self._last_step = StepResult(*self._native.step(number))
        self._layout.shards.forget_gradients_elsewhere()
        self._layout.shards.changes += result.skipped  # A strategy may still have written.
        if not result.skipped or (before and before.step == result.step):
            return
        # fp16 expects such steps while it looks for its scale.
        is_half = any(each.dtype == torch.half for each in self._model.parameters())
        if result.count > 0 and not is_half and self._world.rank == 0:
            text = f"step {result.step} is skipped, since its gradient is not finite"
            warnings.warn(text, RuntimeWarning, stacklevel=1)
