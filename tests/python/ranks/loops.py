"""Runs one training script twice: in a plain process on whole batches, and wrapped on shares."""

import torch
from torch import nn
from twins import WIDTH, rows, sgd, share

import stretto


class Stack(nn.Module):
    """Each layer is a unit, and the head is in none."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))
        self.head = nn.Linear(WIDTH, 7)

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x).tanh()
        return self.head(x).float().square().mean(1)


class Script:
    """`options` are wrap's, or None for the plain process."""

    def __init__(self, options, make=Stack, optimizer=sgd):
        torch.manual_seed(0)
        self.options = options
        self.model = make()
        self.optimizer = optimizer and optimizer(self.model)
        self.engine = self.wrap(self.model, self.optimizer)
        self.seen = []
        self.batches = 0

    def wrap(self, model, optimizer=None):
        return None if self.options is None else stretto.wrap(model, optimizer, **self.options)

    @property
    def is_first(self):
        return self.engine is None or self.engine.world.rank == 0

    def batch(self):
        self.batches += 1
        return rows(self.batches) if self.engine is None else share(rows(self.batches))

    def backward(self):
        self.model(self.batch()).mean().backward()

    def train(self, steps=2, before_step=lambda: None, after_step=lambda: None):
        for _ in range(steps):
            self.backward()
            before_step()
            self.optimizer.step()
            after_step()
            self.optimizer.zero_grad()

    def note(self, *values):
        self.seen += [torch.as_tensor(each).detach().clone() for each in values]


def compare(run, *, make=Stack, optimizer=sgd, tolerance=1e-5, **options):
    """Both runs must end on the same weights, and must have noted the same values."""
    results = []
    for each in (None, options):
        script = Script(each, make, optimizer)
        run(script)
        weights = {key: value.clone() for key, value in script.model.state_dict().items()}
        results.append((weights, script.seen if stretto.join().rank == 0 else []))
    torch.testing.assert_close(*reversed(results), rtol=tolerance, atol=tolerance)
    return script
