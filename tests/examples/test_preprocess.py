import os
import re
import select
import subprocess
import time

import pytest
import torch
from example_support import attempt, command, run, striped_images, write_idx

COUNT = 6 * 256 + 9
NAMES = [f"part-{part:05}.pt" for part in range(7)]


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return write_idx(tmp_path_factory.mktemp("idx") / "images.gz", striped_images(COUNT, 0)[0])


@pytest.fixture(scope="module")
def expected():
    """The same encoder, made and run by PyTorch."""
    nn = torch.nn
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 16, 5), nn.ReLU(), nn.MaxPool2d(4), nn.Flatten(), nn.Linear(576, 128)
    with torch.no_grad():
        return nn.Sequential(*layers)(torch.tensor(striped_images(COUNT, 0)[0])[:, None] / 255)


def check_results(out, expected):
    assert sorted(path.name for path in out.iterdir()) == [*NAMES, "source.txt"]
    codes = torch.cat([torch.load(out / name) for name in NAMES])
    torch.testing.assert_close(codes, expected)


def progress(output):
    return [int(done) for done in re.findall(r"\[rank 0\] \[#* *\] (\d+) of 7 parts", output)]


def identities(out):
    return {p.name: (p.stat().st_ino, p.stat().st_mtime_ns) for p in out.glob("part-*.pt")}


def test_each_result_is_written_once_and_a_second_run_does_nothing(images, expected, tmp_path):
    output = run("preprocess", 3, images, tmp_path)
    check_results(tmp_path, expected)
    assert progress(output) == [1, 2, 3, 4, 5, 6, 7]
    assert output.splitlines()[7:] == ["[rank 0] wrote 7 parts; 0 were there already"]

    before = identities(tmp_path)
    assert "wrote 0 parts; 7 were there already" in run("preprocess", 2, images, tmp_path)
    assert identities(tmp_path) == before


def test_after_a_kill_it_does_only_what_is_missing(images, expected, tmp_path):
    # A part is larger than a pipe holds. So rank 1 sticks in the middle of writing part 3, and
    # never comes to part 5, while rank 0 does the even ones.
    partial = tmp_path / "part-00003.pt.partial"
    os.mkfifo(partial)
    with open(os.open(partial, os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        with subprocess.Popen(command("preprocess", 2, images, tmp_path)) as job:
            try:
                deadline = time.monotonic() + 300
                while not (select.select([pipe], [], [], 0)[0] and (tmp_path / NAMES[6]).exists()):
                    assert job.poll() is None and time.monotonic() < deadline
                    time.sleep(0.01)
            finally:
                job.kill()
        writer_gone = select.poll()
        writer_gone.register(pipe, select.POLLHUP)
        assert writer_gone.poll(300_000)
        half_written = pipe.read()
    partial.unlink()
    partial.write_bytes(half_written)
    before = identities(tmp_path)
    assert set(NAMES) - before.keys() == {NAMES[3], NAMES[5]}

    output = run("preprocess", 3, images, tmp_path)
    check_results(tmp_path, expected)
    assert progress(output) == [6, 7]
    assert before.items() < identities(tmp_path).items()


def test_a_folder_with_the_codes_of_other_images_is_refused(images, tmp_path):
    out = tmp_path / "out"
    run("preprocess", 1, write_idx(tmp_path / "other", striped_images(5, 1)[0]), out)
    before = identities(out)
    result = attempt("preprocess", 2, images, out)
    assert result.returncode == 2
    assert "codes of other images" in result.stderr
    assert identities(out) == before
