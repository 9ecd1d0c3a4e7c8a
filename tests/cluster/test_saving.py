"""Checkpoints and recovery on hosts that share no disk."""

import pytest
from namespaces import PATIENCE, eventually
from resume_support import Run, make_setting

HOSTS = ("--hosts", "a:1,b:1,c:1")


@pytest.fixture
def job(cluster, stretto, tmp_path):
    """Each host has a disk of its own. This process sees that of the first."""
    (tmp_path / "disk").mkdir()
    for host in cluster.hosts[1:]:
        host.shell(f"mount -t tmpfs -o size=16m tmpfs {tmp_path}/disk")
    return Run(stretto, make_setting(tmp_path), tmp_path / "disk/run")


def train(cluster, job, *flags):
    result = cluster.hosts[0].run(*job.words(*flags))
    assert result.returncode == 0, result.stderr
    return result


def unbroken_losses(job, *flags):
    alone = Run(job.stretto, job.setting, job.folder.parents[1] / "unbroken")
    alone.train(*flags)
    return alone.losses()


def test_a_resume_fetches_the_shards_that_other_hosts_hold(cluster, job):
    train(cluster, job, *HOSTS, "--micro-batch", 2, "--stop-at", 5, "--checkpoint-every", 2)
    for rank, host in enumerate(cluster):
        held = host.shell(f"cd {job.folder}/checkpoints; ls . step-5").split()
        shard = f"shard-0000{rank}.safetensors"
        assert held == [".:", "step-4", "step-5", "step-5:", "manifest.json", shard]
    train(cluster, job, "--hosts", "a:1,c:2,b:1", "--pipeline", 2, "--resume")
    assert [event["step"] for event in job.events("restore")] == [5]
    assert job.losses() == pytest.approx(unbroken_losses(job, "--micro-batch", 2), abs=1e-4)


def test_losing_a_host_with_its_memory_and_disk_loses_no_sample(cluster, job):
    same = ["--micro-batch", 3, "--global-batch", 16]
    pause = "--fault=slow:rank=2,step=8,seconds=1000"
    saves = ["--snapshot-every", 1, "--checkpoint-every", 2, "--min-ranks", 2]
    launcher = cluster.hosts[0].start(*job.words(*HOSTS, *same, *saves, pause))
    eventually(lambda: (job.folder / "events.jsonl").exists() and job.events("fault"))
    cluster.hosts[2].power_off()
    errors = launcher.communicate(timeout=PATIENCE)[1]
    assert launcher.returncode == 0, errors
    assert [event["ranks"] for event in job.events("restart")] == [2]
    (restore,) = job.events("restore")
    assert restore["from"] == "memory" and restore["step"] >= 6
    assert job.losses() == pytest.approx(unbroken_losses(job, *same), abs=1e-4)


def test_a_spare_that_holds_another_run_is_not_resumed_from(cluster, job):
    train(cluster, job, "--hosts", "c", "--stop-at", 8)
    flags = ["-n", 2, "--snapshot-every", 1, "--fault=lose-host:host=b,step=4"]
    result = cluster.hosts[0].run(*job.words(*HOSTS, *flags))
    assert result.returncode == 2
    assert "already holds a run on another host" in result.stderr


def test_a_disk_that_is_really_full_keeps_its_checkpoint(cluster, job):
    train(cluster, job, *HOSTS, "--stop-at", 2, "--keep", 1)
    cluster.hosts[1].shell(f"cat /dev/zero >{job.folder}/filler || true")
    flags = ["--resume", "--stop-at", 4, "--keep", 1, "--max-restarts", 0]
    flags += ["--snapshot-every=off", "--stall-timeout=20"]
    result = cluster.hosts[0].run(*job.words(*HOSTS, *flags))
    assert result.returncode == 1
    assert "shard-00001.safetensors: No space left on device" in result.stderr
    cluster.hosts[1].shell(f"rm {job.folder}/filler")
    train(cluster, job, *HOSTS, "--resume")
    assert {event["step"] for event in job.events("restore")} == {2}


def test_the_last_save_waits_for_room(cluster, job):
    cluster.hosts[1].shell(f"cat /dev/zero >{job.folder.parent}/filler || true")
    launcher = cluster.hosts[0].start(*job.words(*HOSTS, "--checkpoint-every", 5))
    events = job.folder / "events.jsonl"
    eventually(lambda: events.exists() and "trying again" in events.read_text())
    cluster.hosts[1].shell(f"rm {job.folder.parent}/filler")
    errors = launcher.communicate(timeout=PATIENCE)[1]
    assert launcher.returncode == 0, errors
    assert job.checkpoints() == {"step-12"}


def test_a_resume_puts_together_what_each_host_has_rescued(cluster, job):
    flags = [*HOSTS, "--micro-batch", 2, "--snapshot-every", 1]
    failing = ["--max-restarts", 0, "--fault=kill:rank=1,step=8"]
    result = cluster.hosts[0].run(*job.words(*flags, *failing))
    assert (result.returncode, "a part on each host" in result.stdout) == (1, True)
    train(cluster, job, *flags, "--resume")
    (restore,) = job.events("restore")
    assert restore["step"] >= 6
    assert job.losses() == pytest.approx(unbroken_losses(job, "--micro-batch", 2), abs=1e-4)
    assert job.checkpoints() == {f"step-{restore['step']}", "step-12"}
