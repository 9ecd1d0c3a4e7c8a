"""Python programs as the ranks of real jobs."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def run(stretto):
    def run(ranks, *arguments, flags=()):
        launch = [stretto, "run", f"-n{ranks}", "--threads=1", "--stall-timeout=120", *flags]
        words = [*launch, "--heartbeat-timeout=120", "--", sys.executable, *map(str, arguments)]
        return subprocess.run(words, capture_output=True, text=True, timeout=900, cwd=HERE)

    return run


def said(result, word):
    return re.findall(rf"\[rank 0\] {word} (\w+)", result.stdout)


def test_a_trainer_ends_on_the_same_bits_after_a_kill_or_a_signal(run, tmp_path):
    stopped = run(2, "scripts.py", "trainer", tmp_path / "stopped", 5)
    assert stopped.returncode == 143, stopped.stderr
    assert "stopped by SIGTERM after step 5" in stopped.stderr
    flags = ["--max-restarts=1", "--snapshot-every=1", "--fault=kill:rank=1,step=11"]
    killed = run(2, "scripts.py", "trainer", tmp_path / "stopped", flags=flags)
    assert killed.returncode == 0, killed.stderr
    assert "rank 1 (localhost) was killed by SIGKILL" in killed.stderr
    assert said(killed, "from") in (["5", "9"], ["5", "10"])
    (unbroken,) = said(run(2, "scripts.py", "trainer", tmp_path / "unbroken"), "weights")
    assert said(killed, "weights") == [unbroken]


def test_ranks_that_write_different_values_are_named(run):
    result = run(2, "scripts.py", "writes_differ")
    wrote = r'wrote to "blocks.1.up.weight" values with checksum \w+'
    assert re.search(f"rank 1 {wrote} where rank 0 {wrote}", result.stderr)
    assert result.returncode == 1 and "went on" not in result.stdout


def with_three_lines_added(name, folder, before_wrap, before_share, share):
    """Puts the import, the wrapping and a rank's share of each batch into a script of plain/."""
    lines = (HERE / "plain" / name).read_text().splitlines()
    for before, added in [
        ("import torch", "import stretto"),
        (before_wrap, "world = stretto.wrap(model, optimizer).world"),
        (before_share, f"        {share}"),
    ]:
        lines.insert(next(n for n, line in enumerate(lines) if before in line), added)
    (folder / name).write_text("\n".join(lines))
    return folder / name


def run_plain(name, *arguments):
    subprocess.run([sys.executable, HERE / "plain" / name, *arguments], check=True, timeout=600)


def test_a_script_like_nanogpts_needs_three_lines(run, tmp_path):
    share = "rows = rows[world.rank :: world.size]"
    script = with_three_lines_added("language_model.py", tmp_path, "best =", "scaler.scale", share)
    result = run(3, script, tmp_path / "ours.pt")
    assert result.returncode == 0, result.stderr
    run_plain(script.name, tmp_path / "plain.pt")
    ours, plain = (torch.load(tmp_path / f"{name}.pt") for name in ("ours", "plain"))
    torch.testing.assert_close(ours, plain, rtol=0, atol=1e-5)


def test_a_script_that_saves_and_restores_needs_three_lines(run, tmp_path):
    share = "x, y = x[world.rank :: world.size], y[world.rank :: world.size]"
    script = with_three_lines_added("digits.py", tmp_path, "parts =", "zero_grad", share)
    for ranks, epochs in [(2, 1), (3, 2)]:
        result = run(ranks, script, tmp_path / "ours.pt", epochs)
        assert result.returncode == 0, result.stderr
    run_plain(script.name, tmp_path / "plain.pt", "2")
    ours, plain = (torch.load(tmp_path / f"{name}.pt") for name in ("ours", "plain"))
    torch.testing.assert_close(ours, plain, rtol=0, atol=1e-5)


def test_wrapping_never_holds_the_whole_model(run):
    result = run(3, "scripts.py", "wraps_untouched_weights")
    peaks = [int(each) for each in re.findall(r"peak (\d+)", result.stdout)]
    assert len(peaks) == 3 and max(peaks) < 75, result.stdout + result.stderr


def test_a_script_that_simply_ends_serves_the_ranks_that_go_on(run):
    result = run(2, "scripts.py", "simply_ends", "quietly")
    assert (result.returncode, said(result, "saved")) == (0, ["3"]), result.stderr


