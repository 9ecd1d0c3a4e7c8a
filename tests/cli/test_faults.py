"""`--fault` on real processes. Several hosts are agents on this machine, joined by loopback."""

import pytest
from test_run_jobs import eventually, start  # noqa: F401

HOSTS = ["--hosts", "a,b:2", "--address", "127.0.0.1", "--rsh", "sh -c 'exec sh -c \"$1\"'"]


@pytest.fixture
def inject(start, rank_program):  # noqa: F811
    """Runs ten steps, and returns the status, the ranks' lines and the launcher's."""

    def inject(*specs, flags=("-n", 3), act="steps"):
        faults = [word for spec in specs for word in ("--fault", spec)]
        job = start(*flags, *faults, "--", rank_program, act)
        status, out, err = job.finish()
        eventually(lambda: not job.processes())
        own = [line for line in err.splitlines() if line.startswith("stretto: ")]
        return status, out, [line.removeprefix("stretto: ") for line in own]

    return inject


def last_step(out):
    return max(int(line.split()[-1]) for line in out if "] step " in line)


@pytest.mark.parametrize(
    ("kind", "status", "cause"),
    [
        ("kill", 137, "was killed by SIGKILL"),
        ("throw", 1, "failed: injected by --fault throw:rank=1,step=7"),
    ],
)
def test_a_fault_fires_before_its_step(inject, kind, status, cause):
    spec = f"{kind}:rank=1,step=7"
    ended, out, report = inject(spec)
    assert (ended, last_step(out)) == (status, 6)
    assert report == [
        f"--fault {spec} fires on rank 1 (localhost) at step 7",
        f"rank 1 (localhost) {cause}",
    ]


def test_a_frozen_rank_is_found_by_its_silence(inject):
    status, out, report = inject("freeze:rank=2,step=3", flags=["-n", 3, "--heartbeat-timeout", 2])
    assert (status, last_step(out)) == (1, 2)
    assert report[-1] == (
        "rank 2 (localhost) has been silent for 2 s; see --heartbeat-timeout; "
        "ranks 0, 1 wait for it in all_reduce of 100000 int64"
    )


def test_a_stall_names_the_laggard_and_not_a_rank_that_waits_for_it(inject):
    flags = ["-n", 4, "--stall-timeout", 4]
    status, _, report = inject("slow:rank=3,step=1,seconds=100", flags=flags, act="chain")
    assert status == 1
    assert report[1:] == [
        "the job has stalled for 4 s: rank 3 (localhost) has not reached exchange of 1 bytes from "
        "rank 3 to rank 2, where rank 2 waits; it last called barrier; see --stall-timeout"
    ]


def test_a_step_that_outlasts_the_heartbeat_timeout_is_no_failure(inject):
    status, out, _ = inject(
        "slow:rank=1,step=2,seconds=4", flags=[*HOSTS, "--heartbeat-timeout", 2]
    )
    assert (status, last_step(out)) == (0, 10)


@pytest.mark.parametrize(("save", "step"), [("checkpoint", 8), ("snapshot", 6)])
def test_a_fault_inside_a_save_takes_the_first_from_its_step_on(inject, save, step):
    status, out, report = inject(f"kill:rank=0,step=5,in={save}")
    assert (status, last_step(out)) == (137, step)
    assert report[0].endswith(f"at step {step}")


def test_each_fault_fires_once_and_one_that_never_does_is_named(inject):
    specs = ["nan:rank=1,step=2", "fill-disk:rank=2,step=1", "kill:rank=0,step=11"]
    status, out, report = inject(*specs, "slow:rank=0,step=9,steps=2,seconds=0.01")
    assert (status, last_step(out)) == (0, 10)
    effects = [line for line in out if "] step " not in line]
    assert effects == ["[rank 1] nan in 2", "[rank 2] disk full in 4"]
    assert len(report) == 4
    assert report[-1] == "--fault kill:rank=0,step=11 never fired"


@pytest.mark.parametrize("target", ["host=b", "rank=2"])
def test_a_lost_host_loses_its_agent(inject, target):
    status, out, report = inject(f"lose-host:{target},step=4", flags=HOSTS)
    assert (status, last_step(out)) == (1, 3)
    assert report[1:] == ["the agent on b was lost: the connection closed"]


def test_a_cut_link_closes_nothing_and_is_found_by_silence(inject):
    status, out, report = inject("cut-link:host=b,step=4", flags=[*HOSTS, "--heartbeat-timeout", 2])
    assert (status, last_step(out)) == (1, 3)
    assert report[1].startswith("the agent on b has been silent for 2 s")


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("", 'unknown fault ""'),
        ("explode:rank=0,step=1", 'unknown fault "explode"; the faults are kill, freeze'),
        ("kill", "give either rank=N or host=NAME"),
        ("kill:rank=0,host=localhost,step=1", "give either rank=N or host=NAME"),
        ("kill:rank=0", "give step=N"),
        ("kill:rank=3,step=1", "the rank is not a whole number from 0 to 2"),
        ("kill:rank=0,step=0", "the step is not a whole number from 1"),
        ("kill:rank=0,step=1,", '"" is not KEY=VALUE'),
        ("kill:rank=0,step=1,step=2", "step is given twice"),
        ("kill:rank=0,step=1,seconds=2", 'unknown key "seconds"'),
        ("kill:rank=0,step=1,in=save", "write one of forward, backward, gather, reduction, check"),
        ("lose-host:host=z,step=1", 'the job has no host "z"'),
        ("slow:rank=0,step=1,seconds=nan", "is not a number of seconds"),
        ("slow:rank=0,step=1,steps=2,in=snapshot", "only a whole step takes steps=N"),
        ("fill-disk:rank=0,step=1,in=snapshot", "only a checkpoint is written to disk"),
        ("kill:" + "x" * 600, "is over 512 bytes"),
    ],
)
def test_a_bad_spec_is_refused(inject, spec, cause):
    status, out, report = inject(spec)
    assert (status, out) == (2, [])
    assert cause in report[0]
