"""Ranks under the real torchrun and Open MPI, on one host and across hosts."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from train_support import Setting, disagreements, make_model, make_text, one_process, read_outcome

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--no-python"]
ON_TWO_HOSTS = ["--nnodes=2", "--nproc-per-node=2", "--master-addr=a", "--master-port=29500"]


@pytest.fixture
def mpirun(cluster):
    if not (path := shutil.which("mpirun.openmpi")):
        give_up = pytest.fail if os.environ.get("STRETTO_REQUIRE_HOSTS") else pytest.skip
        give_up("mpirun is missing: install openmpi-bin")
    # Open MPI would take the Docker bridge for a way to the other hosts.
    network = ["--mca", "oob_tcp_if_include", "10.77.0.0/24"]
    return [path, "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", *network]


@pytest.fixture
def training(stretto, tmp_path):
    """The command, and a check that it gave the numbers of one process."""
    make_model(tmp_path / "model")
    text = make_text(tmp_path / "train.txt", 23 * 16 + 9, seed=1)
    setting = Setting(tmp_path / "model", text, steps=5, optimizer="sgd", lr=0.1)

    def check(result):
        assert result.returncode == 0, result.stderr
        assert result.stdout.count("fsdp on 2 CPU ranks") == result.stdout.count("step 5/5") == 1
        assert disagreements(read_outcome(tmp_path / "run"), one_process(setting)) == set()

    return [stretto, "train", *setting.flags(), "--out", tmp_path / "run"], check


def lines_of(*processes):
    outputs = [process.communicate(timeout=120) for process in processes]
    assert [process.returncode for process in processes] == [0] * len(processes), outputs
    return sorted(line for out, _ in outputs for line in out.splitlines())


def test_training_under_torchrun(cluster, training):
    command, check = training
    check(cluster.hosts[0].run(*TORCHRUN, "--nproc-per-node=2", *command))


def test_a_python_trainer_under_torchrun(cluster):
    example = Path(__file__).parents[2] / "examples/python/fairscale_after.py"
    variables = {"PYTHONPATH": os.environ["PYTHONPATH"]}
    result = cluster.hosts[0].run(
        *TORCHRUN, "--nproc-per-node=2", sys.executable, example, env=variables
    )
    assert result.returncode == 0, result.stderr
    losses = [float(each) for each in re.findall(r"loss (\S+)", result.stdout)]
    assert len(losses) == 20 and losses[-1] < losses[0] / 10


def test_training_under_mpirun(cluster, mpirun, training):
    command, check = training
    check(cluster.hosts[0].run(*mpirun, "-n", 2, *command))


def test_torchrun_on_hosts_that_share_no_file_while_its_agent_holds_the_port(cluster, rank_program):
    script = '[ "$TORCHELASTIC_USE_AGENT_STORE" = True ] && exec "$0" place'
    agents = [
        host.start(
            *[*TORCHRUN, *ON_TWO_HOSTS, f"--node-rank={number}", "sh", "-c", script, rank_program],
            env={"STRETTO_RENDEZVOUS": "/nowhere"},
        )
        for number, host in enumerate(cluster.hosts[:2])
    ]
    assert lines_of(*agents) == [
        "rank 0/4 local 0/2 host 0 via net-a sum 10",
        "rank 1/4 local 1/2 host 0 via net-a sum 10",
        "rank 2/4 local 0/2 host 1 via net-b sum 10",
        "rank 3/4 local 1/2 host 1 via net-b sum 10",
    ]


def test_mpirun_deals_ranks_to_hosts_in_turn(cluster, mpirun, rank_program):
    where = ["--host", "b:2,c:1", "--map-by", "node", "-n", 3]
    assert lines_of(
        cluster.hosts[0].start(
            *mpirun, *where, rank_program, "place", env={"HOME": str(cluster.home)}
        )
    ) == [
        "rank 0/3 local 0/2 host 0 via net-b sum 6",
        "rank 1/3 local 0/1 host 1 via net-c sum 6",
        "rank 2/3 local 1/2 host 0 via net-b sum 6",
    ]
    assert os.listdir(cluster.home) == [".ssh"]


def test_the_report_is_out_before_mpirun_kills_rank_zero(cluster, mpirun, rank_program):
    result = cluster.hosts[0].run(*mpirun, "-n", 3, rank_program, "wait", "throw")
    assert result.returncode == 1
    assert result.stderr.count("stretto: ") == 1
    assert "stretto: rank 1 (a) failed: the disk is on fire\n" in result.stderr


def test_a_rank_with_another_secret_is_kept_out(cluster, rank_program):
    a, b, c = cluster
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "a", "MASTER_PORT": "29500", "STRETTO_PORT": "7000"}
    job["STRETTO_SECRET"] = "one"
    zero = a.start(rank_program, "sum", env=job | {"RANK": "0"})
    other = {"RANK": "1", "STRETTO_SECRET": "two", "STRETTO_STALL_TIMEOUT": "1"}
    refused = c.run(rank_program, "sum", env=job | other)
    assert refused.returncode == 1
    assert "nothing with this job's secret answers at 10.77.0.1 on port 7000" in refused.stderr
    assert lines_of(zero, b.start(rank_program, "sum", env=job | {"RANK": "1"})) == ["sum 3"] * 2
