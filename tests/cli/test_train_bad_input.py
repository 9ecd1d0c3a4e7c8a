"""Bad input to `stretto train` gets its cause and status 2, with nothing started or overwritten."""

import numpy as np
import pytest
from train_support import Setting, call, edit_config, make_model, make_text


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def flags(tmp_path, monkeypatch):
    """A call that is right, to which a test adds one fault."""
    monkeypatch.chdir(tmp_path)
    make_model(tmp_path / "source")
    make_text(tmp_path / "text.txt", 200, seed=1)
    return ["train", "-n", 2, *Setting(model="source", data="text.txt").flags(), "--out=run"]


@pytest.fixture
def refusal(stretto, flags, tmp_path):
    def run(*more, lines=1):
        before = contents(tmp_path)
        usual = [flag for flag in flags if "--data" not in more or flag != "--data=text.txt"]
        result = call(stretto, *usual, *more)
        assert (result.returncode, result.stdout) == (2, ""), result.stderr
        assert len(result.stderr.splitlines()) == lines, result.stderr
        assert contents(tmp_path) == before
        return result.stderr

    return run


def test_the_call_without_a_fault_is_accepted(stretto, flags, tmp_path):
    result = call(stretto, *flags, "--dry-run")
    assert (result.returncode, len(result.stdout.splitlines())) == (0, 2)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("flag", "value", "words"),
    [
        ("--data", "lost.txt", "lost.txt: No such file"),
        ("--data", "two\nlines", r'"two\nlines": No such file'),
        ("--data", "source", "model.safetensors: holds NUL bytes"),
        ("--val-data", "lost.txt", "lost.txt: No such file"),
        ("--model", "gpt3", "gpt3: no such folder, and no such preset"),
        ("--model", ".", "config.json: No such file"),
        ("--model", "source/config.json", "takes the folder"),
        ("--stepz", "3", "did you mean --steps?"),
        ("--steps", "0", "--steps is 0"),
        ("--steps", "1.5", "--steps is 1.5"),
        ("--steps", "9" * 30, "--steps is 999"),
        ("--global-batch", "-1", "--global-batch is -1"),
        ("--micro-batch", "0", "--micro-batch is 0"),
        ("--seq-len", "20", "only 19 positions"),
        ("--lr", "nan", "--lr is nan"),
        ("--lr", "0,001", "--lr is 0,001"),
        ("--beta2", "1", "--beta2 is 1"),
        ("--dropout", "10", "--dropout is 10"),
        ("--sharding", "zero4", "one of ddp, zero1, zero2, fsdp"),
        ("--shard-group", "0", "must be 1 to"),
        ("--pipeline", "0", "--pipeline is 0"),
        ("--tensor", "-2", "--tensor is -2"),
        ("--schedule", "zb", "one of gpipe, 1f1b, interleaved, zero-bubble"),
        ("--chunks", "2", "needs --schedule interleaved"),
        ("--stages", "2,,2", "a number of --stages is"),
        ("--eval-every", "5", "needs --val-data"),
        ("--data-format", "npy", "not a .npy file"),
        ("--out", "text.txt", "is not a folder"),
        ("--out", "", "--out is empty"),
    ],
)
def test_a_bad_flag(refusal, flag, value, words):
    assert words in refusal(flag, value)


@pytest.mark.parametrize(
    ("layout", "words", "nearest"),
    [
        ("-n 2 --tensor 2", "the model's 3 attention heads", ["-n 2", "-n 2 --pipeline 2"]),
        ("-n 5 --pipeline 5", "has only 4 blocks", ["-n 5"]),
        ("-n 1 --pipeline 2", "does not divide -n 1", ["-n 1", "-n 2 --pipeline 2"]),
        ("-n 2 --pipeline 2 --stages 1,2", "adding up to 4", ["-n 2 --pipeline 2", "-n 2"]),
        (
            "-n 3 --tensor 3 --sequence-parallel",
            "does not divide --seq-len 16",
            ["-n 3 --tensor 3", "-n 3", "-n 3 --pipeline 3"],
        ),
        (
            "-n 2 --pipeline 2 --shard-group 2",
            "must divide the 1 data rank",
            ["-n 2 --pipeline 2", "-n 4 --pipeline 2 --shard-group 2", "-n 2 --shard-group 2"],
        ),
    ],
)
def test_a_layout_that_cannot_work(stretto, refusal, flags, layout, words, nearest):
    del flags[1:3]
    fault, *offers = refusal(*layout.split(), lines=1 + len(nearest)).splitlines()
    assert words in fault
    assert [offer.strip() for offer in offers] == nearest
    for offer in offers:
        assert call(stretto, *flags, *offer.split(), "--dry-run").returncode == 0


def test_a_missing_flag(refusal, flags):
    flags.remove("--out=run")
    assert "--out is required" in refusal()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (b"", "shorter than one sample"),
        (b"sixteen letters.", "it has 16 bytes, and --seq-len 16 needs 17"),
        ("café au lait, twice over".encode(), "byte 195 at offset 3"),
    ],
)
def test_bad_text(refusal, tmp_path, text, words):
    (tmp_path / "bad.txt").write_bytes(text)
    assert words in refusal("--data", "bad.txt")
    assert words in refusal("--val-data", "bad.txt")


def test_a_token_outside_the_vocabulary(refusal, tmp_path):
    np.save(tmp_path / "tokens.npy", np.array([1] * 9 + [-100] + [1] * 30))
    assert "tokens.npy: token -100 at offset 9" in refusal("--data", "tokens.npy")


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda whole: whole[:-10], "cut short by 10 bytes"),
        (lambda whole: whole[:100], "its header claims"),
        (lambda whole: whole[:8] + b"\0" * 8 + whole[16:], "not valid JSON"),
    ],
)
def test_a_damaged_safetensors_file(refusal, tmp_path, damage, words):
    path = tmp_path / "source/model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    line = refusal()
    assert "source/model.safetensors: " in line
    assert words in line


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model_type": "bert"}, '"model_type" is "bert"'),
        ({"activation_function": "mish"}, '"activation_function" is "mish"'),
        ({"n_layer": 3}, "lacks transformer.h.2.ln_1.weight"),
        ({"vocab_size": 256}, "has shape [131, 24]"),
    ],
)
def test_a_bad_config(refusal, tmp_path, change, words):
    edit_config(tmp_path / "source", **change)
    assert words in refusal()


def test_bytes_for_a_model_with_a_tokenizer(refusal, tmp_path):
    (tmp_path / "source/vocab.json").write_text("{}")
    assert "stretto tokenize --model source TEXT" in refusal()


def test_a_folder_that_holds_a_run(refusal, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/metrics.jsonl").write_text('{"step": 1}\n')
    assert "run: already holds a run" in refusal()
