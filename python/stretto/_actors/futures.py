"""The replies to requests, and how an asyncio loop waits for what Stretto's loop settles."""

import asyncio
import itertools
import pickle
import traceback
import weakref
from collections.abc import Generator
from contextlib import suppress
from typing import Any

from _stretto import _native

from .._errors import Error, TimeoutError


class _Waker:
    """Stretto's loop never takes the GIL, so it wakes an asyncio loop through a descriptor."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._inbox = _native.Inbox()
        self._tokens = itertools.count()
        # The loop holds them, through this reader. Held by _wakers, they would keep it alive.
        self._waiting: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self._inbox.fileno(), self._wake)

    def watch(self, awaited: _native.Reply | _native.Pending) -> asyncio.Future[None]:
        token = next(self._tokens)
        future = self._waiting[token] = asyncio.get_running_loop().create_future()
        self._inbox.watch(awaited, token)
        return future

    def _wake(self) -> None:
        while (delivered := self._inbox.take()) is not None:
            future = self._waiting.pop(delivered.read()[0])
            if not future.cancelled():
                future.set_result(None)


_wakers = weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, weakref.ref[_Waker]]()


def until_ready(awaited: _native.Reply | _native.Pending) -> Generator[Any, None, None]:
    if awaited.is_ready():
        return
    loop = asyncio.get_running_loop()
    waker = _wakers[loop]() if loop in _wakers else None
    if waker is None:
        waker = _Waker(loop)
        _wakers[loop] = weakref.ref(waker)
    yield from waker.watch(awaited)


class RemoteTraceback(Exception):
    """The cause of an exception that an actor raised: where that was."""

    __module__ = "stretto"


def describe(error: BaseException, place: str) -> tuple[bytes, bytes | None]:
    """What the caller gets of a handler's exception: its traceback, and itself if it pickles."""
    text = f"{place} raised:\n{''.join(traceback.format_exception(error)).rstrip()}"
    pickled = None
    with suppress(Exception):
        pickled = pickle.dumps(error) if isinstance(error, Exception) else None
    return text.encode(errors="replace"), pickled


def _rebuild(text: bytes, pickled: bytes | None) -> BaseException:
    words = text.decode(errors="replace")
    error: BaseException = Error(words)
    # Its class may be unknown on this rank, or take other arguments than it keeps.
    with suppress(Exception):
        error = pickle.loads(pickled or b"")
        error.__cause__ = RemoteTraceback(words)
    return error


class Future:
    """The reply to a request. Call `result`, or await it on any asyncio loop."""

    __module__ = "stretto"

    def __init__(self, native: _native.Reply) -> None:
        self._native = native
        self._outcome: tuple[bool, Any] | None = None

    def done(self) -> bool:
        return self._native.is_ready()

    def result(self, timeout: float | None = None) -> Any:
        """Returns the handler's value, or raises its exception, with its traceback as the cause.

        The request's own timeout ends the wait too. After a shorter one here, it may still come.
        """
        if self._outcome is None:
            if not self._native.wait(timeout):
                raise TimeoutError(f"no reply has come in {timeout} s")
            self._outcome = self._native.read()
        has_raised, value = self._outcome
        if has_raised:
            raise _rebuild(*value)
        return value

    def __await__(self) -> Generator[Any, None, Any]:
        yield from until_ready(self._native)
        return self.result()
