import re

import pytest
from example_support import run


def losses(output):
    return [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]


def near_by_quadrant(output):
    return [int(count) for count in re.search(r"each quadrant: (.*)", output)[1].split()]


@pytest.fixture(scope="module")
def alone():
    return run("gan", 1, "ddp", 10)


def test_the_generator_learns_the_whole_circle(alone):
    assert sum(near_by_quadrant(alone)) < 1000
    counts = near_by_quadrant(run("gan", 2))
    assert sum(counts) > 3000
    assert min(counts) > 400


@pytest.mark.parametrize(("ranks", "mode"), [(2, "ddp"), (2, "zero2"), (3, "fsdp")])
def test_both_losses_are_those_of_one_process(alone, ranks, mode):
    assert len(losses(alone)) == 2
    assert losses(run("gan", ranks, mode, 10)) == pytest.approx(losses(alone), abs=1e-4)
