"""This process's place in a job, and the collectives between its ranks."""

import functools
import os
import sys
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal, Protocol, SupportsFloat

import torch
from torch import Tensor

from _stretto import _native
from _stretto.ending import at_exit, watch_main
from _stretto.torch_internals import has_own_dispatch

from . import _process_group
from ._actors.futures import until_ready
from ._errors import UsageError, choose

if TYPE_CHECKING:
    from ._actors.actor import Actor
    from ._actors.refs import ActorRef

Reduction = Literal["sum", "product", "min", "max", "average", "bit_and", "bit_or", "bit_xor"]
Rows = Sequence[int]


class Pending:
    """The result of a collective that is still running. Leave its tensor alone until then."""

    def __init__(self, native: _native.Pending) -> None:
        self._native = native

    def is_ready(self) -> bool:
        """Whether `wait` would return without waiting for other ranks."""
        return self._native.is_ready()

    def wait(self) -> Tensor:
        """Returns the result, or raises the job's failure."""
        return self._native.wait()

    def __await__(self) -> Generator[Any, None, Tensor]:
        yield from until_ready(self._native)
        return self.wait()


class World:
    """Some ranks of a job, this one among them. `stretto.join()` gives that of all ranks.

    Every rank makes the same collective calls in the same order. Ranks that differ get an error
    that names them. Gradients flow through the calls, and every rank then runs backward.
    """

    def __init__(self, native: _native.World) -> None:
        self._native = native

    @property
    def rank(self) -> int:
        return self._native.rank()

    @property
    def size(self) -> int:
        return self._native.size()

    @property
    def local_rank(self) -> int:
        """This rank's number among the job's ranks on this host."""
        return self._native.local_rank()

    @property
    def device(self) -> torch.device:
        return self._native.device()

    @property
    def restarts(self) -> int:
        """How often this rank has been started again."""
        return self._native.restarts()

    @property
    def independent(self) -> list[int]:
        """The ranks of this World that `--independent` names."""
        return self._native.independent()

    @property
    def peak_gpu_bytes(self) -> int:
        """This rank's most in tensors, plus its most in Stretto's buffers, which PyTorch omits."""
        tensors = torch.cuda.max_memory_allocated(self.device) if self.device.type == "cuda" else 0
        return tensors + self._native.peak_buffer_bytes()

    def __repr__(self) -> str:
        return f"<stretto.World: rank {self.rank} of {self.size}, on {self.device}>"

    def subset(self, ranks: Sequence[int]) -> "World":
        """The World of these ranks, numbered in the order given. Only they call it."""
        return World(self._native.subset(ranks))

    def spawn(
        self, kind: type["Actor"], name: str, /, *arguments: Any, **keywords: Any
    ) -> "ActorRef":
        """Builds an actor from the arguments, and starts it here under an unused name."""
        from ._actors.cell import spawn

        return spawn(kind, name, arguments, keywords)

    def find(self, name: str, rank: int | None = None) -> "ActorRef":
        """The actor of that name on that rank, by default this one. It need not exist yet."""
        from ._actors.refs import ActorRef

        if rank is not None and rank not in range(self.size):
            raise UsageError(f"there is no rank {rank} among {self.size}")
        return ActorRef(self._native.members()[self.rank if rank is None else rank], name)

    def mark_step(self, step: int) -> None:
        """For a program without an engine: fires the faults that `--fault` aims at that step."""
        self._native.mark_step(step)

    def all_reduce(self, tensor: Tensor, reduction: Reduction = "sum") -> Tensor:
        """Combines the ranks' tensors in place, and returns the tensor."""
        with _in_memory(tensor) as own:
            self._native.all_reduce(own, _reduction(reduction))
        return tensor

    def broadcast(self, tensor: Tensor, root: int = 0) -> Tensor:
        """Gives the tensor the values that `root` has, and returns it."""
        with _in_memory(tensor) as own:
            self._native.broadcast(own, root)
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, stacked along a new first dimension."""
        return self._native.all_gather(tensor if type(tensor) is Tensor else tensor.clone())

    def reduce_scatter(self, tensor: Tensor, reduction: Reduction = "sum") -> Tensor:
        """Row `rank` of the combined tensors, whose first dimension is `size`."""
        return self._native.reduce_scatter(tensor, _reduction(reduction))

    def reduce(self, tensor: Tensor, root: int = 0, reduction: Reduction = "sum") -> Tensor:
        """Combines the ranks' tensors in that of `root`, and returns the tensor."""
        self._native.reduce(tensor, root, _reduction(reduction))
        return tensor

    def gather(self, tensor: Tensor, root: int = 0) -> Tensor:
        """As `all_gather` on `root`. The other ranks get a tensor of no rows."""
        return self._native.gather(tensor, root)

    def scatter(self, tensor: Tensor, root: int = 0) -> Tensor:
        """Row `rank` of the tensor that `root` has. Every rank gives one of that shape."""
        return self._native.scatter(tensor, root)

    def all_to_all(self, tensor: Tensor, send_rows: Rows = (), receive_rows: Rows = ()) -> Tensor:
        """Sends the next `send_rows[i]` rows to each rank i, and returns the rows that come back.

        Without counts, the parts are equal.
        """
        return self._native.all_to_all(tensor, send_rows, receive_rows)

    def barrier(self) -> None:
        self._native.barrier()

    # These three fill and return `output`. No gradient can flow through them.

    def all_gather_into(self, output: Tensor, tensor: Tensor) -> Tensor:
        self._native.all_gather_into(output, tensor)
        return output

    def reduce_scatter_into(
        self, output: Tensor, tensor: Tensor, reduction: Reduction = "sum"
    ) -> Tensor:
        self._native.reduce_scatter_into(output, tensor, _reduction(reduction))
        return output

    def all_to_all_into(
        self, output: Tensor, tensor: Tensor, send_rows: Rows = (), receive_rows: Rows = ()
    ) -> Tensor:
        self._native.all_to_all_into(output, tensor, send_rows, receive_rows)
        return output

    def send(self, tensor: Tensor, to: int, tag: int = 0) -> None:
        """Returns once that rank has received the values. Only these two ranks take part."""
        self._native.send(tensor, to, tag)

    def receive(self, tensor: Tensor, source: int | None = None, tag: int = 0) -> int:
        """Fills the tensor, and returns the sender. On the CPU, `source` may be left open."""
        return self._native.receive(tensor, source, tag)

    def all_reduce_async(self, tensor: Tensor, reduction: Reduction = "sum") -> Pending:
        return Pending(self._native.all_reduce_async(tensor, _reduction(reduction)))

    def broadcast_async(self, tensor: Tensor, root: int = 0) -> Pending:
        return Pending(self._native.broadcast_async(tensor, root))

    def all_gather_async(self, tensor: Tensor) -> Pending:
        return Pending(self._native.all_gather_async(tensor))

    def reduce_scatter_async(self, tensor: Tensor, reduction: Reduction = "sum") -> Pending:
        return Pending(self._native.reduce_scatter_async(tensor, _reduction(reduction)))

    def reduce_async(self, tensor: Tensor, root: int = 0, reduction: Reduction = "sum") -> Pending:
        return Pending(self._native.reduce_async(tensor, root, _reduction(reduction)))

    def gather_async(self, tensor: Tensor, root: int = 0) -> Pending:
        return Pending(self._native.gather_async(tensor, root))

    def scatter_async(self, tensor: Tensor, root: int = 0) -> Pending:
        return Pending(self._native.scatter_async(tensor, root))

    def all_to_all_async(
        self, tensor: Tensor, send_rows: Rows = (), receive_rows: Rows = ()
    ) -> Pending:
        return Pending(self._native.all_to_all_async(tensor, send_rows, receive_rows))

    def all_gather_into_async(self, output: Tensor, tensor: Tensor) -> Pending:
        return Pending(self._native.all_gather_into_async(output, tensor))

    def reduce_scatter_into_async(
        self, output: Tensor, tensor: Tensor, reduction: Reduction = "sum"
    ) -> Pending:
        return Pending(
            self._native.reduce_scatter_into_async(output, tensor, _reduction(reduction))
        )

    def all_to_all_into_async(
        self, output: Tensor, tensor: Tensor, send_rows: Rows = (), receive_rows: Rows = ()
    ) -> Pending:
        return Pending(self._native.all_to_all_into_async(output, tensor, send_rows, receive_rows))

    def send_async(self, tensor: Tensor, to: int, tag: int = 0) -> Pending:
        return Pending(self._native.send_async(tensor, to, tag))

    def receive_async(self, tensor: Tensor, source: int, tag: int = 0) -> Pending:
        return Pending(self._native.receive_async(tensor, source, tag))

    def sum_metrics(self, own: Mapping[str, SupportsFloat]) -> dict[str, float]:
        """Named numbers, summed over the ranks. Every rank gives the same names."""
        return self._native.sum_metrics({name: as_number(value) for name, value in own.items()})


