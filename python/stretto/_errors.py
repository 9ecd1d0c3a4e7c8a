"""What Stretto raises. A message says who, what happened, and what to do."""

from enum import Enum
from typing import SupportsFloat, TypeVar

Choice = TypeVar("Choice", bound=Enum)


class Error(RuntimeError):
    """The base of Stretto's exceptions."""

    __module__ = "stretto"


class UsageError(Error):
    """The call or one of its inputs is wrong."""

    __module__ = "stretto"


class TimeoutError(Error):
    """A wait reached its deadline."""

    __module__ = "stretto"


class PeerError(Error):
    """Another rank failed or can no longer be reached: a consequence, never the first cause."""

    __module__ = "stretto"


_KINDS = {kind.__name__: kind for kind in (Error, UsageError, TimeoutError, PeerError)}
# The core's messages give C++'s names.
_NAMES = {
    "Engine::step with lr 0.001": "optimizer.step",
    "Engine::step": "optimizer.step",
    "Engine::zero_grad": "optimizer.zero_grad",
    "Engine::": "engine.",
    "Checkpointer::": "Checkpointer.",
    "NoGradGuard": "torch.no_grad",
    "add_per_rank a function": "Checkpointer.add a function",
    "blocks_per_stage": "stages",
    "Engine::copy_to": "engine.state_dict",
}
# By a part of the message: what a Python program is likely to have done.
_HINTS = {
    "ranks diverged": "If ranks call different units, choose larger `units`. If they do unequal "
    "work, all must call engine.finish() before anything else that they do together. A rank that "
    "calls the model alone must do so under torch.no_grad()",
    "waiting for the ranks that work": "A rank that uses a gradient or writes a weight waits for "
    "the others to do so, to step or to call engine.finish()",
    "with checksum": "Ranks must write the same values: give their generators the same seed",
}


def translate(kind: str, message: bytes) -> Error:
    """The native module calls this for each error of the core."""
    text = message.decode(errors="replace")
    for name in sorted(_NAMES, key=len, reverse=True):
        text = text.replace(name, _NAMES[name])
    hints = [hint for part, hint in _HINTS.items() if part in text and hint not in text]
    return _KINDS[kind](". ".join([text, *hints]))


def choose(choices: type[Choice], word: str, argument: str) -> Choice:
    if word in choices.__members__:
        return choices[word]
    raise UsageError(f"{argument} is {word!r}, and must be one of {', '.join(choices.__members__)}")


def whole_number(value: SupportsFloat, argument: str) -> int:
    """Of a number, or of a tensor of one element."""
    if not isinstance(value, SupportsFloat) or not float(value).is_integer():
        raise UsageError(f"{argument} is {value!r}, and must be a whole number")
    return value if isinstance(value, int) else int(float(value))
