"""A loader that goes on in the middle of a pass gives the batches of an unbroken one."""

import pickle
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from stretto._replay import RandomState, Replayed

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")


def noisy(index):
    return torch.tensor([index, random.random(), np.random.rand(), torch.rand(())])


class Rows:
    def __init__(self):
        self.loaded = 0

    def __len__(self):
        return 12

    def __getitem__(self, index):
        self.loaded += 1
        return noisy(index)


class Stream(IterableDataset):
    def __iter__(self):
        return map(noisy, range(12))


def seed(number):
    random.seed(number), np.random.seed(number), torch.manual_seed(number)


LOADERS = {
    "plain": lambda: DataLoader(Rows(), 2, shuffle=True),
    "own generator": lambda: DataLoader(Rows(), 2, shuffle=True, generator=torch.Generator()),
    "workers": lambda: DataLoader(Rows(), 2, True, num_workers=2, multiprocessing_context="fork"),
    "stream": lambda: DataLoader(Stream(), 2),
}


@pytest.mark.parametrize("done", [1, 4, 6])
@pytest.mark.parametrize("kind", LOADERS)
def test_a_loader_goes_on_with_the_same_numbers(kind, done):
    seed(0)
    loader, expected = Replayed(LOADERS[kind](), 0), []
    first = list(loader)
    for number, batch in enumerate(batches := iter(loader), 1):
        if number == 1 and kind != "own generator":
            next(iter(loader))  # As a hook may.
        expected.append(batch + torch.rand(()))  # As dropout does, the model draws too.
        if number == done:
            saved = pickle.dumps((batches.position(), RandomState()))
    expected += loader
    assert (
        len({x for each in (*first, *expected[6:]) for x in each[:, 1:].flatten().tolist()}) == 72
    )

    seed(1)
    loader, (position, generators) = Replayed(LOADERS[kind](), 0), pickle.loads(saved)
    loader.resume(position)
    generators.restore()
    found = [batch + torch.rand(()) for batch in loader]
    if kind == "plain":
        assert loader.dataset.loaded == 2 * (7 - done)
    torch.testing.assert_close([*found, *loader], expected[done:], rtol=0, atol=0)
