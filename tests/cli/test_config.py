"""--config, the settings that a run saves, and help with mistyped names."""

import re
import subprocess
import tomllib
from pathlib import Path

import pytest

CONFIG = """\
# Tables are only headings.
model = "gpt2-tiny"
data = ["my téxt.txt"]
ranks = 3

[batches]
steps = 2e0
seq-len = 8
global_batch = 4
"""


@pytest.fixture
def call(stretto, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my téxt.txt").write_text("one voice enters before the last has finished\n" * 3)
    Path("my.toml").write_text(CONFIG)

    def run(*arguments, status=0):
        result = subprocess.run([stretto, *arguments], capture_output=True, text=True, timeout=600)
        assert result.returncode == status, result.stderr
        return result.stderr if status else result.stdout

    return run


def ranks_of(call, *flags):
    return len(call("train", "--out=run", "--dry-run", *flags).splitlines())


def test_flags_win_over_files_and_later_files_over_earlier(call):
    Path("more.toml").write_text("ranks = 2\nhostfile = 'lost'\nx = ['A=1', 'B=2']\n")
    assert ranks_of(call, "--config=my.toml") == 3
    assert ranks_of(call, "-n", "1", "--config=my.toml") == 1
    assert ranks_of(call, "--config=my.toml", "--config=more.toml", "--hosts=localhost:4") == 2
    shell = ["sh", "-c", "echo $A$B"]
    assert "12" in call("run", "--config=more.toml", "--hosts=localhost:2", "--", *shell)
    assert "-n 3" in call("plan", "--config=my.toml")


def test_a_config_as_windows_saves_it(call):
    Path("my.toml").write_text("\ufeff" + CONFIG.replace(" = ", "\t=\t").replace("\n", " \r\n"))
    assert ranks_of(call, "--config=my.toml") == 3
    Path("my.toml").write_text(CONFIG, encoding="utf-16")
    assert "UTF-16" in call("train", "--config=my.toml", status=2)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("weigth_decay = 0", "weigth_decay: unknown key; did you mean weight_decay?"),
        ("learning_rate = 0.1", "learning_rate: unknown key; did you mean lr?"),
        ("config = 'my.toml'", "config: unknown key"),
        ("seq_len = 4", "seq_len: it is given twice"),
        ("warmup = 1.5", "warmup: --warmup is 1.5: it must be a whole number"),
        ("threads = 0", 'threads: --threads: "0" is not a whole number'),
        ("recompute = 'no'", "recompute: it takes true or false"),
        ("sharding = ddp", '"sharding = ddp" is not TOML'),
    ],
)
def test_a_bad_line(call, line, words):
    Path("my.toml").write_text(CONFIG + line)
    assert f"my.toml:10: {words}" in call("train", "--config=my.toml", "--out=run", status=2)
    assert not Path("run").exists()


def test_the_saved_settings_repeat_and_resume_a_run(call):
    def losses(run):
        return re.findall(r'"loss": [^,]+', Path(run, "metrics.jsonl").read_text())

    more = ["-n", "2", "--pipeline=2", "--stages=1,3", "--dropout=0.1", "--recompute"]
    more += ["--lr=0.30000000000000004", '--prompt="\\\x7f\n', "--time-limit=1h", "--stop-at=1"]
    call("train", "--config=my.toml", "--out=run", *more)
    saved = tomllib.loads(Path("run/settings.toml").read_text())
    assert (saved["lr"], saved["micro_batch"], saved["prompt"]) == (0.1 + 0.2, 1, '"\\\x7f\n')

    call("train", "--config=run/settings.toml", "--out=again")
    again = tomllib.loads(Path("again/settings.toml").read_text())
    assert again == saved | {"out": str(Path("again").absolute())}
    call("train", "--config=run/settings.toml", "--resume")
    assert len(losses("run")) == 2
    assert losses("run") == losses("again")

    Path("again").rename("moved")
    assert "give --out" in call("train", "--config=moved/settings.toml", "--resume", status=2)


def test_a_users_own_settings_are_not_overwritten(call):
    Path("my.toml").rename("settings.toml")
    assert "rename it" in call("train", "--config=settings.toml", "--out=.", status=2)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("trian", 'unknown command "trian"; did you mean train?'),
        ("evaluate", "did you mean eval?"),
        ("--verison", "did you mean --version?"),
        ("train --seq_len=8", 'unknown flag "--seq_len"; did you mean --seq-len?'),
        ("train --xyzzy", 'unknown flag "--xyzzy"; see stretto train --help'),
        ("run --hostfiel h -- true", "did you mean --hostfile?"),
        ("run --master_port 29500 -- true", "pass -x MASTER_PORT=N"),
        ("train --master-port=29500", "pass -x MASTER_PORT=N"),
        ("run --master_addr a -- true", "the first host of --hosts"),
        ("run --node_rank=0 -- true", "start stretto once"),
        ("run --nproc_per_node=8 -- true", "--ranks? That counts the ranks of all hosts"),
        ("run -m train", "python -m MODULE"),
        ("run --max_restarts=1 -- true", "did you mean --max-restarts?"),
        ("train --local_rank=0", "a rank reads LOCAL_RANK"),
        ("export run", "stretto export CHECKPOINT OUT"),
    ],
)
def test_a_mistyped_call(call, arguments, words):
    assert words in call(*arguments.split(), status=2)


def test_every_flag_of_torchrun_is_taken_or_gets_advice(call):
    from torch.distributed.run import get_args_parser

    own = set(re.findall(r"--[a-z-]+", call("run", "--help"))) | {"-h"}
    theirs = {flag for action in get_args_parser()._actions for flag in action.option_strings}
    for flag in theirs - own:
        advice = call("run", flag, "--", "true", status=2).partition("; ")[2]
        guess = re.fullmatch(r"did you mean (\S+)\?\n", advice)
        assert advice and "--help" not in advice, flag
        assert not guess or guess[1] == flag.replace("_", "-"), flag
        assert set(re.findall(r"--[a-z-]+", advice)) <= own, flag


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "latin-1"])
def test_one_rule_for_all_text_that_users_write(call, encoding):
    Path("model").mkdir()
    files = {
        "my.toml": ("# é\n" + CONFIG, []),
        "hosts": ("# é\nlocalhost SLOTS=3\n", ["--hostfile=hosts"]),
        "model/config.json": ('{"by": "é", "model_type": "gpt2"}', ["--model=model"]),
        "book.txt": ("é, and then more than one sample\n" * 3, ["--data=book.txt"]),
    }
    for name, (text, flags) in files.items():
        Path(name).write_text(text, encoding=encoding)
        words = ["train", "--config=my.toml", "--out=run", "--dry-run", *flags]
        # Bytes that are tokens are not decoded.
        if encoding == "utf-8-sig" or (encoding, name) == ("latin-1", "book.txt"):
            assert len(call(*words).splitlines()) == 3
        else:
            assert re.search(rf"{name}:.* is not UTF-8 text", call(*words, status=2))
        Path(name).write_text(text)


def test_every_command_has_an_example(call):
    commands = re.findall(r"^  ([a-z]+)  ", call("--help"), re.M)
    assert "eval" in commands
    for command in commands:
        assert f"stretto {command}" in call(command, "--help").split("Example")[1]
