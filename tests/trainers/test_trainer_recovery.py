"""A trainer whose rank is killed ends on the bits of an unbroken run, with no code for that."""

import pytest
from test_trainers import figures_in, weights_in
from trainer_support import run

# The steps at which a rank is killed, and the microbatches of the whole run. An epoch of the first
# two has 4 steps.
KILLS = {
    "augmented_trainer": ([7, 13], 40),
    "augmented_lightning": ([8, 13], 40),
    "published_lora": ([6], 8),
    "unfreezes": ([6], 40),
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
    # The newest snapshot may still have been under way, and none follows an unfreezing.
    repeated = 8 if name == "unfreezes" else 4 * len(steps)
    assert microbatches < said.count("microbatch") <= microbatches + repeated
    ours, expected = weights_in(tmp_path / name), weights_in(unbroken_runs / name)
    assert all(ours[key].equal(expected[key]) for key in expected)
    assert figures_in(tmp_path / name) == figures_in(unbroken_runs / name)


def test_a_checkpoint_that_is_newer_than_the_snapshot_wins(tmp_path):
    flags = ["--max-restarts=1", "--snapshot-every=4", "--fault=kill:rank=1,step=7"]
    assert "[rank 0] ended at 20" in run(2, "scenarios.py", tmp_path, "resumes_itself", flags=flags)


def test_a_smaller_batch_keeps_the_schedule(tmp_path):
    flags = ["--max-restarts=1", "--snapshot-every=1", "--fault=kill:rank=1,step=8"]
    run(2, "scenarios.py", tmp_path, "batch_shrinks", flags=flags)
    rates = figures_in(tmp_path / "batch_shrinks", ["learning_rate"])
    assert rates == sorted(rates, reverse=True) and rates[-1] == pytest.approx(2e-3 / 30)
    assert figures_in(tmp_path / "batch_shrinks", ["step"])[-1] == 30


def test_an_exception_in_lightning_ends_the_job_with_its_cause(tmp_path):
    with pytest.raises(AssertionError, match="stretto: rank 1 .* failed: .*the hook's own mistake"):
        run(2, "scenarios.py", tmp_path, "raises")
