"""One rank of the back end that is named, timed as bench/native/timing.hpp times the others."""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import distributed

SIZES = [("8B", 8, 500), ("1MiB", 2**20, 50), ("64MiB", 2**26, 3)]


def median_microseconds(call: Callable[[], object], calls: int) -> float:
    times = []
    for _ in range(1 + calls // 10 + calls):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times[-calls:])


def main() -> None:
    distributed.init_process_group(sys.argv[1])
    for size, byte_count, calls in SIZES:
        whole = torch.zeros(byte_count // 4)
        shard = torch.zeros(len(whole) // distributed.get_world_size())
        operations: dict[str, Callable[[], object]] = {}
        operations["all-reduce"] = partial(distributed.all_reduce, whole)
        if size != "8B":
            operations["all-gather"] = partial(distributed.all_gather_into_tensor, whole, shard)
            operations["reduce-scatter"] = partial(distributed.reduce_scatter_tensor, shard, whole)
        for name, call in operations.items():
            figure = median_microseconds(call, calls)
            if distributed.get_rank() == 0:
                print(f"{name}-{size} {figure}", flush=True)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
