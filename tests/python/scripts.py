"""Ranks that fail, wait or are interrupted. The first argument names one of these functions."""

import ctypes
import hashlib
import io
import multiprocessing
import os
import resource
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import torch
from ranks.twins import Net, rows
from torch.utils.data import DataLoader

import stretto


def trainer(folder, stop_at=None):
    """Prints a digest of the weights after 3 epochs."""
    world = stretto.join()
    torch.manual_seed(0)
    model = Net(dropout=0.2)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12)
    engine = stretto.wrap(model, optimizer)
    sampler = stretto.Sampler(24, global_batch=6)
    loader = DataLoader(rows(0, 24), batch_sampler=sampler, generator=torch.Generator())
    checkpointer = stretto.Checkpointer(engine, folder)
    checkpointer.add("scheduler", scheduler)
    step = checkpointer.restore()
    print("from", step)
    # A pool ends its workers by SIGTERM, which the checkpointer catches.
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.apply_async(signal.pause)
    while step < 12:
        sampler.set_step(step)
        for batch in loader:
            model(batch).mean().backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            step += 1
            if str(step) == stop_at and world.rank == 1:
                signal.raise_signal(signal.SIGTERM)
            checkpointer.step()
    weights = torch.cat([each.flatten() for each in engine.state_dict().values()])
    print("weights", hashlib.sha256(weights.numpy().tobytes()).hexdigest())


def local_sgd(folder):
    """Each rank has an engine and a checkpointer of its own. Rank 0 is the quicker."""
    world = stretto.join()
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    engine = stretto.wrap(model, optimizer, sharding="ddp", world=world.subset([world.rank]))
    checkpointer = stretto.Checkpointer(engine, f"{folder}/{world.rank}", every_steps=2)
    first = checkpointer.restore()
    assert world.all_gather(torch.tensor(first)).unique().numel() == 1
    print("from", first)
    for step in range(first, 30):
        time.sleep(0.01 * world.rank)
        model(torch.arange(4.0).add(step + 100 * world.rank).sin()).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 9:
            weights = engine.state_dict()
            for value in weights.values():
                world.all_reduce(value.div_(2))
            engine.load_state_dict(weights)
        checkpointer.step()
    print("weights", engine.state_dict()["weight"].numpy().tobytes().hex())


def ensemble(folder):
    world = stretto.join()
    model = torch.nn.Linear(4, 1)
    engine = stretto.wrap(
        model, torch.optim.SGD(model.parameters()), world=world.subset([world.rank])
    )
    checkpointer = stretto.Checkpointer(engine, f"{folder}/{world.rank}")
    print("from", first := checkpointer.restore())
    for _ in range(6):
        checkpointer.step()
        checkpointer.save()
        if first == 0 and not os.path.exists(f"{folder}/once"):
            world.barrier()
    world.barrier()
    Path(folder, "once").touch()


def raises():
    world = stretto.join()
    if world.rank == 1:
        raise ValueError("no such \N{SNOWMAN}")
    try:
        world.barrier()
    except stretto.PeerError as error:
        print("heard:", error)


def writes_differ():
    model = Net()
    stretto.wrap(model)
    model.blocks[1].up.weight.data.fill_(stretto.join().rank)
    model(rows(0)).mean().backward()
    print("went on")


def simply_ends(how):
    """Rank 1 has a step less, and no rank calls finish."""
    world = stretto.join()
    torch.manual_seed(0)
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters())
    stretto.wrap(model, optimizer)
    for step in range(3 - world.rank):
        model(rows(step)).mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    if world.rank == 0 or how == "saves":
        torch.save(model.state_dict(), io.BytesIO())
        print("saved", int(optimizer.state[model.gain]["step"]))
    elif how == "lists":
        model.gain.tolist()
    elif how == "exits":
        sys.exit(3)


def wraps_untouched_weights():
    """As those of a mapped file, they take no memory. Prints the peak, in percent of their size."""
    stretto.wrap(Net())
    model = torch.nn.Sequential(*(torch.nn.Linear(1, 1, bias=False) for _ in range(48)))
    for layer in model:
        layer.weight.data = torch.empty(1024, 1024)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    stretto.wrap(model)
    print("peak", 100 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) // (48 << 12))


def ends_while_awaited(how):
    """Rank 1's script ends, and rank 0 waits for it in a call that no engine makes."""
    world = stretto.join()
    stretto.wrap(Net())
    if world.rank == 0:
        world.receive(torch.zeros(1), 1) if how == "receive" else world.subset([0, 1]).barrier()


def ends_in_two_groups():
    """Rank 0 has nothing to do. Rank 1 waits for rank 2, which needs rank 0 for its step."""
    world = stretto.join()
    engines = {}
    for ranks in [(0, 1), (0, 2)]:
        if world.rank in ranks:
            model = Net()
            optimizer = torch.optim.SGD(model.parameters())
            engines[ranks] = stretto.wrap(model, optimizer, world=world.subset(ranks))
    if world.rank == 1:
        world.receive(torch.zeros(1), 2)
    if world.rank > 0:
        model(rows(0)).mean().backward()
        optimizer.step()
        print("stepped", engines[0, world.rank].last_step.step)
    if world.rank == 2:
        world.send(torch.zeros(1), 1)
    return engines


def interrupted():
    """Rank 0 waits in backward for a rank that never comes. A thread interrupts it there."""
    world = stretto.join()
    model = Net()
    stretto.wrap(model, torch.optim.SGD(model.parameters()))
    loss = model(rows(0)).mean()
    if world.rank == 1:
        signal.pause()
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        loss.backward()
    except KeyboardInterrupt:
        print("interrupted in backward")


def holds_the_gil(pipe):
    """Rank 0 holds the GIL until rank 1 has finished collectives that need its loop's thread."""
    world = stretto.join()
    library = ctypes.PyDLL(None)
    file = os.open(pipe, os.O_RDWR)
    if world.rank == 0:
        # Nothing else keeps these arrays, and freeing one takes the GIL.
        for _ in range(3):
            world.all_reduce_async(torch.from_numpy(np.ones(100_000)))
        Path(f"{pipe}.held").touch()
        library.read(file, ctypes.create_string_buffer(1), 1)
    else:
        while not Path(f"{pipe}.held").exists():
            os.sched_yield()
        print([world.all_reduce(torch.ones(100_000).double())[0].item() for _ in range(3)])
        os.write(file, b"!")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
