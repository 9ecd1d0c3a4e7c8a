"""A trainer whose rank is killed ends on the bits of an unbroken run, with no code for that."""

import pytest
from test_trainers import figures_in, weights_in
from trainer_support import run

# The steps at which a rank is killed, and the microbatches of the whole run. An epoch of the first
# two has 4 steps.
KILLS = {
    "augmented_trainer": ([7, 13], 40),
    "augmented_lightning": ([7, 13], 40),
    "published_lora": ([6], 8),
}


@pytest.fixture(scope="module")
def unbroken_runs(tmp_path_factory):
    run(2, "scenarios.py", folder := tmp_path_factory.mktemp("unbroken"), *KILLS)
    return folder


@pytest.mark.parametrize("name", KILLS)
def test_a_killed_rank_costs_a_few_steps_and_no_bit(unbroken_runs, tmp_path, name):
    steps, microbatches = KILLS[name]
    faults = [f"--fault=kill:rank=1,step={step}" for step in steps]
    flags = ["--max-restarts=1", "--snapshot-every=1", *faults]
    said = run(2, "scenarios.py", tmp_path, name, flags=flags)
    assert said.count("restarting on 2 ranks") == len(steps)
    # The newest snapshot may still have been under way.
    assert microbatches < said.count("microbatch") <= microbatches + 4 * len(steps)
    ours, expected = weights_in(tmp_path / name), weights_in(unbroken_runs / name)
    assert all(ours[key].equal(expected[key]) for key in expected)
    assert figures_in(tmp_path / name) == figures_in(unbroken_runs / name)
