"""Stretto's Sampler against PyTorch's own DistributedSampler."""

import json
import subprocess
from itertools import product

from conftest import built
from torch.utils.data import BatchSampler, DistributedSampler


def pytorch_batches(count, ranks, rank, global_batch, shuffle, seed, epoch):
    sampler = DistributedSampler(range(count), ranks, rank, bool(shuffle), seed)
    sampler.set_epoch(epoch)
    without_padding = list(sampler)[: len(range(rank, count, ranks))]
    return list(BatchSampler(without_padding, global_batch // ranks, drop_last=False))


def test_batches_are_pytorchs_without_the_padding():
    cases = [
        (count, ranks, rank, ranks * batch, shuffle, seed, epoch)
        for count, ranks, batch, (shuffle, seed), epoch in product(
            [1, 3, 12, 1001], [1, 2, 3, 7], [1, 4], [(0, 0), (1, 0), (1, 7), (1, 2**40 + 5)], [0, 3]
        )
        for rank in range(ranks)
    ]
    lines = "".join(" ".join(map(str, case)) + "\n" for case in cases)
    output = subprocess.check_output([built("tests/print_batches")], input=lines, text=True)
    for case, line in zip(cases, output.splitlines(), strict=True):
        assert json.loads(line) == pytorch_batches(*case), case
