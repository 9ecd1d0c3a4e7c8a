"""A program that starts its own ranks. Arguments: a function here, a start method, and a store."""

import os
import sys

import torch
import torch.distributed as dist

import stretto


def meet(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)


def trains(rank, store):
    meet(rank, store)
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), 1)
    engine = stretto.wrap(model, optimizer)
    model(torch.tensor([-2.0 - 2 * rank])).backward()
    optimizer.step()
    world = stretto.join()
    weight = engine.state_dict()["weight"].item()
    assert not any(name.startswith("STRETTO_GROUP") for name in os.environ)
    os.write(1, f"{world.rank}/{world.size} local {world.local_rank} weight {weight}\n".encode())
    dist.destroy_process_group()


def raises(rank, store):
    meet(rank, store)
    world = stretto.join()
    if rank == 1:
        raise ValueError("no such file")
    world.barrier()


def joins_too_soon(rank, store):
    stretto.join()
    trains(rank, store)


if __name__ == "__main__":
    function, method, store = sys.argv[1:]
    torch.multiprocessing.start_processes(globals()[function], (store,), 2, start_method=method)