def as_number(value: SupportsFloat) -> float:
    return float(value.detach() if isinstance(value, Tensor) else value)


@contextmanager
def _in_memory(tensor: Tensor) -> Iterator[Tensor]:
    """A weight or a gradient of a wrapped model has no memory of its own, and goes by a copy."""
    if not has_own_dispatch(tensor.detach()):
        yield tensor
        return
    own = tensor.detach().clone()
    yield own
    tensor.detach().copy_(own)


def _reduction(word: str) -> _native.Reduction:
    return choose(_native.Reduction, word, "reduction")


class Closable(Protocol):
    def close(self) -> None: ...


class Served(Protocol):
    """What the end of a script needs of an engine. See _shards.py."""

    ranks: World
    changes: int
    copied_at: int | None


_everyone: World | None = None
_engines: weakref.WeakSet[Served] = weakref.WeakSet()
# Those of every engine that there has been, since a peer may still have it.
_data_ranks: dict[tuple[int, ...], _native.World] = {}
# These objects have threads that talk to other ranks, so they are closed before this rank leaves.
close_before_leaving: weakref.WeakSet[Closable] = weakref.WeakSet()
after_leaving: list[Callable[[], None]] = []


def join(device: Literal["auto", "cpu", "cuda"] = "auto") -> World:
    """Joins the job that launched this process, or returns the World if it has already.

    Ranks that the program has started itself, as with `mp.spawn`, are one job if their
    `torch.distributed` process group is live. Otherwise, started by hand, it is a job of one rank.
    The process leaves as it exits, and waits there for the other ranks. If its script has run to
    the end, it serves their engines meanwhile, as in `finish`. If an exception ends it, that leads
    the job's report and reaches every rank.
    """
    global _everyone
    choice = choose(_native.Device, device, "device")
    if _everyone is None:
        with _process_group.as_launcher():
            _everyone = World(_native.World.join(choice))
        at_exit(functools.partial(_leave, _everyone._native, watch_main()))
    elif _everyone.size == 1 and _process_group.size() > 1:
        raise UsageError(
            "this process joined as a job of one rank before its process group was made, and would "
            "train alone: call init_process_group before anything of Stretto's"
        )
    elif device not in ("auto", _everyone.device.type):
        raise UsageError(f"this rank is on {_everyone.device} already: call stretto.join sooner")
    return _everyone


