"""However `stretto train` is ended, its newest state is on disk, and --resume reaches the bits
of an unbroken run."""

import fcntl
import os
import pty
import random
import resource
import signal
import subprocess
import termios
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from resume_support import Run, make_setting
from train_support import call

ENDINGS = 100
FLAGS = ("-n", 2, "--resume", "--snapshot-every", 1, "--eval-every", 3, "--histogram-every", 0)


def until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def children_of(process):
    with suppress(OSError):
        lists = Path(f"/proc/{process}/task").glob("*/children")
        return [int(child) for each in lists for child in each.read_text().split()]
    return []


def is_running(process):
    with suppress(OSError):
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


class Job:
    """One start of the run. It prints to a terminal or a pipe, which nobody reads."""

    def __init__(self, run, dice, ending):
        self.run, self.dice = run, dice
        on_terminal = ending is close_the_terminal
        self.output, theirs = pty.openpty() if on_terminal else os.pipe()
        self.launcher = subprocess.Popen(
            run.words(*FLAGS, "--max-restarts", 0 if ending is use_up_the_restarts else 3),
            stdin=subprocess.DEVNULL,
            stdout=theirs,
            stderr=theirs,
            env=os.environ | {"TERM": "dumb"},
            start_new_session=True,
            preexec_fn=(lambda: fcntl.ioctl(1, termios.TIOCSCTTY, 0)) if on_terminal else None,
        )
        os.close(theirs)
        until(lambda: self.launcher.poll() is not None or len(self.below(3)) == 2)
        assert self.launcher.poll() is None, os.read(self.output, 1 << 16)
        self.agents = self.below(1) + self.below(2)

    def below(self, depth):
        """The warden, the agent, or the ranks."""
        level = [self.launcher.pid]
        for _ in range(depth):
            level = [child for process in level for child in children_of(process)]
        return level

    def close_output(self):
        os.close(self.output)
        self.output = None

    def kill_a_rank(self):
        os.kill(self.dice.choice(self.below(3)), signal.SIGKILL)


def close_the_terminal(job):
    job.close_output()
    return 129


def close_the_pipe(job):
    job.close_output()
    return 141


def interrupt_a_pipeline(job):
    job.launcher.send_signal(signal.SIGINT)
    job.close_output()
    return 130


def interrupt_twice(job):
    job.launcher.send_signal(signal.SIGINT)
    time.sleep(0.002)
    job.launcher.send_signal(signal.SIGINT)
    return 130


def quit_from_the_keyboard(job):
    job.launcher.send_signal(signal.SIGQUIT)
    return 131


def preempt_during_a_restart(job):
    ranks = job.below(3)
    job.kill_a_rank()
    until(lambda: not any(map(is_running, ranks)))
    time.sleep(job.dice.uniform(0, 0.4))
    job.launcher.terminate()
    return 143


def use_up_the_restarts(job):
    job.kill_a_rank()
    return 1


def kill_the_launcher(job):
    job.launcher.kill()
    return -signal.SIGKILL


def kill_one_of_the_agents_processes(job):
    os.kill(job.dice.choice(job.agents), signal.SIGKILL)
    return 1


def spoil_the_data(job):
    data = job.run.setting.data
    data.write_bytes(b"\xf0" * data.stat().st_size)
    return 1


def limit_the_size_of_files_for_a_while(job):
    ranks = job.below(3)
    for most in (100, resource.RLIM_INFINITY):
        for rank in ranks:
            resource.prlimit(rank, resource.RLIMIT_FSIZE, (most, resource.RLIM_INFINITY))
        time.sleep(job.dice.uniform(0.01, 0.05))
    job.launcher.send_signal(signal.SIGUSR1)
    return 138


WAYS = [
    close_the_terminal,
    close_the_pipe,
    interrupt_a_pipeline,
    interrupt_twice,
    quit_from_the_keyboard,
    preempt_during_a_restart,
    use_up_the_restarts,
    kill_the_launcher,
    kill_one_of_the_agents_processes,
    spoil_the_data,
    limit_the_size_of_files_for_a_while,
]


def logged(run):
    metrics = run.folder / "metrics.jsonl"
    return metrics.read_bytes().count(b"\n") if metrics.exists() else 0


def saved(run):
    return max((int(path.name[5:]) for path in run.folder.glob("checkpoints/step-*")), default=0)


def end_once(run, dice, ending):
    text, before = run.setting.data.read_bytes(), max(logged(run), saved(run))
    job = Job(run, dice, ending)
    try:
        target = before + dice.randint(3, 8)
        until(lambda: job.launcher.poll() is not None or logged(run) >= target)
        time.sleep(dice.uniform(0, 0.01))
        status = ending(job)
        assert job.launcher.wait(300) == status, ending.__name__
        until(lambda: not any(map(is_running, job.agents)))
    finally:
        job.launcher.kill()
        if job.output is not None:
            job.close_output()
    run.setting.data.write_bytes(text)
    # A step is logged before its snapshot begins, which waits for the one before to be whole.
    assert saved(run) >= logged(run) - 2, ending.__name__


def test_a_hundred_endings_lose_no_step_and_change_no_bit(stretto, tmp_path):
    dice = random.Random(0)
    setting = replace(make_setting(tmp_path), steps=10**6)
    broken, unbroken = (Run(stretto, setting, tmp_path / name) for name in ("broken", "unbroken"))
    endings = [WAYS[index % len(WAYS)] for index in range(ENDINGS)]
    dice.shuffle(endings)
    for ending in endings:
        end_once(broken, dice, ending)

    last = logged(broken) + 3
    for run in (broken, unbroken):
        run.train(*FLAGS, "--stop-at", last)
        assert call(stretto, "export", run.folder, run.folder / "model").returncode == 0
    assert broken.bits() == unbroken.bits()
    assert broken.checkpoints() == {f"step-{last}", f"step-{broken.events('restore')[-1]['step']}"}
