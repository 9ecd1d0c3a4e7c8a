"""`./dev bench` runs and reports. No test here asserts a speed."""

import json
import subprocess
import sys
from pathlib import Path

MAIN = Path(__file__).resolve().parents[2] / "bench/main.py"


def bench(*arguments):
    command = [sys.executable, MAIN, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)


def test_it_alternates_contestants_and_judges_their_ratio(tmp_path):
    file = tmp_path / "results.json"
    run = bench("small", "--rounds=2", "--only=zero2,torch-ddp", f"--json={file}")
    assert run.returncode == 0, run.stdout + run.stderr
    result = json.loads(file.read_text())["contests"]["small"]
    ours, peers = (result["figures"][name]["samples"] for name in ("zero2", "torch-ddp"))
    ratios = sorted(a / b for a, b in zip(ours, peers, strict=True))
    (target,) = result["targets"]
    assert [target["ratio"]["least"], target["ratio"]["most"]] == ratios
    assert target["holds"] == (sum(ratios) / 2 <= 1)
    assert ("holds   zero2 / torch-ddp" in run.stdout) == target["holds"]


def test_a_contestant_that_breaks_down_is_quoted():
    run = bench("launch", "--only=stretto", "--train-flags=--no-such-flag")
    assert run.returncode == 1
    assert "failed: it exited with status 2" in run.stdout
    assert "--no-such-flag" in run.stdout


def test_a_contestant_whose_losses_differ_has_broken_down():
    run = bench("small", "--rounds=1", "--only=zero2,torch-ddp", "--train-flags=--lr=1e-3")
    assert run.returncode == 1
    assert "failed: its loss in step 2 is" in run.stdout


def test_an_unknown_contestant_is_refused():
    run = bench("launch", "--only=fsdp2")
    assert run.returncode == 2
    assert "'fsdp2' is none of stretto, torchrun" in run.stderr
