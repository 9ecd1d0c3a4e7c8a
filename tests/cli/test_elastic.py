"""Jobs that grow and shrink with their hostfile, detached jobs, and the bits that they end on."""

import fcntl
import json
import os
import re
import signal
import struct
import subprocess
import sys
from dataclasses import replace

import pytest
from resume_support import Run
from test_faults import HOSTS
from test_run_jobs import PATIENCE, eventually
from train_support import call

LOCAL = HOSTS[2:]
SAME_BITS = ("--reproducible", "--clip", 0.5)

# It edits its own hostfile, and goes on until it has had each size.
SCRIPT = """
import hashlib, sys, torch, stretto
from pathlib import Path
from torch import nn

hostfile, least_steps, *texts = sys.argv[1:]
world = stretto.join()
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(5, 33), nn.Dropout(0.2), nn.Tanh(), nn.Linear(33, 1))
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
engine = stretto.wrap(model, optimizer, reproducible=True, clip=0.5)
checkpointer = stretto.Checkpointer(engine)
step = checkpointer.restore()
if world.rank == 0 and world.restarts < len(texts):
    Path(hostfile).write_text(texts[world.restarts])
while step < int(least_steps) or world.restarts < len(texts):
    step += 1
    rows = torch.randn(7, 3, 6, generator=torch.Generator().manual_seed(step))
    engine.run([(each[:, :5], each[:, 5:]) for each in rows], nn.functional.mse_loss)
    optimizer.step()
    optimizer.zero_grad()
    checkpointer.step()
weights = b"".join(each.numpy().tobytes() for each in engine.state_dict().values())
if world.rank == 0:
    print(step, hashlib.sha256(weights).hexdigest())
"""

MOVING = """
import os, sys, torch, stretto
from pathlib import Path

hostfile, host = Path(sys.argv[1]), os.environ["OWN_HOST"]
world, model = stretto.join("cpu"), torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters())
checkpointer = stretto.Checkpointer(stretto.wrap(model, optimizer), hostfile.with_name(host))
step = checkpointer.restore()
if world.rank == 0:
    print(f"{host}: {world.size} ranks from step {step}")
    hostfile.write_text(sys.argv[2])
while world.restarts == 0:
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    checkpointer.step()
"""


