"""GRPO (Shao et al., 2024), in which sharded learners feed generators that may die.

    stretto run -n 4 --independent 2,3 --fault kill:rank=2,actor=generator,message=20 \\
        -- python grpo.py

The independent ranks are the generators. A small GPT-2 learns to count on from its prompt.
"""

import argparse
import itertools

import torch
from torch import Tensor, nn
from transformers import GPT2Config, GPT2LMHeadModel

import stretto

DIGITS, LENGTH, PROMPTS, GROUP, CLIP = 10, 4, 8, 8, 0.2


def make_policy() -> nn.Module:
    config = GPT2Config(vocab_size=DIGITS, n_positions=8, n_embd=32, n_layer=2, n_head=2)
    config.bos_token_id = config.eos_token_id = None
    torch.manual_seed(0)
    policy: nn.Module = GPT2LMHeadModel(config)
    return policy.eval()  # With dropout, the two sides would disagree.


def log_probabilities(policy: nn.Module, tokens: Tensor) -> Tensor:
    logits: Tensor = policy(tokens[:, :-1], use_cache=False).logits
    return logits.log_softmax(-1).gather(-1, tokens[:, 1:, None]).squeeze(-1)


class Generator(stretto.Actor):
    def __init__(self, learner: int) -> None:
        self.policy = make_policy().to(self.world.device)
        self.weights = stretto.Subscriber("policy", learner)

    @torch.no_grad()
    def sample(self, prompts: Tensor, version: int, seed: int) -> tuple[Tensor, Tensor]:
        self.weights.pull(self.policy, at_least=version)
        torch.manual_seed(seed)
        tokens = prompts.repeat_interleave(GROUP)[:, None].to(self.world.device)
        for _ in range(LENGTH):
            chances = self.policy(tokens, use_cache=False).logits[:, -1].softmax(-1)
            tokens = torch.cat([tokens, chances.multinomial(1)], 1)
        return tokens, log_probabilities(self.policy, tokens)


def learn(world: stretto.World, learners: stretto.World, steps: int) -> None:
    policy = make_policy()
    optimizer = torch.optim.AdamW(policy.parameters(), 3e-3)
    engine = stretto.wrap(policy, optimizer, clip=1.0, world=learners)
    publisher = stretto.Publisher(engine, "policy")
    generators = [world.find("generator", rank) for rank in world.independent]
    turns = itertools.count(learners.rank)
    torch.manual_seed(1 + learners.rank)

    def ask(version: int) -> stretto.Future:
        generator = generators[next(turns) % len(generators)]
        prompts, seed = torch.randint(DIGITS, [PROMPTS]), int(torch.randint(1 << 31, []))
        return generator.sample.request(prompts, version, seed, timeout=300)

    publisher.publish(0)
    samples = ask(0)
    for step in range(1, steps + 1):
        while True:
            try:
                tokens, before = (each.to(world.device) for each in samples.result())
                break
            except stretto.PeerError:  # Its successor, or another generator, takes over.
                samples = ask(step - 1)
        if step < steps:
            samples = ask(step - 1)  # The generators work while this step does.

        rewards = (tokens.diff() % DIGITS == 1).float().mean(1).view(PROMPTS, GROUP)
        advantages = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-4)
        ratios, gains = (log_probabilities(policy, tokens) - before).exp(), advantages.view(-1, 1)
        objective = torch.minimum(ratios * gains, ratios.clamp(1 - CLIP, 1 + CLIP) * gains)
        engine.backward(-objective.sum(), objective.numel())
        optimizer.step()
        optimizer.zero_grad()
        publisher.publish(step)
        reward = learners.all_reduce(rewards.mean(), "average")
        if learners.rank == 0:
            print(f"step {step}: reward {reward:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    everyone = stretto.join()
    ranks = [rank for rank in range(everyone.size) if rank not in everyone.independent]
    if not everyone.independent or not ranks:
        raise stretto.UsageError("name some ranks, but not all, as generators with --independent")
    if everyone.rank in ranks:
        learn(everyone, everyone.subset(ranks), parser.parse_args().steps)
    else:
        # A rank whose script has ended serves messages until the others have ended too.
        everyone.spawn(Generator, "generator", ranks[0])
