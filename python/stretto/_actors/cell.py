"""One name on this rank: its thread, its asyncio loop, and the actor that has the name.

The native half (python/native/python_actor.hpp) puts messages into the inbox. Each is finished
exactly once, which answers a request and returns the sender's credit. A cell outlasts a failed
actor until the parent has had its say, so that one which is spawned again keeps the mailbox.
"""

import asyncio
import contextvars
import difflib
import inspect
import itertools
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterator
from concurrent import futures
from typing import Any, TypeVar

import torch

from _stretto import _native

from .._errors import Error, UsageError
from .._world import World, after_leaving, join
from .actor import Actor, FlatExchange, FlatMember, Strategy, current_sender
from .futures import describe
from .refs import ActorRef

T = TypeVar("T")
_EXCHANGES = ("reduce_gradient", "gather_weights", "after_update")
_HOOKS = ("on_start", "on_stop", "on_failure", "on_peer_lost")
_cells: dict[str, "Cell"] = {}
_numbers: defaultdict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))


def spawn(
    kind: type[Actor],
    name: str,
    arguments: tuple[Any, ...],
    keywords: dict[str, Any],
    parent: "Cell | None" = None,
) -> ActorRef:
    if not (isinstance(kind, type) and issubclass(kind, Actor)):
        raise UsageError(f"spawn takes a subclass of stretto.Actor, not {kind!r}")
    if not isinstance(name, str) or name.startswith("stretto."):
        raise UsageError(
            f"{name!r} cannot name an actor: give a str that does not begin 'stretto.'"
        )
    actor = kind(*arguments, **keywords)
    old = _cells.get(name)
    if old is not None and old.awaits_successor and old.parent is parent:
        old.successor = actor
        return old.ref
    if old is not None and old.is_stopping and old.thread is not threading.current_thread():
        old.thread.join()
    return Cell(name, actor, parent).ref


def start_strategy(strategy: Strategy) -> "Cell":
    """Its name is that of its class, with a number from the second on."""
    if not isinstance(strategy, Strategy) or strategy._stretto_cell is not None:
        raise UsageError("strategy takes an instance of stretto.Strategy that no engine has yet")
    kind = type(strategy).__name__
    for own in set(dir(type(strategy))) - set(dir(Strategy)):
        for near in difflib.get_close_matches(own, _EXCHANGES, n=1, cutoff=0.9):
            if not own.startswith("_") and getattr(type(strategy), near) is getattr(Strategy, near):
                raise UsageError(f"{kind} has a method {own!r}: did you mean {near!r}?")
    # The name pairs it with its peers, so it must not depend on when an earlier one was collected.
    names = (kind if number == 1 else f"{kind} {number}" for number in _numbers[kind])
    return Cell(next(name for name in names if name not in _cells), strategy, None)


class _Weights(dict[str, torch.Tensor]):
    """The tensors are the engine's own, so an assignment copies."""

    def __setitem__(self, name: str, value: torch.Tensor) -> None:
        self[name].copy_(value)


def _cause(actor: str, error: BaseException) -> bytes:
    text = f"actor {actor!r} failed: {traceback.format_exception_only(error)[-1].strip()}"
    return text.encode(errors="replace")


