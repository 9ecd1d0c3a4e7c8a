"""Checkpoints of `stretto train`: stopping, resuming, and what is on the disk."""

import os
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import pytest
from resume_support import STEPS, Run
from train_support import call, read_lines

TWO = ("-n", 2)


@pytest.fixture(scope="module")
def stopped_at_eight(stretto, setting, tmp_path_factory):
    run = Run(stretto, setting, tmp_path_factory.mktemp("stopped") / "run")
    run.train(*TWO, "--checkpoint-every", 2, "--keep", 3, "--stop-at", 8)
    return run


@pytest.fixture
def stopped(stopped_at_eight, job):
    shutil.copytree(stopped_at_eight.folder, job.folder)
    return job


def flip_last_byte(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)


def test_a_resume_in_a_later_epoch_gives_the_same_bits(stopped, unbroken):
    assert stopped.checkpoints() == {"step-4", "step-6", "step-8"}
    assert not (stopped.folder / "model").exists()
    assert "pass --resume" in stopped.train(*TWO, status=2).stderr
    stopped.train(*TWO, "--resume")
    assert stopped.bits() == unbroken(*TWO).bits()
    assert stopped.checkpoints() == {"step-8", "step-10", f"step-{STEPS}"}
    assert [event["from"] for event in stopped.events("restore")] == ["checkpoints/step-8"]


def test_another_layout_keeps_the_microbatch_and_so_the_masks(stopped, unbroken):
    stopped.train("-n", 3, "--pipeline", 3, "--resume")
    assert stopped.losses() == pytest.approx(unbroken(*TWO).losses(), abs=1e-4)


def test_damage_is_named_and_the_checkpoint_before_is_used(stopped, unbroken):
    flip_last_byte(stopped.folder / "checkpoints/step-8/shard-00001.safetensors")
    (stopped.folder / "checkpoints/step-6/shard-00000.safetensors").unlink()
    result = stopped.train(*TWO, "--resume", "--checkpoint-every", 2)
    assert "step-8/shard-00001.safetensors: is damaged" in result.stderr
    assert "step-6/shard-00000.safetensors: is missing" in result.stderr
    assert [event["step"] for event in stopped.events("restore")] == [4]
    # Steps 5 to 8 were logged before, and are now there once.
    assert stopped.bits() == unbroken(*TWO).bits()
    damaged = {"step-6.unusable", "step-8.unusable"}
    assert stopped.checkpoints() == {"step-8", "step-10", "step-12"} | damaged


def test_with_every_checkpoint_damaged_nothing_is_overwritten(stopped):
    for manifest in stopped.folder.glob("checkpoints/*/manifest.json"):
        manifest.write_text("")
    before = stopped.numbers(), stopped.checkpoints()
    assert "no whole checkpoint" in stopped.train(*TWO, "--resume", status=2).stderr
    assert (stopped.numbers(), stopped.checkpoints()) == before


def test_a_resume_that_cannot_be_is_refused(stopped):
    assert "the run has done 8" in stopped.train("--resume", "--steps", 7, status=2).stderr
    assert "exp_avg" in stopped.train("--resume", "--optimizer", "sgd", status=2).stderr


def test_a_resume_that_changes_the_maths_says_so(stopped):
    result = stopped.train("--resume", "--seed", 9, "--lr", 0.5, "--sharding", "ddp")
    changes = '"lr" from 0.01 to 0.5, "seed" from 0 to 9'
    assert result.stderr == f"stretto: this resume changes {changes}\n"


def test_offloading_may_begin_at_a_resume(stopped, unbroken):
    assert stopped.train(*TWO, "--resume", "--offload").stderr == ""
    assert stopped.bits() == unbroken(*TWO).bits()


def test_a_finished_run_can_be_made_longer(job):
    job.train("--resume", "--steps", 2)
    first = job.bits()
    job.train("--resume", "--steps", 4)
    assert [line["step"] for line in job.numbers()] == [1, 2, 3, 4]
    assert job.bits()[1] != first[1]
    assert not list(job.folder.glob(".*"))


def test_a_full_disk_loses_no_earlier_checkpoint(stopped, unbroken):
    faults = [f"--fault=fill-disk:rank=1,step={step}" for step in (10, 12)]
    flags = [*TWO, "--resume", "--keep", 1, "--max-restarts", 0, "--checkpoint-every", 5]
    result = stopped.train(*flags, "--snapshot-every=off", *faults, status=1)
    assert "step 10 could not be saved: rank 1: cannot write: No space left" in result.stderr
    assert stopped.checkpoints() == {"step-4", "step-6", "step-8"}
    assert stopped.bits() == unbroken(*TWO).bits()


@contextmanager
def endless(run, *more):
    """Yields the launcher once it has trained."""
    words = replace(run, setting=replace(run.setting, steps=10**6)).words(*TWO, *more)
    metrics = run.folder / "metrics.jsonl"
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as launcher:
        try:
            deadline = time.monotonic() + 300
            while not (metrics.exists() and metrics.stat().st_size):
                assert launcher.poll() is None and time.monotonic() < deadline
                time.sleep(0.01)
            yield launcher
        finally:
            launcher.kill()


def family_of(process):
    """The process and its descendants, ending with a rank."""
    children = " ".join(p.read_text() for p in Path(f"/proc/{process}/task").glob("*/children"))
    return [process, *(each for child in children.split() for each in family_of(int(child)))]


@pytest.mark.parametrize(
    ("number", "targets"),
    [(signal.SIGINT, slice(1)), (signal.SIGUSR1, slice(-1, None)), (signal.SIGTERM, slice(None))],
    ids=["launcher", "one rank", "all"],
)
def test_a_signal_makes_all_ranks_save_one_step(job, stretto, number, targets):
    with endless(job) as launcher:
        for process in family_of(launcher.pid)[targets]:
            os.kill(process, number)
        report = launcher.communicate(timeout=300)[1]
    step = job.numbers()[-1]["step"]
    assert launcher.returncode == 128 + number
    assert f"stopped by {number.name} after step {step}," in report
    assert job.checkpoints() == {f"step-{step}"}
    assert call(stretto, "inspect", job.folder).returncode == 0
    assert not job.events("restart")


def test_the_time_limit_saves_and_stops(job):
    result = job.train(*TWO, "--steps", 10**6, "--time-limit", "1s", status=75)
    assert "at the time limit" in result.stderr
    assert job.checkpoints() == {f"step-{job.numbers()[-1]['step']}"}


def test_two_jobs_cannot_share_a_folder_and_a_killed_one_locks_nobody_out(job, unbroken):
    # Its steps follow another schedule, so none of them may be rescued.
    with endless(job, "--snapshot-every=off") as launcher:
        # As between restarts, no rank is left to hold the folder.
        os.kill(launcher.pid, signal.SIGSTOP)
        for rank in family_of(launcher.pid)[3:]:
            with suppress(ProcessLookupError):
                os.kill(rank, signal.SIGKILL)
        assert "another job is writing there" in job.train("--resume", status=2).stderr
    job.train(*TWO, "--resume")
    assert job.bits() == unbroken(*TWO).bits()
    assert len(read_lines(job.folder / "metrics.jsonl")) == STEPS
