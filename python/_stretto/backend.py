"""`init_process_group("stretto")`. PyTorch finds `register` through the package's entry point."""

import functools
import os
from typing import Any

import torch.distributed as dist

from . import _native
from .ending import after_exit_handlers, at_exit, is_child
from .torch_internals import (
    DEFAULT_GROUP_PREFIX,
    group_being_made_on,
    is_store_torchruns,
    tcp_store_under,
)

# The default process group, if it is Stretto's. Its subgroups share its job.
_default: _native.Backend | None = None
_last_server: Any = None


def register() -> None:
    dist.Backend.register_backend("stretto", _create, extended_api=True, devices=["cpu", "cuda"])


def _create(group: Any, _options: object) -> _native.Backend | dist.ProcessGroup:
    """PyTorch's own ProcessGroup calls any other back end "custom", in `name()` and DDP's logs."""
    backend, unnamed = _backend_for(group), group_being_made_on("stretto")
    return backend if unnamed is None else _native.named_group(backend, unnamed)


def _backend_for(group: Any) -> _native.Backend:
    global _default, _last_server
    ranks = group.global_ranks_in_group
    if ranks and _default is not None and _default.is_live():
        return _default.subgroup(ranks, group.group_id, group.timeout)
    _leave_at_exit(os.getpid())
    backend = _native.Backend.join(group.store, group.group_rank, group.group_size, group.timeout)
    if not ranks:
        _default = backend
        # After destroy_process_group, a quick rank may connect for the next init while rank 0's
        # old server is still up. If that stays up, PyTorch uses it again, and nobody is cut off.
        _last_server = tcp_store_under(group.store) if group.group_size > 1 else None
        if _last_server is not None and group.group_rank == 0 and not is_store_torchruns():
            backend.clear_on_leaving(_last_server, DEFAULT_GROUP_PREFIX)
    return backend


@functools.cache
def _leave_at_exit(_process: int) -> None:
    """Most processes leave after the interpreter has ended.

    Other handlers at exit can then still use the groups, and a rank that fails is seen to exit
    before the ranks that it fails. A child of `multiprocessing` may never get that far.
    """
    at_exit(lambda failure, _cause: _native.leave_process_groups(failure, is_child()))
    after_exit_handlers(_native.stop_callbacks)