def serve_before_leaving(engine: Served) -> None:
    _engines.add(engine)
    _data_ranks[tuple(engine.ranks._native.members())] = engine.ranks._native


def _serve(follows: bool) -> None:
    copied = [each for each in _engines if each.copied_at == each.changes]
    _native.World.join_to_leave(list(_data_ranks.values()), follows)
    if any(each.copied_at != each.changes for each in copied):
        raise UsageError(
            "this rank copied or saved weights after its last step, and other ranks then took "
            "more steps, which the copy lacks: call engine.finish() before it"
        )


def _leave(
    world: _native.World,
    has_returned: Callable[[], bool],
    failure: bytes | None,
    cause: BaseException | None,
) -> None:
    if failure is not None:
        world.fail(failure, isinstance(cause, UsageError))
    try:
        for each in list(close_before_leaving):
            each.close()
        if failure is None:
            _serve(follows=has_returned())
        world.leave()
        for call in after_leaving:
            call()
    except (Exception, KeyboardInterrupt) as error:
        # An exception here would leave the exit status at 0.
        print(f"stretto: {error or 'interrupted'}", file=sys.stderr, flush=True)
        sys.stdout.flush()
        os._exit(1)


def pool_host_memory() -> None:
    """From now on, large CPU tensors come from a pool on huge pages, which keeps what they free.

    Steps on CPU ranks then fault in no pages. Call it first, before any other thread runs.
    """
    _native.pool_host_memory()
