"""Trains a PyTorch model on many ranks, with DDP, ZeRO, FSDP or a pipeline.

    engine = stretto.wrap(model, optimizer, sharding="fsdp")

Start the script with `stretto run -n 4 -- python train.py`, or with torchrun.
"""

from importlib import import_module as _import_module
from types import ModuleType as _ModuleType

from _stretto import backend as _backend
from _stretto._built import VERSION as __version__

from ._actors.actor import Actor, FlatExchange, Strategy
from ._actors.futures import Future
from ._actors.refs import ActorRef
from ._checkpointer import Checkpointer
from ._engine import Engine, StepResult
from ._errors import Error, PeerError, TimeoutError, UsageError
from ._libraries import engine_of
from ._metrics import SummaryWriter, Trace
from ._publishing import Publisher, Subscriber
from ._sampler import Sampler
from ._trainer import wrap_trainer
from ._world import Pending, World, join, pool_host_memory
from ._wrap import wrap

# PyTorch finds the back end by itself only from release 2.14.
_backend.register()

__all__ = [
    "Actor",
    "ActorRef",
    "Checkpointer",
    "Engine",
    "Error",
    "FlatExchange",
    "Future",
    "PeerError",
    "Pending",
    "Publisher",
    "Sampler",
    "StepResult",
    "Strategy",
    "Subscriber",
    "SummaryWriter",
    "TimeoutError",
    "Trace",
    "UsageError",
    "World",
    "__version__",
    "engine_of",
    "join",
    "pool_host_memory",
    "wrap",
    "wrap_trainer",
]


def __getattr__(name: str) -> _ModuleType:
    """An adapter imports its library, so it is imported on first use."""
    if name in ("accelerate", "deepspeed", "fairscale", "lightning", "testing"):
        return _import_module(f".{name}", __name__)
    raise AttributeError(f"module 'stretto' has no attribute {name!r}")
