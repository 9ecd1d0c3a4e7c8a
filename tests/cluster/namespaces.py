"""Hosts made of namespaces, each with a real sshd, on a network that leads nowhere else.

A host has its own name, processes, network, boot id and 64 MB /dev/shm, and shares all other files.
Like real ones, each has a Docker bridge at 172.17.0.1, and resolves its own name to 127.0.1.1.
A host lasts while this process holds its input open, so none can outlive the tests.
"""

import contextlib
import os
import shutil
import subprocess
import time
import uuid
from pathlib import Path

PATIENCE = 120
# `./dev test` brings its own.
SSHD = shutil.which("sshd") or "/usr/sbin/sshd"
SECOND_SSH_PORT = 2222
# Packets to it vanish.
BLACK_HOLE = "10.77.0.99"
NOBODY = "02:00:00:00:00:99"
UNSHARE = ["unshare", "--net", "--uts", "--ipc", "--mount", "--pid", "--fork", "--mount-proc"]

BOOT = """
hostname "$1"
mount -t sysfs sysfs /sys
mount -t tmpfs -o size=64m tmpfs /dev/shm
mount -t tmpfs tmpfs /run
mkdir /run/sshd /run/var
# conda's sshd needs this folder, which is made without touching the machine's /var.
if [ ! -d /var/empty ]; then
    mount --rbind /var /run/var
    mount -t tmpfs -o mode=755 tmpfs /var
    ln -s /run/var/* /var
    mkdir -m 755 /var/empty
fi
mount --bind boot_id /proc/sys/kernel/random/boot_id
for file in hosts passwd shadow; do mount --bind $file /etc/$file; done
ip link set lo up
echo up
read -r _
"""


def why_no_hosts():
    """What this machine lacks, or None."""
    if os.geteuid() != 0:
        return "making hosts in network namespaces needs root"
    if not shutil.which(SSHD):
        return "sshd is missing: run the tests through ./dev test"
    for tool, package in {"ip": "iproute2", "unshare": "util-linux"}.items():
        if not shutil.which(tool):
            return f"{tool} is missing: install {package}"
    attempt = subprocess.run([*UNSHARE, "true"], capture_output=True, text=True, check=False)
    return f"namespaces are not allowed: {attempt.stderr.strip()}" if attempt.returncode else None


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def children_of(process):
    listed = subprocess.run(["ps", "-o", "pid=", "--ppid", str(process)], stdout=subprocess.PIPE)
    return [int(child) for child in listed.stdout.split()]


class Host:
    def __init__(self, cluster, name, number):
        self.name = name
        self.address = f"10.77.0.{number}"
        self.address6 = f"fd77::{number}"
        self.mac = f"02:77:00:00:00:{number:02x}"
        self.interface = f"net-{name}"
        self.folder = cluster.folder / name
        self.folder.mkdir(exist_ok=True)
        others = [
            f"10.77.0.{n} {other}\n" for n, other in enumerate(cluster.names, 1) if other != name
        ]
        files = {
            "boot_id": f"{uuid.uuid4()}\n",
            "hosts": f"127.0.0.1 localhost\n127.0.1.1 {name}\n" + "".join(others),
            "passwd": "".join(f"{user}:*:0:0::{cluster.home}:/bin/sh\n" for user in ("root", "ada"))
            + "sshd:*:65534:65534::/run/sshd:/bin/false\n",
            "shadow": "root:*:::::::\nada:*:::::::\n",
        }
        for file, text in files.items():
            (self.folder / file).write_text(text)
        self._holder = subprocess.Popen(
            [*UNSHARE, "sh", "-ec", BOOT, "sh", name],
            cwd=self.folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline() == b"up\n"
        (self.init,) = children_of(self._holder.pid)

    def start(self, *command, cwd="/", env=None, **options):
        """Starts a command on this host, with `env` added to this process's variables."""
        entry = ["nsenter", f"--target={self.init}", "--net", "--uts", "--ipc", "--mount", "--pid"]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("SSH_", "SLURM_", "CUDA_VISIBLE"))
        }
        return subprocess.Popen(
            [*entry, "env", f"--chdir={cwd}", *map(str, command)],
            env=inherited | (env or {}),
            text=True,
            **(pipes | options),
        )

    def run(self, *command, **options):
        process = self.start(*command, **options)
        out, err = process.communicate(timeout=PATIENCE)
        return subprocess.CompletedProcess(command, process.returncode, out, err)

    def shell(self, script):
        """Runs a script that must succeed, and returns its output."""
        result = self.run("sh", "-ec", script)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def processes(self):
        """The names of all that a test has left running here, by their ids outside the host."""
        namespace = os.readlink(f"/proc/{self.init}/ns/pid")
        found = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.readlink(folder / "ns/pid") != namespace:
                    continue
                line = (folder / "cmdline").read_bytes()
                if line and int(folder.name) != self.init and b"[listener]" not in line:
                    found[int(folder.name)] = (folder / "comm").read_text().strip()
        return found

    def power_off(self):
        """Ends every process here, and drops its memory."""
        if self._holder.returncode is None:
            self._holder.communicate(timeout=PATIENCE)