async def _outcome(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


class _Threads(futures.ThreadPoolExecutor):
    """For asyncio.to_thread. The usual pool takes no work once the script has ended, and a rank
    serves messages after that."""

    def __init__(self, prepare: Callable[[], None]) -> None:
        super().__init__()
        self._prepare = prepare
        self._turns = threading.Semaphore(32)

    def submit(
        self, call: Callable[..., T], /, *arguments: Any, **keywords: Any
    ) -> futures.Future[T]:
        future: futures.Future[T] = futures.Future()

        def run() -> None:
            try:
                self._prepare()
                if future.set_running_or_notify_cancel():
                    future.set_result(call(*arguments, **keywords))
            except BaseException as error:
                future.set_exception(error)
            finally:
                self._turns.release()

        self._turns.acquire()
        threading.Thread(target=run, daemon=False).start()
        return future


class Cell:
    def __init__(self, name: str, actor: Actor, parent: "Cell | None") -> None:
        self._world = join()._native
        overrides = [
            isinstance(actor, Strategy) and getattr(type(actor), x) is not getattr(Strategy, x)
            for x in _EXCHANGES
        ]
        self._inbox = _native.spawn(self._world, name, *overrides)
        self.name, self.parent = name, parent
        self.ref = ActorRef(self._world.rank(), name)
        # Its parent's on_failure is running, and may set `successor`.
        self.awaits_successor = False
        self.successor: Actor | None = None
        self.is_stopping = False
        # None once it has failed or stopped.
        self._actor: Actor | None = None
        self._children: list[Cell] = []
        # Each with whether a stop waits for it.
        self._tasks: dict[asyncio.Task[Any], bool] = {}
        self._transition: asyncio.Task[None] | None = None
        self._ended: futures.Future[None] = futures.Future()
        self._loop = asyncio.SelectorEventLoop()
        self.thread = threading.Thread(target=self._run, args=[actor], name=name, daemon=True)
        actor._stretto_cell = _cells[name] = self
        if parent is not None:
            parent._children = [*(x for x in parent._children if not x._ended.done()), self]
        self.thread.start()

    def _prepare_thread(self) -> None:
        _native.dedicate_thread(self._world, self.name)

    def _run(self, actor: Actor) -> None:
        self._prepare_thread()
        torch.set_grad_enabled(not isinstance(actor, Strategy))
        asyncio.set_event_loop(self._loop)
        self._loop.set_default_executor(_Threads(self._prepare_thread))
        self._pause_for(self._start(actor))
        del actor
        try:
            self._loop.run_forever()
            # These are the user's own tasks, and those of an actor whose rank has failed.
            if left := asyncio.all_tasks(self._loop):
                for task in left:
                    task.cancel()
                self._loop.run_until_complete(asyncio.wait(left, timeout=1))
        finally:
            if _cells.get(self.name) is self:
                del _cells[self.name]
            self._ended.set_result(None)
            self._loop.close()

    # What an Actor calls.

    def supervise(self, work: Coroutine[Any, Any, T], is_awaited: bool = False) -> asyncio.Task[T]:
        if threading.current_thread() is not self.thread:
            work.close()
            raise UsageError(f"only the thread of actor {self.name!r} can start its tasks")
        task = self._loop.create_task(work)
        self._tasks[task] = is_awaited
        task.add_done_callback(self._on_task_done)
        return task

    def after(
        self, seconds: float, call: Callable[..., object], arguments: tuple[Any, ...]
    ) -> asyncio.Task[Any]:
        async def timer() -> None:
            await asyncio.sleep(seconds)
            await _outcome(call(*arguments))

        return self.supervise(timer())

    def stop(self) -> None:
        self.is_stopping = True
        _native.stop_actor(self._world, self.name)

    # Messages. One is taken in each turn of the loop, so that a task starts before the next.

    def _take(self) -> None:
        delivered = self._inbox.take()
        if delivered is None:
            return
        if delivered.kind == "closed":
            self._loop.stop()
        elif delivered.kind == "stop":
            self._pause_for(self._stop(delivered))
        elif self._actor is None:
            self._refuse(delivered)
        else:
            contextvars.copy_context().run(self._handle, self._actor, delivered)

    def _handle(self, actor: Actor, delivered: _native.Delivered) -> None:
        try:
            value = self._call(actor, delivered)
            if not inspect.isawaitable(value):
                return delivered.finish(value, None)
        except BaseException as error:
            return self._on_raised(delivered, error)
        # A stop cancels the requests, whose callers hear of it, and waits for the rest.
        task = self.supervise(self._await_handler(delivered, value), not delivered.is_request)
        task.add_done_callback(lambda _: self._refuse(delivered) if task.cancelled() else None)

    async def _await_handler(self, delivered: _native.Delivered, value: Any) -> None:
        try:
            delivered.finish(await value, None)
        except asyncio.CancelledError as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            failure = Error("its handler awaited something that had been cancelled")
            failure.__cause__ = error
            self._on_raised(delivered, failure)
        except BaseException as error:
            self._on_raised(delivered, error)

    def _call(self, actor: Actor, delivered: _native.Delivered) -> Any:
        kind, values = delivered.kind, delivered.read()
        if kind == "message":
            sender, method, arguments, keywords = values
            if keywords is None:
                arguments, keywords = arguments
            current_sender.set(sender)
            return self._handler(actor, method)(*arguments, **keywords)
        if kind == "peer_lost":
            return actor.on_peer_lost(values[0], values[1].decode(errors="replace"))
        if kind == "after_update":
            return getattr(actor, kind)(values[0], _Weights(values[1]))
        step, name, members, whole, shard, offset, ranks, built_in = values
        parameters = [FlatMember(*each) for each in members]
        exchange = FlatExchange(
            step, name, parameters, whole, shard, offset, World(ranks), built_in
        )
        return getattr(actor, kind)(exchange)

    def _handler(self, actor: Actor, method: str) -> Callable[..., Any]:
        def is_message(name: str) -> bool:
            own = getattr(type(actor), name, None)
            is_inherited = name != "stop" and own is getattr(Actor, name, None)
            return callable(own) and not (name.startswith("_") or name in _HOOKS or is_inherited)

        if is_message(method):
            return getattr(actor, method)  # type: ignore[no-any-return]
        known = list(filter(is_message, dir(type(actor))))
        near = difflib.get_close_matches(method, known, n=1)
        hint = f"did you mean {near[0]!r}?" if near else f"it has {', '.join(known)}"
        raise UsageError(f"actor {self.name!r} has no message {method!r}; {hint}")

    def _place(self) -> str:
        return f"actor {self.name!r} on rank {self._world.rank()}"

    def _on_raised(self, delivered: _native.Delivered, error: BaseException) -> None:
        if delivered.kind in _EXCHANGES:
            delivered.finish(None, _cause(self.name, error))
        else:
            text, pickled = describe(error, self._place())
            delivered.finish(pickled, text)
        if not delivered.is_request:
            self._fail(error)

    def _refuse(self, delivered: _native.Delivered) -> None:
        delivered.finish(None, f"{self._place()} has stopped".encode())

    # Starting, failing and stopping. No message is taken meanwhile.

    def _pause_for(self, work: Coroutine[Any, Any, None]) -> None:
        async def run(earlier: asyncio.Task[None] | None) -> None:
            if earlier is not None:
                await earlier
            await work
            if self._transition is asyncio.current_task():
                self._transition = None
                self._loop.add_reader(self._inbox.fileno(), self._take)

        self._loop.remove_reader(self._inbox.fileno())
        self._transition = self._loop.create_task(
            run(self._transition), context=contextvars.Context()
        )

    async def _start(self, actor: Actor) -> None:
        self._actor, actor._stretto_cell = actor, self
        await self._run_hook(actor.on_start)

    async def _run_hook(self, hook: Callable[[], object]) -> None:
        async def run() -> None:
            await _outcome(hook())

        await asyncio.wait([self.supervise(run())])

    def _on_task_done(self, task: asyncio.Task[Any]) -> None:
        del self._tasks[task]
        if not task.cancelled() and (error := task.exception()) is not None:
            self._fail(error)

    def _fail(self, error: BaseException, origin: str | None = None) -> None:
        if self._actor is None:
            return
        self._drop_actor()
        self._pause_for(self._escalate(error, origin or self.name))

    def _drop_actor(self) -> None:
        self._actor = None
        for task in self._tasks:
            task.cancel()

    async def _end_children(self, is_orderly: bool) -> None:
        while self._children:
            child = self._children.pop()
            if child._ended.done():
                continue
            if not is_orderly:
                child._call_soon(child._drop_actor)
            child.stop()
            await asyncio.shield(asyncio.wrap_future(child._ended))

    def _call_soon(self, call: Callable[[], object]) -> bool:
        """From another thread. False if the cell has ended."""
        try:
            self._loop.call_soon_threadsafe(call)
        except RuntimeError:
            return False
        return True

    async def _escalate(self, error: BaseException, origin: str) -> None:
        await self._end_children(is_orderly=False)
        parent = self.parent
        if parent is None:
            text = "".join(traceback.format_exception(error))
            print(f"In actor {origin!r}: {text}", end="", file=sys.stderr, flush=True)
            return _native.fail_actors(self._world, _cause(origin, error))
        judged: futures.Future[None] = futures.Future()
        self.awaits_successor = True
        if parent._call_soon(lambda: parent._judge(self.name, error, origin, judged)):
            await asyncio.wrap_future(judged)
        self.awaits_successor = False
        successor, self.successor = self.successor, None
        if successor is None or self.is_stopping:
            return self.stop()
        await self._start(successor)

    def _judge(
        self, child: str, error: BaseException, origin: str, judged: futures.Future[None]
    ) -> None:
        async def ask(actor: Actor) -> None:
            if not await _outcome(actor.on_failure(child, error)):
                self._fail(error, origin)

        if self._actor is None:
            return judged.set_result(None)
        task = self.supervise(ask(self._actor), is_awaited=True)
        task.add_done_callback(lambda _: None if judged.cancelled() else judged.set_result(None))

    async def _stop(self, delivered: _native.Delivered) -> None:
        self.is_stopping = True
        while awaited := [task for task, is_awaited in self._tasks.items() if is_awaited]:
            await asyncio.wait(awaited)
        await self._end_children(is_orderly=self._actor is not None)
        if self._actor is not None:
            await self._run_hook(self._actor.on_stop)
        self._drop_actor()
        # A failure meanwhile has queued its report, which must come before the rank's end.
        self._pause_for(_call_later(lambda: delivered.finish(None, None)))


async def _call_later(call: Callable[[], None]) -> None:
    call()


def _join_threads() -> None:
    """A thread that is still in PyTorch as the interpreter ends would abort the process."""
    for cell in list(_cells.values()):
        cell.thread.join(timeout=1)


after_leaving.append(_join_threads)
