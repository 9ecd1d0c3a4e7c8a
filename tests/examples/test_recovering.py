import subprocess

from example_support import command, run


def test_it_ends_on_the_same_numbers_after_a_kill(tmp_path):
    unbroken = run("recovering", 2, tmp_path / "unbroken")
    words = command("recovering", 2, tmp_path / "broken")
    words[2:2] = ["--max-restarts=1", "--fault=kill:rank=1,step=70"]
    result = subprocess.run(words, capture_output=True, text=True, timeout=600, check=True)
    assert "killed by SIGKILL" in result.stderr
    assert "the losses add up to" in unbroken
    assert result.stdout == unbroken
