"""The way to reach an actor, on this rank or another."""

from typing import Any

from _stretto import _native

from .._errors import UsageError
from .._world import join
from .futures import Future


class Method:
    """One of an actor's messages. Its arguments are copied as it is sent, and tensors arrive on the
    CPU. While the actor's mailbox is full, sending waits."""

    def __init__(self, port: _native.Port, name: str) -> None:
        self._port = port
        self._name = name

    def send(self, /, *arguments: Any, **keywords: Any) -> None:
        """Waits for no answer. An exception in the handler ends the actor."""
        self._port.send(self._name, arguments, keywords)

    def request(self, /, *arguments: Any, timeout: float | None = None, **keywords: Any) -> Future:
        """The future fails after `timeout` seconds, which by default is the job's stall timeout. An
        exception in the handler fails only this request."""
        return Future(self._port.request(self._name, arguments, keywords, timeout))

    def __call__(self, *_arguments: object, **_keywords: object) -> None:
        raise UsageError(f"write {self._name}.send(...), or {self._name}.request(...) for a reply")


class ActorRef:
    """Each attribute is a message, as in `ref.add.send(x)`. Any thread may use it, and its messages
    arrive in the order sent. It can itself be sent in a message."""

    __module__ = "stretto"

    def __init__(self, rank: int, name: str) -> None:
        """`rank` is one of the whole job."""
        self._address = rank, name
        self._port = _native.Port(join()._native, rank, name)

    def __getattr__(self, name: str) -> Method:
        if name.startswith("_"):
            raise AttributeError(f"{name!r} is no message: those are an actor's public methods")
        method = vars(self)[name] = Method(self._port, name)
        return method

    def __reduce__(self) -> tuple[type["ActorRef"], tuple[int, str]]:
        return ActorRef, self._address

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ActorRef) and self._address == other._address

    def __hash__(self) -> int:
        return hash(self._address)

    def __repr__(self) -> str:
        return "<stretto.ActorRef: {1!r} on rank {0}>".format(*self._address)
