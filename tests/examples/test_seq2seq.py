import numpy as np
import pytest
from example_support import epochs, run


@pytest.fixture(scope="module")
def one_rank():
    return epochs(run("seq2seq", 1))


def test_it_learns_to_reverse_new_sentences(one_rank):
    (first_loss, _, _), (last_loss, right, seen) = one_rank[0], one_rank[-1]
    assert last_loss < first_loss / 5
    assert seen == 200
    assert right > 0.8 * seen


# On 3 ranks, one has two batches in a step and the others one. On 5, one never has any.
@pytest.mark.parametrize("ranks, mode", [(3, "ddp"), (2, "zero1"), (5, "zero2"), (3, "fsdp")])
def test_any_layout_gives_the_loss_of_one_rank(one_rank, ranks, mode):
    found = epochs(run("seq2seq", ranks, mode, 1))
    np.testing.assert_allclose(found, one_rank[:1], rtol=0, atol=1e-4)
