"""Two learners publish 25M parameters at every step, and an independent rank pulls each version.

Steps that publish take turns with steps that do not, and it prints the median milliseconds of both.
With `--kills N`, the generator is killed N times at random moments instead, and no step is timed.
"""

import argparse
import os
import random
import signal
import statistics
import threading
import time
import zlib

import torch
from torch import nn

import stretto

WIDTH, LAYERS, TOKENS, TURNS, STEPS_IN_TURN = 2048, 6, 256, 8, 5


def make_model() -> nn.Module:
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(LAYERS))
    )


def digest_of(model: nn.Module) -> list[int]:
    return [zlib.crc32(each.detach().clone().numpy().data) for each in model.parameters()]


class Generator(stretto.Actor):
    def __init__(self, kills: int) -> None:
        self.model, self.weights, self.pulls = make_model(), stretto.Subscriber("policy", 0), 0
        self.is_doomed = self.world.restarts < kills

    def pull(self, version: int) -> None:
        if self.is_doomed:
            threading.Timer(random.random() / 10, os.kill, [os.getpid(), signal.SIGKILL]).start()
        self.weights.pull(self.model, version)
        self.pulls += 1

    def has_survived(self) -> bool:
        return not self.is_doomed

    def account(self) -> tuple[list[int], float]:
        own_bytes = sum(each.nbytes for each in self.model.parameters())
        return digest_of(self.model), self.weights.received_bytes / self.pulls / own_bytes


def learn(world: stretto.World, kills: int) -> None:
    learners, generator, model = world.subset([0, 1]), world.find("generator", 2), make_model()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    engine = stretto.wrap(model, optimizer, world=learners)
    publisher, steps = stretto.Publisher(engine, "policy"), 0

    def step(publishes: bool) -> float:
        nonlocal steps
        start = time.perf_counter()
        model(torch.randn(TOKENS, WIDTH)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        steps += 1
        if publishes:
            publisher.publish(steps)
            if world.rank == 0:
                generator.pull.send(steps)
        return time.perf_counter() - start

    times: dict[bool, list[float]] = {False: [], True: []}
    for turn in range(0 if kills else TURNS):
        # A turn's first step overlaps the last pull of the turn before, or lacks one.
        times[turn % 2 == 1] += [step(turn % 2 == 1) for _ in range(STEPS_IN_TURN + 1)][1:]
    has_survived = generator.has_survived.request()
    while kills:
        step(publishes=True)
        is_over = False
        if has_survived.done():
            try:
                is_over = has_survived.result()
            except stretto.PeerError:
                is_over = False
            has_survived = generator.has_survived.request()
        kills *= not learners.all_reduce(torch.tensor(is_over), "max")

    step(publishes=True)
    assert (engine.last_step.step, world.restarts) == (steps, 0)
    if world.rank == 0:
        digest, received = generator.account.request().result()
        assert digest == digest_of(model), "the generator has other bits"
        print("received", received)
        print("steps", steps)
        for name, publishes in ("silent", False), ("publishing", True):
            print(name, 1e3 * statistics.median(times[publishes] or [0]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=0)
    everyone, wanted = stretto.join("cpu"), parser.parse_args().kills
    if everyone.rank == 2:
        everyone.spawn(Generator, "generator", wanted)
    else:
        learn(everyone, wanted)
