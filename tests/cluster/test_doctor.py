"""`stretto doctor` on real hosts, and the checks that every job makes as it starts."""

import os
import platform
import re
import signal
from pathlib import Path

import pytest
import torch
from namespaces import BLACK_HOLE, eventually


def rows_of(result):
    """The table's rows, as (state, check, hosts, found, remedy)."""
    heading, *lines, _, _ = result.stdout.splitlines()
    starts = [heading.index(title) for title in ("STATE", "CHECK", "HOSTS", "FOUND")]
    rows = []
    for line in lines:
        cells = [line[a:b].strip() for a, b in zip(starts, [*starts[1:], None], strict=True)]
        if cells[0]:
            rows.append([*cells, ""])
        else:
            rows[-1][4] += cells[3]
    assert all(bool(row[4]) == (row[0] != "ok") for row in rows), result.stdout
    return rows


def found(result, check):
    return {row[2]: row[3] for row in rows_of(result) if row[1] == check}


def faults(result):
    assert (result.returncode, result.stderr) == (1, "")
    return {(row[1], row[2]): row[3] for row in rows_of(result) if row[0] == "FAULT"}


@pytest.fixture
def doctor(cluster, stretto, tmp_path):
    return lambda *words: cluster.hosts[0].run(stretto, "doctor", *words, cwd=tmp_path)


@pytest.fixture
def odd_host(cluster, stretto, other_builds):
    """Gives host b other builds of everything. Returns the name of this build of Stretto."""
    folder = Path(stretto).parent
    for name in ("stretto-rank", "stretto-probe"):
        program = (folder / name).read_bytes()
        (build,) = set(re.findall(rb"\d+\.\d+\.\d+\+[0-9a-f]{8}", program))
        (cluster.folder / name).write_bytes(program.replace(build, build[:-8] + b"00000000"))
        (cluster.folder / name).chmod(0o755)
        cluster.hosts[1].shell(f"mount --bind '{cluster.folder / name}' '{folder / name}'")
    config = f"Host b\nSetEnv LD_PRELOAD={other_builds}\n"
    cluster.ssh_config.write_text(config + cluster.ssh_config.read_text())
    return build.decode()


def test_healthy_hosts(cluster, doctor, tmp_path):
    result = doctor("--hosts", "a,b:2,c", "--folder", ".")
    assert (result.returncode, result.stderr) == (0, ""), result.stdout
    assert found(result, "access") == {"a": "this host", "b, c": "ssh"}
    assert found(result, "LibTorch") == {"a, b, c": torch.__version__.partition("+")[0]}
    assert found(result, "glibc") == {"a, b, c": platform.libc_ver()[1]}
    assert found(result, "Python") == {"a, b, c": platform.python_version()}
    for check in ("Stretto", "UCX", "libstdc++"):
        assert re.match(r"\d+\.\d+\.\d+", found(result, check)["a, b, c"])
    for check in ("CUDA", "cuDNN", "NCCL", "NVIDIA driver", "GPUs", "reaches launcher"):
        assert list(found(result, check)) == ["a, b, c"]
    assert set(found(result, "/dev/shm").values()) <= {"63 MiB free", "64 MiB free"}
    assert found(result, "interface") == {host.name: host.interface for host in cluster}
    assert found(result, "transport") == {"a, b, c": "tcp"}
    for host, peer in ("ab", "bc", "ca"):
        assert re.fullmatch(rf"to {peer}: [\d.]+ us one way, \d+ MB/s", found(result, "link")[host])
    assert "is shared" in found(result, "shared folder")["a, b, c"]
    assert "\n3 hosts: no faults, " in result.stdout
    assert (os.listdir(tmp_path), cluster.processes()) == ([], {})


def test_one_host_is_measured_through_shared_memory(doctor):
    result = doctor()
    assert result.returncode == 0, result.stdout
    assert re.search("sysv|posix", found(result, "transport")["localhost"])


def test_the_bandwidth_is_that_of_the_link(cluster, doctor):
    cluster.hosts[1].shell("tc qdisc add dev net-b root tbf rate 80mbit burst 16kb latency 50ms")
    link = found(doctor("--hosts", "a,b"), "link")["b"]
    assert int(re.search(r"(\d+) MB/s", link)[1]) <= 11


def test_each_bad_host_is_named_and_hides_no_other(cluster, doctor):
    cluster.hosts[2].shell("""
        ip address flush dev net-c to fd77::/64
        ip rule add pref 1 ipproto tcp sport 22 lookup main
        ip rule add pref 2 ipproto tcp prohibit""")
    result = doctor("--hosts", f"a,{BLACK_HOLE},b,c", "--start-timeout", 5)
    assert list(faults(result)) == [("access", BLACK_HOLE), ("reaches launcher", "c")]
    assert list(found(result, "link")) == ["a", "b"]


