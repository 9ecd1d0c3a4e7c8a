"""A strategy of your own: DiLoCo (Douillard et al., 2023), for islands that a slow link joins.

    stretto run -n 4 --max-restarts 3 -- python diloco.py FOLDER --island 2

Each island trains the model alone with AdamW, sharded over its own ranks. Every few steps the
islands average how far they have moved, and an outer optimizer takes that as its gradient. A rank
exchanges only its own pieces, with the rank that has the same ones in each other island.
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn

import stretto

INNER_LR, OUTER_LR, OUTER_MOMENTUM = 1e-2, 0.7, 0.9


class DiLoCo(stretto.Strategy):
    def __init__(self, peers: stretto.World, every: int) -> None:
        self.peers, self.every = peers, every
        # The checkpointer saves and loads it between steps, when no exchange is under way.
        self.state: dict[str, Tensor] = {}

    async def after_update(self, step: int, weights: dict[str, Tensor]) -> None:
        if step > 0 and step % self.every != 0:
            return
        own = torch.cat(list(weights.values()))
        if step == 0:
            self.state.update(anchor=own, momentum=torch.zeros_like(own))
            return
        self.state.update({key: each.to(own.device) for key, each in self.state.items()})
        anchor, momentum = self.state["anchor"], self.state["momentum"]
        gradient = await self.peers.all_reduce_async(anchor - own, "average")
        # SGD with Nesterov's momentum.
        momentum.mul_(OUTER_MOMENTUM).add_(gradient)
        anchor.sub_(gradient + OUTER_MOMENTUM * momentum, alpha=OUTER_LR)
        sizes = [len(piece) for piece in weights.values()]
        for piece, values in zip(weights.values(), anchor.split(sizes), strict=True):
            piece.copy_(values)


def make_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(1, 48), nn.Tanh(), nn.Linear(48, 48), nn.Tanh(), nn.Linear(48, 1)
    )


def batch_of(step: int, island: int) -> Tensor:
    generator = torch.Generator().manual_seed(1000 * step + island)
    return 6 * torch.rand(32, 1, generator=generator) - 3


def train(world: stretto.World, folder: Path, size: int, steps: int, every: int) -> nn.Module:
    if world.size % size != 0:
        raise stretto.UsageError(f"islands of {size} do not divide {world.size} ranks")
    number, place = divmod(world.rank, size)
    island = world.subset(range(number * size, (number + 1) * size))
    strategy = DiLoCo(peers=world.subset(range(place, world.size, size)), every=every)

    model = make_model()
    optimizer = torch.optim.AdamW(model.parameters(), INNER_LR)
    engine = stretto.wrap(model, optimizer, strategy=strategy, world=island)
    # The islands' checkpointers go on from a step that they all have.
    checkpointer = stretto.Checkpointer(engine, folder / f"island-{number}", every_steps=every)
    checkpointer.add("outer", strategy.state, per_rank=True)

    for step in range(checkpointer.restore(), steps):
        x = batch_of(step, number).tensor_split(size)[place].to(world.device)
        engine.backward((model(x) - x.sin()).square().sum(), len(x))
        optimizer.step()
        optimizer.zero_grad()
        if world.rank == 0 and (step + 1) % every == 0:
            print(f"step {step + 1}: loss {engine.last_step.loss:.6f}")
        checkpointer.step()
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the checkpoints, and model.pt")
    parser.add_argument("--island", type=int, default=1, help="the ranks of each island")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--every", type=int, default=10, help="the steps between two exchanges")
    flags = parser.parse_args()
    everyone = stretto.join()
    trained = train(everyone, flags.folder, flags.island, flags.steps, flags.every)
    if everyone.rank == 0:
        torch.save(trained.state_dict(), flags.folder / "model.pt")