@pytest.fixture
def detach(stretto, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    names = []

    def detach(*words):
        result = call(*words[:2], "--detach", *words[2:])
        assert result.returncode == 0, result.stderr
        names.append(result.stdout.strip())
        return names[-1]

    yield detach
    for name in names:
        call(stretto, "stop", name)


@pytest.mark.parametrize(
    "layout",
    [
        "-n 2 --sharding ddp",
        "-n 3 --sharding zero1",
        "-n 4 --sharding zero2 --shard-group 2",
        "-n 5 --recompute",
        "-n 2 --sharding auto",
    ],
)
def test_reproducible_runs_have_the_bits_of_one_rank(job, unbroken, layout):
    job.train(*SAME_BITS, *layout.split())
    (numbers, weights), (expected, expected_weights) = job.bits(), unbroken(*SAME_BITS).bits()
    assert weights == expected_weights
    for line, other in zip(numbers, expected, strict=True):
        assert line.pop("val_loss", 0) == pytest.approx(other.pop("val_loss", 0), rel=1e-12)
        assert line == other


@pytest.mark.parametrize(
    "split", ["--pipeline 2", "--pipeline 2 --schedule zero-bubble", "--tensor 3"]
)
def test_so_do_split_models_on_more_data_ranks(job, unbroken, split):
    ranks = int(split.split()[1])
    job.train(*SAME_BITS, "-n", 2 * ranks, *split.split())
    assert job.bits()[1] == unbroken(*SAME_BITS, "-n", ranks, *split.split()).bits()[1]


def test_a_run_follows_its_hostfile_and_ends_on_the_same_bits(stretto, setting, detach, tmp_path):
    endless = replace(setting, steps=10**6, val_data=None, eval_every=None)
    job, alone = (Run(stretto, endless, tmp_path / name) for name in ("elastic", "alone"))
    hosts = tmp_path / "hosts"
    hosts.write_text("a slots=2\n")
    name = detach(*job.words(*SAME_BITS, "--hostfile", hosts, "--max-ranks", 4, *LOCAL))

    def shows(text):
        return lambda: text in call(stretto, "status", name).stdout

    eventually(shows("step: "))
    output = next((tmp_path / "state").rglob("output"))
    for text in "a slots=", "":
        before = output.read_text().count("the job keeps its hosts")
        hosts.write_text(text)
        eventually(lambda n=before: output.read_text().count("the job keeps its hosts") > n)
    # The second edit takes two hosts away at once, which a snapshot does not outlast.
    for text, ranks in [
        ("a slots=2\r\nb slots=1\r\nc slots=5\r\n", "4 on a:2, b:1, c:1"),
        ("c slots=1", "1 on c:1"),
        ("c slots=1\na slots=2", "3 on c:1, a:2"),
    ]:
        hosts.write_text(text)
        eventually(shows(f"ranks: {ranks}\n"))
    eventually(lambda: len(job.events("restore")) == 3)
    assert call(stretto, "stop", name).stdout == f"{name}: ended with status 143\n"

    assert [each["ranks"] for each in job.events("resize")] == [4, 1, 3]
    assert [each["from"] == "memory" for each in job.events("restore")] == [True, False, True]
    assert job.events("failure") == []
    last = job.numbers()[-1]["step"]
    alone.train(*SAME_BITS, "--stop-at", last)
    assert job.numbers() == alone.numbers()
    shares = re.findall(r"([\d.]+)%", re.search("stretto: goodput.*", output.read_text())[0])
    assert sum(map(float, shares)) == pytest.approx(100, abs=0.4)


@pytest.mark.parametrize(
    ("text", "flags", "words"),
    [
        ("a slots=3", ["-x", "CUDA_VISIBLE_DEVICES=0,1"], "a needs 3 GPUs"),
        ("b slots=2", [], "the new hosts cannot see step"),
    ],
)
def test_a_resize_that_fails_goes_back_to_the_old_hosts(stretto, tmp_path, text, flags, words):
    hosts = tmp_path / "hosts"
    hosts.write_text("a slots=2")
    # Each host has a folder of its own.
    shell = """sh -c 'export OWN_HOST=$0; exec sh -c "$1"'"""
    flags = [*flags, "--hostfile", hosts, "--max-ranks", 4, *LOCAL[:2], "--rsh", shell]
    script = ["--threads", 1, "--", sys.executable, "-c", MOVING, hosts, text]
    result = call(stretto, "run", *flags, *script)
    assert (result.returncode, words in result.stderr) == (0, True), result.stderr
    step = re.search(r"resizing after step (\d+)", result.stderr)[1]
    assert result.stdout.endswith(f"[rank 0] a: 2 ranks from step {step}\n")


def test_a_host_that_is_lost_during_a_resize_costs_no_step(job, tmp_path):
    hosts = tmp_path / "hosts"
    hosts.write_text("a\nb\nc")
    flags = ["--hostfile", hosts, "--max-ranks", 3, *LOCAL, "--steps", 10**6]
    job.setting = replace(job.setting, steps=None)
    words = job.words(*flags, "--fault", "lose-host:host=c,in=recovery")
    with subprocess.Popen(words, stdout=subprocess.DEVNULL) as launcher:
        try:
            eventually((job.folder / "metrics.jsonl").exists)
            hosts.write_text("a\nc")
            eventually(lambda: job.events("restore"))
        finally:
            launcher.terminate()
    assert job.events("restart")[0]["hosts"] == ["a", "b"]
    assert job.events("restore")[0]["step"] == job.events("resize")[0]["step"]


def test_so_does_a_python_script_without_a_folder(stretto, tmp_path):
    hosts, events = tmp_path / "hosts", tmp_path / "events"
    hosts.write_text("a slots=2")
    flags = ["--hostfile", hosts, "--max-ranks", 4, "--events", events, *LOCAL]
    script = ["--threads", 1, "--", sys.executable, "-c", SCRIPT, hosts]
    texts = ["a slots=2\nb slots=2", "b slots=1", "b slots=3"]
    elastic = call(stretto, "run", *flags, *script, 200, *texts)
    assert elastic.returncode == 0, elastic.stderr
    assert [json.loads(line)["ranks"] for line in events.read_text().splitlines()] == [4, 1, 3]
    assert elastic.stdout == call(stretto, "run", *script, elastic.stdout.split()[2]).stdout


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_detached_job_outlives_its_launcher(stretto, detach, counting_rank, tmp_path, number):
    name = detach(stretto, "run", "-n2", "--heartbeat-timeout=3", "--", counting_rank, 8, "hold")
    folder = next((tmp_path / "state").rglob(name))
    eventually(lambda: (folder / "output").read_text().count("ready") == 2)
    with (folder / "lock").open() as lock:
        asked = struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 0, 0, 0)
        os.kill(struct.unpack("hhqqi4x", fcntl.fcntl(lock, fcntl.F_GETLK, asked))[-1], number)
    attached = call(stretto, "attach", name)
    assert attached.returncode == 0, attached.stdout
    assert "was lost; restarting on 2 ranks\n[rank 0] from 5 on 2\n" in attached.stdout