def test_missing_programs_and_folders(cluster, doctor, stretto, tmp_path):
    _, b, c = cluster
    b.shell(f"mount -t tmpfs tmpfs '{tmp_path}'")
    b.shell(f"mount --bind /bin/false '{stretto}-rank'")
    c.shell(f"mount -t tmpfs tmpfs '{Path(stretto).parent}'")
    result = doctor("--hosts", "a,b,c", "--folder", tmp_path)
    assert set(faults(result)) == {("programs", "b"), ("programs", "c"), ("shared folder", "b")}


def test_a_link_that_only_the_launcher_cannot_see_is_broken(cluster, doctor):
    _, b, c = cluster
    b.shell(f"ip route add prohibit {c.address}")
    broken = faults(doctor("--hosts", "a,b,c"))
    assert broken["link", "b"].startswith("to c: ")
    assert ("link", "a") not in broken


def test_the_doctor_lists_builds_that_differ(doctor, odd_host):
    expected = {"LibTorch": "2.11.0", "UCX": "1.17.0", "CUDA": "12.4"}
    expected["Stretto"] = odd_host[:-8] + "00000000"
    result = doctor("--hosts", "a,b,c")
    listed = faults(result)
    assert listed == {(check, "b"): version for check, version in expected.items()}
    assert found(result, "NCCL")["b"] == "2.26.2"
    assert list(found(result, "link")) == ["a", "c"]


def test_a_host_with_fewer_gpus_than_slots(cluster, doctor, other_builds):
    cluster.hosts[1].shell("""
        mkdir /run/dev && mount -t tmpfs tmpfs /run/dev && cd /run/dev
        cp -a /dev/null /dev/urandom . && mkdir shm && touch nvidia0 nvidia1 nvidiactl
        mount --bind /run/dev /dev
        mount -t tmpfs tmpfs /proc/driver && mkdir -p /proc/driver/nvidia/gpus/0000:01:00.0
        cd /proc/driver/nvidia
        echo 'NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.54.15  Tue Mar  5' >version
        printf 'Model: \t\t NVIDIA H100\nIRQ: 1\n' >gpus/0000:01:00.0/information""")
    limit = ["--command-prefix", "prlimit --memlock=65536"]
    result = doctor("--hosts", "b:4", "-x", f"LD_PRELOAD={other_builds}", *limit)
    assert "at most 64 KiB" in found(result, "locked memory")["b"]
    assert faults(result) == {("GPUs", "b"): "2 NVIDIA H100, for 4 ranks"}
    assert found(result, "NVIDIA driver") == {"b": "550.54.15"}


def test_a_mistake_in_the_call_is_not_blamed_on_a_host(doctor):
    for flag in ("--folder", "--rsh", "--address"):
        result = doctor("--hosts", "b", flag, "/missing")
        assert (result.returncode, result.stdout) == (2, "")
        assert "/missing" in result.stderr


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_job_on_different_builds_ends_before_it_trains(
    cluster, stretto, odd_host, tmp_path, device
):
    flags = ["--hosts", "a,b", "--device", device, "--out", tmp_path / "run"]
    result = cluster.hosts[0].run(stretto, "demo", *flags)
    (report,) = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (1, "")
    assert report.startswith("stretto: hosts have different builds of ")
    assert f"Stretto ({odd_host[:-8]}00000000 on b; {odd_host} on a)" in report
    for odd in ("LibTorch (2.11.0 on b; ", "UCX (1.17.0 on b; ", "CUDA (12.4 on b; "):
        assert odd in report
    assert ("NCCL (2.26.2 on b; " in report) == (device == "cuda")
    assert not (tmp_path / "run" / "metrics.jsonl").exists()


def test_an_interrupt_leaves_nothing(cluster, stretto, tmp_path):
    doctor = cluster.hosts[0].start(stretto, "doctor", "--hosts", BLACK_HOLE, cwd=tmp_path)
    eventually(lambda: "ssh" in cluster.hosts[0].processes().values())
    os.kill(
        min(p for p, name in cluster.hosts[0].processes().items() if name == "stretto"),
        signal.SIGINT,
    )
    doctor.communicate(timeout=120)
    assert (doctor.returncode, os.listdir(tmp_path)) == (130, [])
    assert cluster.processes() == {}
