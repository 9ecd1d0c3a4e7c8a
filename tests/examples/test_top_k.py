import re

import pytest
from example_support import run


def losses_and_share(ranks, mode, fraction):
    output = run("top_k", ranks, mode, fraction)
    (share,) = re.findall(r"sent (\S+)", output)
    return [float(each) for each in re.findall(r"loss (\S+)", output)], float(share)


def test_a_twentieth_of_the_gradient_trains_about_as_well_as_all_of_it():
    dense, _ = losses_and_share(1, "ddp", 1)
    assert losses_and_share(3, "fsdp", 1)[0] == pytest.approx(dense, abs=1e-4)
    sparse, share = losses_and_share(2, "ddp", 0.05)
    assert share < 0.11
    assert sparse != dense and sparse[-1] < min(2 * dense[-1], sparse[0] / 2)
