"""The classes that users derive from."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from torch import Tensor

from _stretto import _native

from .._errors import UsageError
from .._world import World, join
from .futures import Future
from .refs import ActorRef

if TYPE_CHECKING:
    from .cell import Cell

T = TypeVar("T")
current_sender: ContextVar[int] = ContextVar("sender")


class _provided(Generic[T]):
    """A property that a subclass may assign over, since its name is a common one."""

    def __init__(self, get: Callable[[Any], T]) -> None:
        self._get = get
        self.__doc__ = get.__doc__

    def __get__(self, instance: object, _owner: object = None) -> T:
        return self if instance is None else self._get(instance)  # type: ignore[return-value]


class Actor:
    """An object whose public methods are messages. `world.spawn` starts one.

    All its code runs on one thread of its own, so its state needs no lock. Handlers start in the
    order in which messages arrive. One that is `async` lets the next start when it first awaits.
    The methods here work from `on_start` on, and the four that begin with `on_` may be `async`.
    """

    __module__ = "stretto"
    _stretto_cell: "Cell | None" = None

    def on_start(self) -> Awaitable[None] | None:
        """It has returned before the first message is handled."""

    def on_stop(self) -> Awaitable[None] | None:
        """The last call of an orderly stop, after the children's. A failure skips it."""

    def on_failure(self, child: str, error: BaseException) -> Awaitable[bool] | bool:
        """A child has failed. Return True if that is dealt with; if it is spawned again here, it
        keeps its mailbox. Otherwise this actor fails too, and at the top the rank does."""
        return False

    def on_peer_lost(self, rank: int, reason: str) -> Awaitable[None] | None:
        """Comes after the last message from that rank's process, and before any from the next."""

    @_provided
    def world(self) -> World:
        """All ranks. An actor's collectives meet those of the actors of the same name."""
        return join()

    @_provided
    def ref(self) -> ActorRef:
        return _cell_of(self).ref

    @_provided
    def sender(self) -> int:
        """The rank that sent the message being handled."""
        if (rank := current_sender.get(None)) is None:
            raise UsageError("only the handler of a message has a sender")
        return rank

    def spawn(
        self, kind: type["Actor"], name: str, /, *arguments: Any, **keywords: Any
    ) -> ActorRef:
        """Starts a child that this actor supervises, and that stops when this one does."""
        from .cell import spawn

        return spawn(kind, name, arguments, keywords, parent=_cell_of(self))

    def after(
        self, seconds: float, call: Callable[..., object], /, *arguments: Any
    ) -> asyncio.Task[Any]:
        """Calls it once, unless `cancel()` of the result comes first."""
        return _cell_of(self).after(seconds, call, arguments)

    def supervise(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Runs it in the background, until the actor stops. If it raises, the actor fails."""
        return _cell_of(self).supervise(work)

    def stop(self) -> None:
        """Stops once the messages now in the mailbox have been handled. It is a message too."""
        _cell_of(self).stop()


def _cell_of(actor: Actor) -> "Cell":
    if actor._stretto_cell is None:
        raise UsageError("an actor has not started yet in its constructor: use on_start()")
    return actor._stretto_cell


class FlatMember(NamedTuple):
    name: str
    offset: int
    shape: list[int]


@dataclass
class FlatExchange:
    """One flat parameter: those of a unit, end to end and padded with zeros. The ranks of a shard
    group each own an equal range of it. The tensors are lent until the method has returned."""

    __module__ = "stretto"

    step: int
    name: str
    """The same in every step."""
    parameters: list[FlatMember]
    whole: Tensor
    shard: Tensor
    """The range that this rank owns, which begins at `offset`. Under ddp that is all."""
    offset: int
    ranks: World
    _built_in: Callable[[], _native.Reply] = field(repr=False)

    def __setattr__(self, name: str, value: object) -> None:
        # `exchange.shard += x` assigns the same tensor.
        if vars(self).setdefault(name, value) is not value:
            raise UsageError(f"the engine would not see a new {name}: write into it, as with copy_")


class Strategy(Actor):
    """How an engine's ranks exchange gradients and weights. Give `wrap` an instance as `strategy`.

    What it does not override is done as in the built-in modes. The engine asks for one exchange at
    a time, in the same order on every data rank, and computes meanwhile.
    """

    __module__ = "stretto"

    async def reduce_gradient(self, exchange: FlatExchange) -> None:
        """`whole` has what this rank's backward passes have added since the last exchange. `shard`
        starts as zeros, and must become its range of the sum over `ranks`, which are all data
        ranks. Ranks that own the same range must end with the same values."""
        await Future(exchange._built_in())

    async def gather_weights(self, exchange: FlatExchange) -> None:
        """`whole` must become the `shard`s of `ranks`, which are the shard group."""
        await Future(exchange._built_in())

    async def after_update(self, step: int, weights: dict[str, Tensor]) -> None:
        """The optimizers have taken a step, or skipped it. Step 0 has the weights before the
        first. `weights` has this rank's piece of each trainable parameter's master weights,
        flattened, to change in place."""
