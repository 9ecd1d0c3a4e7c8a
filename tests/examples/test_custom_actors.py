import re
from statistics import mean

import pytest
from example_support import run


def scores_and_staleness(ranks, mode, steps, lead):
    output = run("custom_actors", ranks, mode, steps, lead)
    lines = re.findall(r"step (\d+): score (\S+), staleness (\S+)", output)
    assert [int(step) for step, _, _ in lines] == list(range(1, steps + 1))
    return [float(score) for _, score, _ in lines], [int(stale) for _, _, stale in lines]


def test_the_policy_learns_from_games_no_staler_than_the_bound():
    scores, staleness = scores_and_staleness(4, "fsdp", steps=60, lead=3)
    assert scores[0] < 0.1
    assert mean(scores[-10:]) > 0.6
    assert set(staleness) <= {0, 1, 2}


def test_without_staleness_sharded_learners_give_the_numbers_of_one_rank():
    # One rank and three both have two players.
    alone, _ = scores_and_staleness(1, "ddp", steps=8, lead=1)
    for mode in ["zero1", "fsdp"]:
        scores, staleness = scores_and_staleness(3, mode, steps=8, lead=1)
        assert set(staleness) == {0}
        assert scores == pytest.approx(alone, abs=1e-4)
