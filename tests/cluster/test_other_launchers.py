"""Ranks under the real torchrun and Open MPI, on one host and across hosts."""

import os
import re
import secrets
import shutil
import sys
from pathlib import Path

import pytest
from namespaces import eventually
from train_support import Setting, disagreements, make_model, make_text, one_process, read_outcome

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--no-python"]
ON_TWO_HOSTS = ["--nnodes=2", "--nproc-per-node=2", "--master-addr=a", "--master-port=29500"]


@pytest.fixture
def mpirun(cluster):
    if not (path := shutil.which("mpirun")):
        give_up = pytest.fail if os.environ.get("STRETTO_REQUIRE_HOSTS") else pytest.skip
        give_up("mpirun is missing: run the tests through ./dev test")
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
    said = "\n".join(out + error for out, error in outputs)
    assert [process.returncode for process in processes] == [0] * len(processes), said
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


@pytest.mark.parametrize("launcher", ["torchrun", "stretto run"])
def test_the_backend_across_hosts_that_share_no_file_and_no_secret(cluster, stretto, launcher):
    a, b, _ = cluster
    script = [sys.executable, Path(__file__).parents[1] / "backend/plain_script.py", "hsdp"]
    variables = {"HOME": "/nowhere", "PYTHONPATH": os.environ["PYTHONPATH"]}
    if launcher == "torchrun":
        jobs = [
            host.start(*TORCHRUN, *ON_TWO_HOSTS, f"--node-rank={node}", *script, env=variables)
            for node, host in enumerate([a, b])
        ]
    else:
        jobs = [a.start(stretto, "run", "--hosts=a:2,b:2", "-xPYTHONPATH", "--", *script)]
    assert sum(line.endswith("hsdp matches") for line in lines_of(*jobs)) == 4


def test_training_under_mpirun(cluster, mpirun, training):
    command, check = training
    check(cluster.hosts[0].run(*mpirun, "-n", 2, *command))


