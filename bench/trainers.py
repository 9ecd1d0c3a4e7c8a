"""Starts `stretto train` or a peer on some work, and follows its metrics.jsonl."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from contest import Missing
from processes import PATIENCE_SECONDS, ROOT, Command, Processes
from slow_link import ADDRESSES, INTERFACE, SlowLink, slow_link

RANKS = 2
BUILD = Path(os.environ["STRETTO_BUILD_DIR"])
STRETTO = BUILD / "bin/stretto"
# A contestant is paused while others take their turns.
HEARTBEAT_TIMEOUT = "3600"
# glibc keeps what is freed, in huge pages, rather than fault it in again at every step.
TUNED_MALLOC = f"glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={2**40}:glibc.malloc.hugetlb=1"
OF_LIBRARIES = ("fairscale", "deepspeed", "trainer", "llama", "mixtral")


@dataclass(frozen=True)
class Work:
    layers: int
    width: int
    seq_len: int
    global_batch: int
    micro_batch: int | None = None
    # The speed of the link between two hosts, or None for one host.
    link: str | None = None
    # Every trainer then starts from the same weights, and takes the same batches.
    is_repeatable: bool = False

    def flags(self, folder: Path) -> list[str]:
        config = {"model_type": "gpt2", "activation_function": "gelu_new", "vocab_size": 256}
        config |= {"n_layer": self.layers, "n_embd": self.width, "n_head": self.width // 64}
        config |= {"n_positions": self.seq_len, "attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
        (folder / "config.json").write_text(json.dumps(config))
        model = Path(folder_with_weights(json.dumps(config)).name) if self.is_repeatable else folder
        flags = {"model": model, "data": ROOT / "LICENSE", "out": folder / "run", "steps": 10**6}
        flags |= {"seq-len": self.seq_len, "global-batch": self.global_batch}
        flags |= {"micro-batch": self.micro_batch} if self.micro_batch else {}
        words = [f"--{name}={value}" for name, value in flags.items()]
        return [*words, "--threads=1", *["--no-shuffle"] * self.is_repeatable]


@cache
def folder_with_weights(config: str) -> tempfile.TemporaryDirectory[str]:
    folder = tempfile.TemporaryDirectory()
    Path(folder.name, "config.json").write_text(config)
    words = [sys.executable, "-m", "peers.models", folder.name]
    subprocess.run(words, env=os.environ | python_variables("lo"), check=True)
    return folder


@dataclass(frozen=True)
class Stretto:
    flags: list[str]
    ranks: int = RANKS

    def commands(self, work: list[str], link: SlowLink | None) -> list[Command]:
        words = [
            str(STRETTO),
            "train",
            *([f"-n{self.ranks}"] if self.ranks else []),
            "--device=cpu",
            f"--heartbeat-timeout={HEARTBEAT_TIMEOUT}",
            *work,
            *self.flags,
        ]
        if link:
            hosts = [f"--hosts=localhost:1,{ADDRESSES[1]}:1", f"--rsh={link.remote_shell()}"]
            words = link.on(0, words + hosts)
        return [Command(words)]


@dataclass(frozen=True)
class Peer:
    name: str
    under_torchrun: bool = False
    restartable: bool = False
    backend: str = "gloo"
    # Flags of `stretto run`, if that starts it.
    launch: tuple[str, ...] = ()

    def commands(self, work: list[str], link: SlowLink | None) -> list[Command]:
        program = ["-m", "peers", self.name, f"--backend={self.backend}", *work]
        program += ["--restartable"] * self.restartable
        variables = python_variables(INTERFACE if link else "lo", *installed(self.name))
        if self.launch:
            words = [str(STRETTO), "run", f"-n{RANKS}", *self.launch, "--", sys.executable]
            return [Command([*words, *program], variables)]
        if self.under_torchrun:
            flags = f"--nproc-per-node={RANKS} --max-restarts=1 --monitor-interval=0.01"
            meeting = "--local-addr=127.0.0.1 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0"
            variables["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # Or most restarts fail.
            return [Command(["torchrun", *flags.split(), *meeting.split(), *program], variables)]
        variables |= meeting_at(ADDRESSES[0] if link else "127.0.0.1")
        variables["LOCAL_WORLD_SIZE"] = "1" if link else str(RANKS)
        words = [sys.executable, *program]
        return [
            Command(
                link.on(rank, words) if link else words,
                variables | {"RANK": str(rank), "LOCAL_RANK": "0" if link else str(rank)},
            )
            for rank in range(RANKS)
        ]


def python_variables(interface: str, *libraries: Path) -> dict[str, str]:
    return {
        "PYTHONPATH": os.pathsep.join(map(str, [ROOT / "bench", BUILD / "python", *libraries])),
        "GLIBC_TUNABLES": TUNED_MALLOC,
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": interface,
        "DS_ACCELERATOR": "cpu",
        "STRETTO_HEARTBEAT_TIMEOUT": HEARTBEAT_TIMEOUT,
        "STRETTO_STALL_TIMEOUT": HEARTBEAT_TIMEOUT,
    }


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def meeting_at(address: str) -> dict[str, str]:
    return {"MASTER_ADDR": address, "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(RANKS)}


def installed(peer: str) -> list[Path]:
    """The folders of what a peer needs beyond PyTorch, which are filled on first use."""
    if not peer.startswith(OF_LIBRARIES):
        return []
    words = [sys.executable, str(ROOT / "tools/libraries.py")]
    result = subprocess.run(words, capture_output=True, text=True, check=False)
    if result.returncode:
        raise Missing(f"pip could not install it: {result.stderr.strip()[-300:]}")
    return [Path(result.stdout.strip())]


@dataclass(frozen=True)
class Run:
    processes: Processes
    metrics: Path
    start: float
    link: SlowLink | None

    def steps(self) -> list[dict[str, float]]:
        lines = self.metrics.read_text().split("\n")[:-1] if self.metrics.exists() else []
        return [json.loads(line) for line in lines]

    def last_step(self) -> int:
        lines = self.metrics.read_text().rsplit("\n", 2) if self.metrics.exists() else []
        return int(json.loads(lines[-2])["step"]) if len(lines) > 1 else 0

    def wait_for(self, step: int, poll_seconds: float = 0.05) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self.last_step() < step:
            self.processes.check(deadline)
            time.sleep(poll_seconds)


@contextmanager
def running(trainer: Stretto | Peer, work: Work) -> Iterator[Run]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        link = stack.enter_context(slow_link(folder, work.link)) if work.link else None
        commands = trainer.commands(work.flags(folder), link)
        start = time.monotonic()
        grace_seconds = 5 if isinstance(trainer, Stretto) or trainer.launch else 0
        processes = stack.enter_context(Processes(commands, folder / "log", grace_seconds))
        yield Run(processes, folder / "run/metrics.jsonl", start, link)
