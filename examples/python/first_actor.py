"""The least that an actor needs: `stretto run -n 2 -- python first_actor.py`."""

import torch

import stretto


class Total(stretto.Actor):
    def __init__(self, start: float) -> None:
        self.total = start

    def add(self, values: torch.Tensor) -> float:
        self.total += float(values.sum())
        return self.total


world = stretto.join()
if world.rank == 0:
    world.spawn(Total, "total", 0.0)
total = world.find("total", rank=0)
total.add.send(torch.ones(3))
print(total.add.request(torch.ones(3), timeout=60).result())  # Or await it.
