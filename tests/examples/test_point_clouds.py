import re

import pytest
from example_support import run


def losses(output):
    return [float(loss) for loss in re.findall(r"step \d+: loss (\S+)", output)]


def right_and_seen(output):
    return tuple(map(int, re.search(r"(\d+) of (\d+) new clouds right", output).groups()))


@pytest.fixture(scope="module")
def alone():
    return run("point_clouds", 1, "ddp", 20)


def test_it_learns_the_shapes():
    right, seen = right_and_seen(run("point_clouds", 2))
    assert seen == 301
    assert right >= 0.9 * seen


# Steps 3 and 13 have two clouds, so ranks 2 and 3 sit them out.
@pytest.mark.parametrize(("ranks", "mode"), [(3, "zero1"), (4, "fsdp")])
def test_unequal_work_gives_the_numbers_of_one_process(alone, ranks, mode):
    output = run("point_clouds", ranks, mode, 20)
    assert len(losses(alone)) == 2
    assert losses(output) == pytest.approx(losses(alone), abs=1e-4)
    assert right_and_seen(output) == right_and_seen(alone)
