"""Times requests to a Python actor in another process: `python -m peers.actors CONTESTANT`.

It prints the median microseconds of a round trip with a number, and with a tensor of 64 MiB.
"""

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

Call = Callable[[Any], Any]


def last_of(value: Any) -> float:
    return float(value if isinstance(value, int) else value[-1])


def report(call: Call, large: Any) -> None:
    for name, value, count in ("round-trip", 1, 3000), ("64MiB", large, 20):
        times = []
        for _ in range(count):
            start = time.perf_counter()
            assert call(value) == 1
            times.append(time.perf_counter() - start)
        print(name, 1e6 * statistics.median(times[count // 4 :]), flush=True)


def on_stretto(tensor: torch.Tensor) -> None:
    import stretto

    class Reader(stretto.Actor):
        def read(self, value: Any) -> float:
            return last_of(value)

    world = stretto.join("cpu")
    if world.rank == 1:
        world.spawn(Reader, "reader")
    else:
        reader = world.find("reader", rank=1)
        report(lambda value: reader.read.request(value).result(), tensor)


def on_ray(large: Any) -> None:
    import ray

    class Reader:
        def read(self, value: Any) -> float:
            return last_of(value)

    ray.init(include_dashboard=False, _node_ip_address="127.0.0.1")
    reader = ray.remote(Reader).remote()
    report(lambda value: ray.get(reader.read.remote(value)), large)
    ray.shutdown()


def on_monarch(tensor: torch.Tensor) -> None:
    from monarch.actor import Actor, endpoint, this_host

    class Reader(Actor):  # type: ignore[misc]
        @endpoint  # type: ignore[untyped-decorator]
        def read(self, value: Any) -> float:
            return last_of(value)

    processes = this_host().spawn_procs({"cpus": 1})
    reader = processes.spawn("reader", Reader)
    report(lambda value: reader.read.call_one(value).get(), tensor)
    processes.stop().get()


if __name__ == "__main__":
    contestants: dict[str, Callable[[torch.Tensor], None]] = {
        "stretto": on_stretto,
        "ray": on_ray,
        "ray-numpy": lambda tensor: on_ray(tensor.numpy()),
        "monarch": on_monarch,
    }
    contestants[sys.argv[1]](torch.ones(16 << 20))
