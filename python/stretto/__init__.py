"""Trains a PyTorch model on many ranks, with DDP, ZeRO, FSDP or a pipeline.

    engine = stretto.wrap(model, optimizer, sharding="fsdp")

Start the script with `stretto run -n 4 -- python train.py`, or with torchrun.
"""

from _stretto import backend as _backend
from _stretto._built import VERSION as __version__

from ._checkpointer import Checkpointer
from ._engine import Engine, StepResult
from ._errors import Error, PeerError, TimeoutError, UsageError
from ._metrics import SummaryWriter, Trace
from ._sampler import Sampler
from ._world import Pending, World, join, pool_host_memory
from ._wrap import wrap

# PyTorch finds the back end by itself only from release 2.14.
_backend.register()

__all__ = [
    "Checkpointer",
    "Engine",
    "Error",
    "PeerError",
    "Pending",
    "Sampler",
    "StepResult",
    "SummaryWriter",
    "TimeoutError",
    "Trace",
    "UsageError",
    "World",
    "__version__",
    "join",
    "pool_host_memory",
    "wrap",
]
