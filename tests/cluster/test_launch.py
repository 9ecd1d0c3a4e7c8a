"""`stretto run` over real ssh: what ranks get, and how a bad start is reported."""

import json
import os
import shutil
import sys
import time

import pytest
from namespaces import BLACK_HOLE, SECOND_SSH_PORT
from test_run import AWKWARD, ENVIRONMENT, by_rank, python
from test_run_jobs import sums

WHERE = ["--", "sh", "-c", "echo $(hostname) $USER ${SSH_CONNECTION##* }"]


def outcome(result):
    return result.returncode, sorted(result.stdout.splitlines()), result.stderr


def said(result):
    """What each rank printed."""
    assert (result.returncode, result.stderr) == (0, "")
    return [line.partition("] ")[2] for line in sorted(result.stdout.splitlines())]


def complaint(result, status):
    assert (result.returncode, result.stdout) == (status, "")
    (line,) = result.stderr.splitlines()
    return line


def test_ranks_fill_the_hosts_and_get_their_surroundings(run, tmp_path):
    folder = tmp_path / "a b'$(c)"
    folder.mkdir()
    (folder / "hosts").write_text("b slots=2\nlocalhost\nc:3\n")
    passed = {"LD_LIBRARY_PATH": "/l", "UCX_X": "u", "NCCL_Y": "n", "KEPT": "k", "PYTHONPATH": "p"}
    passed |= dict.fromkeys(
        ["FI_A", "OFI_NCCL_B", "PYTORCH_C", "TORCH_D", "CUDA_DEVICE_ORDER"], "v"
    )
    passed["PATH"] = os.environ["PATH"] + ":/p"
    flags = ["--hostfile", "hosts", "-n", 4, "-x", "KEPT", "--log-dir", "logs"]
    show = "print(json.dumps({**os.environ, 'host': os.uname()[1], 'cwd': os.getcwd()}))"
    ranks = by_rank(run(*flags, *python(show), cwd=folder, env=passed | {"OTHER": "o"}))

    keys = ["host", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK"]
    assert ["".join(rank[key] for key in keys) for rank in ranks] == [
        "b020",
        "b120",
        "a011",
        "c012",
    ]
    for number, rank in enumerate(ranks):
        assert passed.items() <= rank.items()
        assert ("OTHER" in rank) == ("SSH_CONNECTION" not in rank) == (rank["host"] == "a")
        assert rank["cwd"] == rank["PWD"] == str(folder)
        assert (rank["MASTER_ADDR"], rank["MASTER_PORT"]) == ("10.77.0.2", ranks[0]["MASTER_PORT"])
        assert json.loads((folder / "logs" / f"rank-{number}.log").read_text()) == rank


def test_arguments_and_variables_arrive_byte_for_byte(run):
    flags = [part for index, text in enumerate(AWKWARD) for part in ("-x", f"V{index}={text}")]
    show = "print(json.dumps([sys.argv[1:], [os.getenv(f'V{i}') for i in range(10)]]))"
    ranks = by_rank(run("--hosts", "a,b", *flags, *python(show), *AWKWARD))
    assert ranks == [[AWKWARD, AWKWARD]] * 2


def test_users_ports_and_the_ssh_config_apply(cluster, run):
    config = f"Host alias\nHostName c\nUser ada\nPort {SECOND_SSH_PORT}\n"
    cluster.ssh_config.write_text(config + cluster.ssh_config.read_text())
    (cluster.folder / "hosts").write_text(f"ada@b\n10.77.0.2 port={SECOND_SSH_PORT}\nalias\n")
    expected = ["b ada 22", "b root 2222", "c ada 2222"]
    assert said(run("--hostfile", cluster.folder / "hosts", *WHERE)) == expected
    assert said(run("--hosts", "b", "--rsh", "ssh -o 'Port 2222'", *WHERE)) == ["b root 2222"]


def test_agents_start_in_parallel(run, tmp_path):
    both_called = f"touch {tmp_path}/$0; until [ -e {tmp_path}/b -a -e {tmp_path}/c ]; do :; done"
    rsh = f"sh -c '{both_called}; exec ssh $0 \"$1\"'"
    assert said(run("--hosts", "b,c", "--rsh", rsh, "hostname")) == ["b", "c"]


def test_a_prefix_wraps_every_agent_and_any_path_survives_the_shell(cluster, stretto, tmp_path):
    odd = shutil.copy(stretto, tmp_path / "it's $(a) b!\\")
    prefix = "env 'INSIDE=a \"box\" $HOME'"
    flags = ["--hosts", "a,b", "--command-prefix", prefix]
    result = cluster.hosts[0].run(odd, "run", *flags, "printenv", "INSIDE")
    assert said(result) == ['a "box" $HOME'] * 2


def test_a_fixed_port_is_all_that_a_firewall_must_open(cluster, run):
    cluster.hosts[1].shell("""
        ip address flush dev net-b to fd77::/64
        ip rule add pref 1 ipproto tcp dport 7000 lookup main
        ip rule add pref 2 ipproto tcp sport 22 lookup main
        ip rule add pref 3 ipproto tcp prohibit""")
    line = complaint(run("--hosts", "b", "true"), 1)
    assert "the agent on b did not start" in line
    assert "--port" in line
    assert "10.77.0.1: Permission denied" in line
    for _ in range(2):
        assert said(run("--hosts", "b", "--port", 7000, "hostname")) == ["b"]


@pytest.mark.parametrize("hosts", ["a:2,b:2", "b,c:2,localhost", "b:4", "[fd77::2]:2,a,fd77::3"])
def test_the_interface_comes_from_the_route(cluster, run, rank_program, hosts):
    if "fd77" in hosts and "fd77" not in cluster.hosts[0].shell("ip address"):
        pytest.skip("this kernel has no IPv6")
    assert outcome(run("--hosts", hosts, rank_program, "sum")) == sums(4)
    show = "echo net-$(hostname) $GLOO_SOCKET_IFNAME $NCCL_SOCKET_IFNAME"
    for line in said(run("--hosts", hosts, "sh", "-c", show)):
        name = line.split()[0]
        assert line == (name if hosts == "b:4" else f"{name} {name} ={name}")


def test_an_interface_in_nccls_configuration_file_is_left_to_count(run, tmp_path):
    (tmp_path / "nccl.conf").write_text("NCCL_SOCKET_IFNAME=ib0\n")
    show = ["sh", "-c", "echo ${NCCL_SOCKET_IFNAME-unset}"]
    result = run("--hosts", "a,b", *show, env={"NCCL_CONF_FILE": str(tmp_path / "nccl.conf")})
    assert said(result) == ["unset"] * 2


def test_an_address_chooses_among_networks(cluster, run, rank_program):
    a, b, _ = cluster
    join = ["ip", "link", "add", "fast", "netns", a.init, "type", "veth", "peer", "name", "fast"]
    os.spawnvp(os.P_WAIT, "nsenter", ["nsenter", f"-t{b.init}", "-n", *map(str, join)])
    for number, host in enumerate((a, b), 1):
        host.shell(f"ip address add 10.88.0.{number}/24 dev fast; ip link set fast up")
    show = ["printenv", "NCCL_SOCKET_IFNAME"]
    assert said(run("--hosts", "a,b", *show)) == ["=net-a", "=net-b"]
    assert said(run("--hosts", "a,10.88.0.2", *show)) == ["=fast"] * 2
    assert said(run("--hosts", "a,b", "--address", "10.88.0.1", *show)) == ["=fast"] * 2
    assert said(run("--hosts", "a,b", *show, env={"NCCL_SOCKET_IFNAME": "x"})) == ["x"] * 2
    cluster.cut(b)
    assert outcome(run("--hosts", "a,10.88.0.2", rank_program, "sum")) == sums(2)


def test_a_host_may_be_on_a_bridge(cluster, run, rank_program):
    cluster.hosts[1].shell("""
        ip link add br0 up type bridge
        ip address flush net-b
        ip link set net-b master br0
        ip address add 10.77.0.2/24 dev br0""")
    assert outcome(run("--hosts", "a,b", rank_program, "sum")) == sums(2)


def test_each_host_keeps_its_own_visible_devices(cluster, run):
    config = 'Host b\nSetEnv "CUDA_VISIBLE_DEVICES=GPU-aa, GPU-bb, GPU-cc"\n'
    cluster.ssh_config.write_text(config + cluster.ssh_config.read_text())
    here = {"CUDA_VISIBLE_DEVICES": "2,6,7"}
    ranks = by_rank(run("--hosts", "a:3,b:3,c", "--exclude", "a:0,1@b:1", *ENVIRONMENT, env=here))
    expected = ["7", "GPU-aa,GPU-cc", "GPU-aa,GPU-cc", "2,6,7"]
    assert [rank["CUDA_VISIBLE_DEVICES"] for rank in ranks] == expected
    line = complaint(run("--hosts", "c,b:4", "echo", "started"), 2)
    assert line.startswith("stretto: b needs 4 GPUs")


def test_torch_distributed_finds_its_way(run):
    code = "import torch.distributed as d; d.init_process_group('gloo'); d.barrier(); print('met')"
    result = run("--hosts", "a,b", sys.executable, "-c", code + "; d.destroy_process_group()")
    assert outcome(result)[:2] == (0, ["[rank 0] met", "[rank 1] met"]), result.stderr


@pytest.mark.parametrize("hosts", ["b:24", "a,b:23"])
def test_many_ranks_fit_in_64_mb_of_shared_memory(run, rank_program, hosts):
    status, lines, report = outcome(run("--hosts", hosts, rank_program, "sum"))
    assert (status, lines, report) == (0, sorted(sums(24)[1]), "")


@pytest.mark.parametrize(
    ("host", "cause"),
    [
        ("10.77.0.3 port=1", "Connection refused"),
        ("nowhere", "Could not resolve hostname nowhere"),
        ("nobody@c", "Permission denied"),
    ],
)
def test_a_failure_of_ssh_is_reported_in_its_words(cluster, run, host, cause):
    (cluster.folder / "hosts").write_text(f"{BLACK_HOLE}\nb\n{host}")
    flags = ["--hostfile", cluster.folder / "hosts", "--start-timeout", 600]
    line = complaint(run(*flags, "echo", "started"), 1)
    assert f"the agent on {host.split()[0].removeprefix('nobody@')} did not start" in line
    assert cause in line


def test_hosts_that_never_answer_are_named_within_15_seconds(cluster, run):
    cluster.cut(cluster.hosts[2])
    cluster.hosts[0].shell("ip neighbour replace 10.77.0.3 lladdr 02:00:00:00:00:03 dev net-a")
    start = time.monotonic()
    line = complaint(run("--hosts", f"a,{BLACK_HOLE},b,c", "echo", "started"), 1)
    assert time.monotonic() - start < 15
    assert f"the agent on {BLACK_HOLE} did not start in 12 s, nor did that on c;" in line
    assert cluster.processes() == {}


def test_what_another_host_lacks_is_named(cluster, run, stretto, tmp_path):
    (tmp_path / "work").mkdir()
    program = shutil.copy("/bin/true", tmp_path)
    cluster.hosts[1].shell(f"mount -t tmpfs tmpfs {tmp_path}")
    line = complaint(run("--hosts", "a,b", "true", cwd=tmp_path / "work"), 2)
    assert line.startswith(f'stretto: on b: cannot enter the working folder "{tmp_path}/work"')
    assert f'on b: cannot run "{program}"' in complaint(run("--hosts", "a,b", program), 2)
    moved = shutil.copy(stretto, tmp_path)
    line = complaint(cluster.hosts[0].run(moved, "run", "--hosts", "b", "true"), 1)
    assert "the agent on b did not start" in line
    assert f"{moved}: not found" in line
