"""Two hosts made of namespaces, joined by a link of limited speed that leads nowhere else."""

import os
import shutil
import subprocess
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from contest import Missing

ADDRESSES = ["10.78.0.1", "10.78.0.2"]
INTERFACE = "slow"
NAMESPACES = ["--net", "--uts", "--ipc", "--mount"]
# With a boot id of its own, UCX does not reach for shared memory. It lasts until its input closes.
BOOT = """
hostname "$1"
mount -t sysfs sysfs /sys
mount --bind "$2" /proc/sys/kernel/random/boot_id
ip link set lo up
echo up
read -r _
"""
PLUG_IN = f"""
ip address add "$1/24" dev {INTERFACE}
ip link set {INTERFACE} up
tc qdisc add dev {INTERFACE} root tbf rate "$2" burst 1mb latency 50ms
"""
# The kernel reports a carrier up to a second late, and UCX passes over a link that has none.
AWAIT_CARRIER = f"""
for _ in $(seq 100); do grep -qx up /sys/class/net/{INTERFACE}/operstate && exit; sleep 0.05; done
echo it has no carrier >&2 && exit 1
"""


def entering(holder: int) -> list[str]:
    return ["nsenter", f"--target={holder}", *NAMESPACES]


@dataclass(frozen=True)
class SlowLink:
    holders: list[int]

    def on(self, host: int, words: list[str]) -> list[str]:
        return [*entering(self.holders[host]), *words]

    def sent_bytes(self) -> int:
        """By the first host, as its kernel counts them."""
        counters = Path(f"/proc/{self.holders[0]}/net/dev").read_text()
        return int(counters.partition(f"{INTERFACE}:")[2].split()[8])

    def remote_shell(self) -> str:
        """For `--rsh` on the first host. It is called as ssh is, and always enters the second."""
        return f"""sh -c '{" ".join(entering(self.holders[1]))} sh -c "$1"'"""


def set_up(words: list[str]) -> None:
    result = subprocess.run(words, capture_output=True, text=True, check=False)
    if result.returncode:
        raise Missing(f"the link could not be made: {result.stderr.strip()}")


@contextmanager
def slow_link(folder: Path, rate: str) -> Iterator[SlowLink]:
    """`rate` is as tc takes it, such as "2gbit"."""
    if os.geteuid() != 0 or not all(map(shutil.which, ["ip", "tc", "unshare", "nsenter"])):
        raise Missing("namespaces need root, iproute2 and util-linux")
    with ExitStack() as stack:
        holders = []
        for name in ("near", "far"):
            (folder / name).write_text(f"{uuid.uuid4()}\n")
            boot = ["unshare", *NAMESPACES, "sh", "-ec", BOOT, "sh", name, str(folder / name)]
            holder = subprocess.Popen(boot, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            stack.enter_context(holder)
            if not holder.stdout or holder.stdout.readline() != b"up\n":
                raise Missing("namespaces are not allowed")
            holders.append(holder.pid)
        link = SlowLink(holders)
        cable = f"ip link add {INTERFACE} type veth peer name {INTERFACE} netns {holders[1]}"
        set_up(link.on(0, cable.split()))
        for host, address in enumerate(ADDRESSES):
            set_up(link.on(host, ["sh", "-ec", PLUG_IN, "sh", address, rate]))
        for host in range(len(ADDRESSES)):
            set_up(link.on(host, ["sh", "-c", AWAIT_CARRIER]))
        yield link