@pytest.mark.parametrize("fault", ["flip:rank=1,step=5", "flip:rank=1,step=4,steps=99"])
def test_a_rank_that_computes_wrongly_is_left_out_and_spoils_nothing(job, unbroken, fault):
    flags = ["-n", 3, "--repeat-every", 8, "--checkpoint-every", 1, "--keep", 1, "--fault", fault]
    job.train(*SAME_BITS, *flags)
    (failure,) = job.events("failure")
    assert re.match(
        r"rank 1 \(localhost\) computes wrongly: .*leaving out slot 1", failure["cause"]
    )
    assert job.events("restart")[0]["ranks"] == 2
    # The checks are in the steps 2 and 6.
    assert job.events("restore")[0]["step"] == 2
    assert job.bits()[1] == unbroken(*SAME_BITS).bits()[1]


def test_a_job_whose_saves_are_all_suspect_starts_again(job, unbroken):
    flags = ["-n", 3, "--checkpoint-every", 1, "--fault", "flip:rank=1,step=1"]
    job.train(*SAME_BITS, *flags)
    assert [event["step"] for event in job.events("suspect")] == [0]
    assert (job.folder / "checkpoints/step-1.suspect").is_dir()
    assert job.bits()[1] == unbroken(*SAME_BITS).bits()[1]


def test_a_new_start_does_not_clear_the_steps_that_await_a_check(job, unbroken):
    flags = ["-n", 3, "--repeat-every", 1000, "--checkpoint-every", 1, "--keep", 1]
    job.train(*SAME_BITS, *flags, "--stop-at", 5)
    job.train(*SAME_BITS, *flags, "--resume", "--fault=flip:rank=1,step=7")
    assert [event["step"] for event in job.events("restore")] == [5, 2]
    assert job.bits()[1] == unbroken(*SAME_BITS).bits()[1]


def test_a_detached_job_can_be_followed_and_only_by_its_owner(stretto, detach, tmp_path):
    script = f"echo early; until [ -e {tmp_path}/go ]; do sleep 0.01; done; echo late; exit 7"
    name = detach(stretto, "run", "--", "sh", "-c", script)
    assert call(stretto, "status").stdout == f"{name}: running\n"
    assert next((tmp_path / "state").rglob(name)).stat().st_mode & 0o077 == 0
    with subprocess.Popen([stretto, "attach", name], stdout=subprocess.PIPE, text=True) as attached:
        assert attached.stdout.readline() == "[rank 0] early\n"
        (tmp_path / "go").touch()
        assert attached.stdout.readline() == "[rank 0] late\n"
        assert attached.wait(PATIENCE) == 7
    assert call(stretto, "status", name).stdout.startswith(f"{name}: ended with status 7\n")
    for command in "status", "attach", "stop":
        refused = call(stretto, command, f"../{name}")
        assert (refused.returncode, "had no job" in refused.stderr) == (2, True)


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        (["--max-ranks", 2], 2, "needs --hostfile or --hosts"),
        (["--max-ranks", 2, "--hosts", "a", "-n", 1], 2, "-n cannot go with --max-ranks"),
        (["--detach", "-x", "PATH=/nowhere"], 2, 'cannot run "true"'),
        (["--detach", "--hosts", "a", "--rsh", "false", *LOCAL[:2]], 1, "agent on a did not start"),
    ],
)
def test_a_job_that_cannot_start_says_so(stretto, detach, flags, status, words):
    result = call(stretto, "run", *flags, "--", "true")
    assert (result.returncode, result.stdout, words in result.stderr) == (status, "", True)
    assert call(stretto, "status").stdout == ""
