"""Ranks that the program has started itself, as `mp.spawn` does, and tied into a process group.

No launcher's variables describe such a job, so the group does. Its store carries only names, since
anyone may read that. The job's secret is shared as under any other launcher.
"""

import contextlib
import multiprocessing
import os
import socket
import uuid
from collections.abc import Iterator
from pathlib import Path

import torch.distributed as dist

from _stretto import _native
from _stretto.torch_internals import default_store, tcp_store_under

from ._errors import TimeoutError


def size() -> int:
    """That of the live process group, or 1."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def _describe() -> dict[str, str]:
    """What a launcher of the group would have set, or nothing if a real launcher counts."""
    launched_rank, launched_ranks = _native.launched_as()
    is_spawned = multiprocessing.parent_process() is not None
    ranks = size()
    # A smaller group is a part of the launcher's job, unless one rank of that has spawned it.
    if ranks == 1 or (ranks < launched_ranks and not is_spawned):
        return {}
    rank = dist.get_rank()
    store = default_store()
    keys = [f"stretto/{each}" for each in range(ranks)]
    machine = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    store.set(keys[rank], f"{uuid.uuid4()} {launched_rank} {machine}/{socket.gethostname()}")
    if ranks == launched_ranks and not is_spawned:
        return {}
    try:
        store.wait(keys, _native.stall_timeout())
    except RuntimeError as error:
        raise TimeoutError(
            f"rank {rank} waited in vain for the others of its process group: every one of them "
            f"must call stretto.join or stretto.wrap ({error})"
        ) from None
    entries = (entry.split(maxsplit=2) for entry in store.multi_get(keys))
    names, places, hosts = zip(*entries, strict=True)
    if ranks == launched_ranks == len(set(places)):
        return {}
    variables = {
        "STRETTO_GROUP_RANK": str(rank),
        "STRETTO_GROUP_SIZE": str(ranks),
        "STRETTO_GROUP_LOCAL_RANK": str(hosts[:rank].count(hosts[rank])),
        "STRETTO_GROUP_LOCAL_SIZE": str(hosts.count(hosts[rank])),
        "STRETTO_GROUP_NAME": names[0].decode(),
    }
    if (store := tcp_store_under(store)) is not None:
        variables["MASTER_ADDR"] = store.host
    return variables


@contextlib.contextmanager
def as_launcher() -> Iterator[None]:
    """Meanwhile, joining goes by the process group, if that defines the job."""
    variables = _describe()
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)
