import re

import numpy as np
import pytest
from example_support import attempt, run


def figures(output):
    """Every loss and gradient norm that was printed."""
    return [float(figure) for figure in re.findall(r"(?:loss|norm) ([^,\s]+)", output)]


@pytest.fixture(scope="module")
def one_rank():
    return figures(run("model_parallel", 1, 1, 1, "ddp", 3))


def test_it_learns_when_split():
    found = figures(run("model_parallel", 2, 2))
    assert found[-1] < found[0] / 10


@pytest.mark.parametrize(
    "pipeline, data, tensor, mode", [(3, 1, 1, "ddp"), (1, 1, 4, "zero1"), (2, 2, 2, "fsdp")]
)
def test_any_layout_gives_the_numbers_of_one_rank(one_rank, pipeline, data, tensor, mode):
    output = run("model_parallel", pipeline * data * tensor, pipeline, tensor, mode, 3)
    assert f"{pipeline} pipeline x {data} data x {tensor} tensor ranks" in output
    assert len(one_rank) == 7
    np.testing.assert_allclose(figures(output), one_rank, rtol=0, atol=1e-4)


def test_tensor_ranks_must_divide_the_heads():
    result = attempt("model_parallel", 3, 1, 3)
    assert result.returncode == 2
    assert "3 tensor ranks cannot share the 4 heads" in result.stderr