def test_torchrun_on_hosts_that_share_no_file_while_its_agent_holds_the_port(cluster, rank_program):
    script = '[ "$TORCHELASTIC_USE_AGENT_STORE" = True ] && exec "$0" place'
    secret = secrets.token_hex(16)
    agents = [
        host.start(
            *[*TORCHRUN, *ON_TWO_HOSTS, f"--node-rank={number}", "sh", "-c", script, rank_program],
            env={"STRETTO_RENDEZVOUS": "/nowhere", "STRETTO_SECRET": secret},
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


@pytest.mark.parametrize("length", [1, 8])
def test_a_rank_with_another_secret_is_kept_out(cluster, rank_program, length):
    a, b, c = cluster
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "a", "MASTER_PORT": "29500", "STRETTO_PORT": "7000"}
    job |= {"STRETTO_SECRET": "one" * length, "HOME": str(cluster.home)}
    zero = a.start(rank_program, "sum", env=job | {"RANK": "0"})
    other = {"RANK": "1", "STRETTO_SECRET": "two" * length, "STRETTO_STALL_TIMEOUT": "1"}
    refused = c.run(rank_program, "sum", env=job | other)
    assert refused.returncode == 1
    assert "nothing with this job's secret answers at 10.77.0.1 on port 7000" in refused.stderr
    assert lines_of(zero, b.start(rank_program, "sum", env=job | {"RANK": "1"})) == ["sum 3"] * 2


def by_hand(rank, home, master="a", **others):
    """What torchrun's defaults give a rank of two, each on its own host."""
    place = {"RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1", "HOME": str(home)}
    return place | {"MASTER_ADDR": master, "MASTER_PORT": "29500"} | others


def test_jobs_of_one_name_share_their_secrets_through_one_home(cluster, rank_program):
    a, b, c = cluster
    home = cluster.home
    zeros = [host.start(rank_program, "sum", env=by_hand(0, home, host.name)) for host in (a, b)]
    eventually(lambda: len(list(home.glob(".stretto-job-" + "?" * 33))) == 2)
    ones = [c.start(rank_program, "sum", env=by_hand(1, home, host.address)) for host in (a, b)]
    assert lines_of(*zeros, *ones) == ["sum 3"] * 4
    assert os.listdir(home) == [".ssh"]


def test_knowing_all_the_variables_of_a_job_lets_nobody_in(cluster, rank_program, tmp_path):
    a, b, c = cluster
    zero = a.start(rank_program, "sum", env=by_hand(0, cluster.home))
    eventually(lambda: list(cluster.home.glob(".stretto-job-*")))
    outsider = c.run(rank_program, "sum", env=by_hand(1, tmp_path, STRETTO_STALL_TIMEOUT="4"))
    assert outsider.returncode != 0 and "no private way" in outsider.stderr
    assert (
        lines_of(zero, b.start(rank_program, "sum", env=by_hand(1, cluster.home))) == ["sum 3"] * 2
    )


@pytest.mark.parametrize("secret", ["", "password"])
def test_ranks_with_no_private_way_refuse_and_give_the_line_that_helps(
    cluster, rank_program, secret
):
    def start(**variables):
        return [
            host.start(rank_program, "sum", env=by_hand(rank, host.folder, **variables))
            for rank, host in enumerate(cluster.hosts[:2])
        ]

    for rank in start(STRETTO_SECRET=secret, STRETTO_STALL_TIMEOUT="6"):
        _, report = rank.communicate(timeout=120)
        assert rank.returncode != 0
        (line,) = re.findall(r"no private way .*: (export STRETTO_SECRET=.*)", report)
    given = cluster.hosts[0].shell(line + '; printf %s "$STRETTO_SECRET"')
    assert lines_of(*start(STRETTO_SECRET=given)) == ["sum 3"] * 2


def test_rank_zero_refuses_at_once_if_it_can_leave_no_notice(cluster, rank_program):
    variables = by_hand(0, cluster.home, STRETTO_RENDEZVOUS="/nowhere")
    result = cluster.hosts[0].run(rank_program, "sum", env=variables)
    assert result.returncode != 0 and "export STRETTO_SECRET=" in result.stderr


def test_ranks_on_the_masters_host_need_no_home(cluster, rank_program):
    a = cluster.hosts[0]
    ranks = [a.start(rank_program, "sum", env=by_hand(rank, "/nowhere")) for rank in range(2)]
    assert lines_of(*ranks) == ["sum 3"] * 2


def test_the_key_of_mpirun_serves_hosts_that_share_no_file(cluster, mpirun, rank_program):
    flags = ["--host", "b,c", "-x", "MASTER_ADDR=b", "-x", "STRETTO_RENDEZVOUS=/nowhere"]
    # Other users of a host can read its command lines.
    script = (
        "printenv OMPI_MCA_orte_precondition_transports | grep -qsFf - /proc/[0-9]*/cmdline ||"
        ' exec "$0" sum'
    )
    job = cluster.hosts[0].start(*mpirun, *flags, "sh", "-c", script, rank_program)
    assert lines_of(job) == ["sum 3"] * 2


def test_a_process_group_across_hosts_is_one_job(cluster):
    script = (
        "import sys, torch.distributed as dist, stretto\n"
        "dist.init_process_group('gloo', 'tcp://a:29500', rank=int(sys.argv[1]), world_size=2)\n"
        "world = stretto.join()\n"
        "print(world.rank, world.local_rank, world.sum_metrics({'ranks': 1})['ranks'])\n"
    )
    job = {"STRETTO_RENDEZVOUS": "/nowhere", "STRETTO_SECRET": secrets.token_hex(16)}
    ranks = [
        host.start(
            sys.executable, "-c", script, rank, env=job | {"GLOO_SOCKET_IFNAME": host.interface}
        )
        for rank, host in enumerate(cluster.hosts[:2])
    ]
    assert lines_of(*ranks) == ["0 0 2.0", "1 0 2.0"]