@pytest.mark.parametrize(
    ("how", "report"),
    [
        ("exits", "rank 1 left the job where rank 0"),
        ("saves", "which the copy lacks"),
        ("lists", "which the copy lacks"),
    ],
)
def test_a_rank_that_exits_or_saves_too_soon_fails_the_job(run, how, report):
    result = run(2, "scripts.py", "simply_ends", how)
    assert result.returncode != 0 and report in result.stderr, result.stderr


@pytest.mark.parametrize("how", ["receive", "barrier"])
def test_a_rank_that_waits_for_one_whose_script_has_ended_is_told(run, how):
    result = run(3, "scripts.py", "ends_while_awaited", how)
    assert result.returncode == 1 and "left the job" in result.stderr, result.stderr


def test_a_script_that_ends_serves_all_of_its_groups_at_once(run):
    result = run(3, "scripts.py", "ends_in_two_groups")
    assert (result.returncode, result.stdout.count("stepped 1")) == (0, 2), result.stderr


def test_checkpointers_on_subsets_go_back_to_one_step(run, tmp_path):
    def local_sgd(name, *flags, status=0):
        result = run(2, "scripts.py", "local_sgd", tmp_path / name, flags=flags)
        assert result.returncode == status, result.stderr
        return result

    (unbroken,) = said(local_sgd("unbroken"), "weights")
    # Rank 0 is then several checkpoints ahead.
    local_sgd("broken", "--snapshot-every=off", "--fault=kill:rank=1,step=6", status=137)
    resumed = local_sgd("broken", "--max-restarts=1", "--fault=kill:rank=1,step=15")
    assert said(resumed, "weights") == [unbroken]
    later_job, restart = map(int, said(resumed, "from"))
    assert later_job in (2, 4) and 10 <= restart <= 14


def test_checkpointers_that_share_no_step_keep_their_own(run, tmp_path):
    def restored():
        result = run(2, "scripts.py", "ensemble", tmp_path)
        assert result.returncode == 0, result.stderr
        return sorted(re.findall(r"\[rank (.)\] from (\d+)", result.stdout)), result.stderr

    restored()
    shutil.rmtree(tmp_path / "1")
    steps, warnings = restored()
    assert (steps, "each goes on from its own" in warnings) == ([("0", "6"), ("1", "0")], True)


def test_an_exception_leads_the_report_and_reaches_the_other_rank(run):
    result = run(2, "scripts.py", "raises")
    assert result.returncode == 1
    assert re.search("^stretto: rank 1 .*ValueError: no such \N{SNOWMAN}", result.stderr, re.M)
    assert re.search(r"\[rank 0\] heard: .*rank 1 .*ValueError", result.stdout)


def test_ctrl_c_ends_a_wait_and_other_threads_run_meanwhile(run):
    result = run(2, "scripts.py", "interrupted")
    assert result.returncode == 1
    assert "[rank 0] interrupted in backward" in result.stdout
    assert re.search("^stretto: rank 0 .*it was interrupted", result.stderr, re.M)


def test_the_loop_needs_no_gil(run, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    result = run(2, "scripts.py", "holds_the_gil", tmp_path / "pipe")
    assert result.returncode == 0, result.stderr
    assert "[2.0, 2.0, 2.0]" in result.stdout


def test_another_pytorch_is_refused_at_import():
    code = "import torch; torch.__version__ = '2.99.0+cpu'; import stretto"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert re.search(r"ImportError: .*built for PyTorch 2\.\d+\.\d+, and 2\.99\.0", result.stderr)


@pytest.mark.parametrize(
    ("conf", "expected"), [("", "1"), ("NCCL_LAUNCH_ORDER_IMPLICIT=0\n", "None")]
)
def test_the_import_asks_nccl_for_ordered_launches_unless_its_conf_decides(
    conf, expected, tmp_path
):
    (tmp_path / "nccl.conf").write_text(conf)
    script = "import os, stretto; print(os.environ.get('NCCL_LAUNCH_ORDER_IMPLICIT'))"
    variables = {name: value for name, value in os.environ.items() if not name.startswith("NCCL_")}
    variables["NCCL_CONF_FILE"] = str(tmp_path / "nccl.conf")
    said = subprocess.check_output([sys.executable, "-c", script], env=variables, timeout=120)
    assert said.decode().strip() == expected
