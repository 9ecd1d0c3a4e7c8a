"""After a fault, `stretto train` ends on the bits of an unbroken run."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

FSDP = ("-n", 2)
PIPELINE = ("-n", 4, "--pipeline", 2, "--schedule", "zero-bubble", "--micro-batch", 2)


def faults(*specs):
    return [f"--fault={spec}" for spec in specs]


@pytest.mark.parametrize("layout", [FSDP, PIPELINE], ids=["fsdp", "pipeline"])
def test_kills_and_a_freeze_at_steps_and_inside_saves(job, unbroken, layout):
    specs = faults(
        "kill:rank=1,step=1",
        "kill:rank=0,step=4,in=snapshot",
        "kill:rank=1,step=6,in=checkpoint",
        "freeze:rank=1,step=11",
    )
    saves = ["--snapshot-every", 1, "--checkpoint-every", 3]
    job.train(*layout, *saves, *specs, "--heartbeat-timeout", 3)
    assert job.bits() == unbroken(*layout).bits()
    assert len(job.events("fault")) == len(job.events("restart")) == len(specs)
    assert "memory" in {event["from"] for event in job.events("restore")}
    assert job.checkpoints() == {"step-9", "step-12"}


def test_without_snapshots_it_recovers_from_disk(job, unbroken):
    saves = ["--snapshot-every", "off", "--checkpoint-every", 2]
    job.train(*FSDP, *saves, *faults("throw:rank=0,step=8"))
    assert job.bits() == unbroken(*FSDP).bits()
    # Step 6 may still have been on its way.
    assert job.events("restore")[0]["from"] in {"checkpoints/step-4", "checkpoints/step-6"}


def test_a_step_that_always_fails_ends_the_job_with_its_cause(job):
    specs = faults(*["kill:rank=1,step=1"] * 4)
    result = job.train(*FSDP, "--max-restarts", 2, *specs, status=1)
    assert len(job.events("restart")) == 2
    assert job.events("failure")[0]["cause"] in result.stderr
    assert "rank 1 (localhost) was killed by SIGKILL" in result.stderr


@pytest.fixture
def own_shared_memory():
    """Words to put before a command, so that the only shared memory that it sees is its own."""
    words = ["unshare", "--ipc", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    words += ["sh", "-c", 'mount -t tmpfs tmpfs /dev/shm && exec "$@"', "sh"]
    if subprocess.run(["env", *words, "true"], capture_output=True, check=False).returncode == 0:
        return words
    if "PYTEST_XDIST_WORKER" in os.environ:
        give_up = pytest.fail if os.environ.get("STRETTO_REQUIRE_HOSTS") else pytest.skip
        give_up("beside other tests it needs namespaces: ./dev test cli -k soak runs it alone")
    return []


def test_a_short_soak(own_shared_memory):
    """It takes all shared memory that appears while it runs for a leak."""
    soak = Path(__file__).parents[2] / "tools/soak.py"
    words = [*own_shared_memory, sys.executable, soak, "--kills", "9"]
    output = subprocess.check_output(words, text=True)
    assert "(3 kills inside saves)" in output