class Cluster:
    """Unpacks into its hosts. Run launchers on one of them: nothing else can reach them."""

    def __init__(self, folder, names=("a", "b", "c")):
        self.folder = folder
        self.names = names
        self.home = folder / "home"
        self.ssh_config = self.home / ".ssh" / "config"
        self._make_keys()
        self.switch = Host(self, "switch", 254)
        self.switch.shell("ip link add switch up type bridge")
        self.hosts = [Host(self, name, number) for number, name in enumerate(names, 1)]
        for host in self.hosts:
            self._plug_in(host)

    def __iter__(self):
        return iter(self.hosts)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for host in [*self.hosts, self.switch]:
            host.power_off()

    def cut(self, host):
        """From now on its packets vanish, and it is not told."""
        self.switch.shell(f"ip link set to-{host.name} nomaster")

    def mend(self, host):
        self.switch.shell(f"ip link set to-{host.name} master switch")

    def part(self, one, other):
        """Packets between these two vanish, and all others still arrive."""
        for host, peer in (one, other), (other, one):
            host.shell(f"ip neighbour replace {peer.address} lladdr {NOBODY} dev {host.interface}")

    def rejoin(self, one, other):
        for host, peer in (one, other), (other, one):
            host.shell(f"ip neighbour delete {peer.address} dev {host.interface}")

    def power_on(self, old):
        """Boots a host that was powered off, and returns it."""
        place = self.hosts.index(old)
        self.switch.run("ip", "link", "delete", f"to-{old.name}")
        self.hosts[place] = Host(self, old.name, place + 1)
        self._plug_in(self.hosts[place])
        return self.hosts[place]

    def processes(self):
        return {host.name: left for host in self.hosts if (left := host.processes())}

    def _make_keys(self):
        keys = self.ssh_config.parent
        keys.mkdir(parents=True)
        for key in (keys / "id_ed25519", self.folder / "host_key"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        shutil.copy(keys / "id_ed25519.pub", keys / "authorized_keys")
        (keys / "known_hosts").write_text("any " + (self.folder / "host_key.pub").read_text())
        # The default key exchange takes a tenth of a second.
        self.ssh_config.write_text("Host *\nHostKeyAlias any\nKexAlgorithms curve25519-sha256\n")
        self.ssh_config.chmod(0o600)

    def _plug_in(self, host):
        self.switch.shell(f"ip link add to-{host.name} up master switch type veth peer name spare")
        move = ["ip", "link", "set", "spare", "netns", str(host.init)]
        subprocess.run(["nsenter", f"--target={self.switch.init}", "--net", *move], check=True)
        (host.folder / "sshd_config").write_text(
            f"Port 22\nPort {SECOND_SSH_PORT}\nHostKey {self.folder}/host_key\n"
            "StrictModes no\nPasswordAuthentication no\nPidFile /run/sshd.pid\nAcceptEnv *\n"
        )
        host.shell(f"""
            ip link add docker0 up type veth peer name container
            ip link set container up
            ip address add 172.17.0.1/16 dev docker0
            ip link set spare name {host.interface} address {host.mac} up
            ip address add {host.address}/24 dev {host.interface}
            ip address add {host.address6}/64 dev {host.interface} nodad 2>/dev/null || true
            ip neighbour add {BLACK_HOLE} lladdr {NOBODY} dev {host.interface}
            {SSHD} -f {host.folder}/sshd_config -E {host.folder}/sshd.log
            while [ ! -s /run/sshd.pid ]; do sleep 0.01; done
        """)
        # A port carries nothing until the bridge has seen its link come up.
        eventually(
            lambda: "forwarding" in self.switch.shell(f"bridge link show dev to-{host.name}")
        )
