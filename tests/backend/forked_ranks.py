"""Runs a function on ranks that start at once, since their server has imported PyTorch already."""

import multiprocessing
import os
import socket
import sys
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

PATIENCE = 120
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch", "torch._dynamo", "pytest"])


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _rank_main(body, arguments, rank, size, folder, options, variables, answer):
    os.environ.update(variables)
    os.chdir(folder)
    torch.set_num_threads(1)
    try:
        if options is not None:
            usual = {"backend": "stretto", "timeout": timedelta(seconds=PATIENCE)}
            meeting = {"init_method": f"file://{folder}/store", "rank": rank, "world_size": size}
            dist.init_process_group(**(usual | meeting | options))
        answer.send(body(rank, *arguments))
    except BaseException:
        traceback.print_exc()
        sys.exit(1)


def on_ranks(size, folder, body, *arguments, init=(), lost=(), **variables):
    """What `body(rank, *arguments)` returns on each rank that is not to be `lost`.

    `init` has options for init_process_group. If it is None, the body makes that call itself.
    """
    options = None if init is None else dict(init)
    pipes = [CONTEXT.Pipe(duplex=False) for _ in range(size)]
    ranks = [
        CONTEXT.Process(
            target=_rank_main,
            args=(body, arguments, rank, size, folder, options, variables, pipes[rank][1]),
        )
        for rank in range(size)
    ]
    try:
        for process, (_, answer) in zip(ranks, pipes, strict=True):
            process.start()
            answer.close()
        answers = []
        for rank in sorted({*range(size)} - {*lost}):
            assert pipes[rank][0].poll(PATIENCE), f"rank {rank} hangs"
            answers.append(pipes[rank][0].recv())
            ranks[rank].join(PATIENCE)
            assert ranks[rank].exitcode == 0
        return answers
    finally:
        for process in ranks:
            process.kill()
            process.join()
