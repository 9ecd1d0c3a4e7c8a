"""`stretto train` keeps its inputs, settings and the user's files, and fails on a wrong result."""

import json
import resource
import shutil
import subprocess
import time
from dataclasses import replace

import pytest
import torch
from resume_support import Run, make_setting
from safetensors.torch import load_file, save_file
from train_support import call, make_model, read_lines

TWO = ("-n", 2)
TINY = ["train", "--model", "gpt2-tiny", "--seq-len", 8, "--global-batch", 4]


@pytest.fixture
def own(stretto, tmp_path):
    """A run whose inputs are its own to spoil. Its data is a folder."""
    setting = make_setting(tmp_path)
    (tmp_path / "corpus").mkdir()
    setting.data.rename(tmp_path / "corpus/train.txt")
    (setting.model / "generation_config.json").write_text('{"do_sample": true}')
    return Run(stretto, replace(setting, data=tmp_path / "corpus"), tmp_path / "run")


def disturb(run):
    with (run.setting.data / "train.txt").open("a") as file:
        file.write("one voice more " * 9)
    (run.setting.data / "a.gz").write_bytes(b"\x1f\x8b")
    shutil.rmtree(run.setting.model)


def test_a_recovery_needs_only_what_the_run_began_with(own, unbroken):
    faults = ["--fault=slow:rank=1,step=6,seconds=1", "--fault=kill:rank=1,step=7"]
    metrics = own.folder / "metrics.jsonl"
    with subprocess.Popen(own.words(*TWO, "--snapshot-every", 1, *faults)) as launcher:
        while launcher.poll() is None and not (metrics.exists() and metrics.stat().st_size):
            time.sleep(0.002)
        disturb(own)
    assert launcher.returncode == 0
    assert own.bits() == unbroken(*TWO).bits()
    assert (own.folder / "model/generation_config.json").read_text() == '{"do_sample": true}'


def test_so_do_a_resume_and_an_export(own, unbroken, stretto, tmp_path):
    own.train(*TWO, "--stop-at", 4)
    disturb(own)
    assert call(stretto, "export", own.folder, tmp_path / "early").stderr == ""
    assert (tmp_path / "early/generation_config.json").exists()
    assert "--data has grown" in own.train(*TWO, "--resume").stderr
    assert own.bits() == unbroken(*TWO).bits()


def test_other_weights_of_the_same_shape_are_another_model(own, tmp_path):
    own.train("--stop-at", 2)
    other = shutil.copytree(own.setting.model, tmp_path / "other")
    weights = {name: -each for name, each in load_file(other / "model.safetensors").items()}
    save_file(weights, other / "model.safetensors")
    flags = ["--resume", "--model", other, "--stop-at", 3]
    assert "differs in the weights" in own.train(*flags, status=2).stderr
    assert len(own.numbers()) == 2
    own.train(*flags, "--change-inputs")


def test_a_resume_needs_no_flag_again_and_leaves_the_model_as_the_user_has_it(
    job, unbroken, stretto
):
    layout = ("-n", 2, "--pipeline", 2, "--recompute")
    job.train(*layout, "--keep", 5, "--checkpoint-every", 2, "--stop-at", 4)
    again = ("train", "--out", job.folder, "--resume")
    assert call(stretto, *again).stderr == ""
    assert job.bits() == unbroken(*layout).bits()
    assert job.checkpoints() == {f"step-{step}" for step in (4, 6, 8, 10, 12)}
    assert job.events("start")[-1]["settings"]["pipeline"] == 2

    config, card = job.folder / "model/config.json", job.folder / "model/README.md"
    config.write_text(edited := config.read_text() + "\n")
    card.write_text("mine")
    assert call(stretto, *again).returncode == 0
    assert config.read_text() == edited
    assert call(stretto, *again, "--steps", 13, "--recompute=false", "-n", 1).returncode == 0
    assert (card.read_text(), config.with_suffix(".json.old").read_text()) == ("mine", edited)
    assert job.events("start")[-1]["settings"]["recompute"] is False


def test_a_resume_starts_afresh_over_nothing_of_value(job, stretto):
    assert "--model is required" in call(stretto, "train", "--out", job.folder, "--resume").stderr
    job.folder.mkdir()
    theirs = job.folder / "metrics.jsonl"
    theirs.write_text('{"step": 1, "of": "another trainer"}\n')
    job.train("--resume", status=2)
    assert "another trainer" in theirs.read_text()
    theirs.unlink()
    job.train("--resume", "--stop-at", 3)
    shutil.rmtree(job.folder / "checkpoints")
    assert "has saved step 3" in job.train("--resume", status=2).stderr
    assert len(job.numbers()) == 3


def test_with_one_checkpoint_kept_a_divergence_leaves_a_good_one(stretto, job, tmp_path):
    flags = ["--optimizer=sgd", "--clip=0", "--lr=10", "--warmup=100", "--steps=1000"]
    saves = ["--checkpoint-every=1", "--keep=1", "--data", job.setting.data, "--out", job.folder]
    assert "diverged" in call(stretto, *TINY, *flags, *saves).stderr
    losses = job.losses()
    (kept,) = {name for name in job.checkpoints() if not name.endswith(".diverged")}
    # The weights of step N give the loss of step N + 1.
    assert losses[int(kept[5:])] < 10 * losses[0]
    assert not (job.folder / "model").exists()


def test_a_loss_that_rises_and_stays_finite_prunes_nothing_from_before(stretto, job):
    flags = [*TINY, "--data", job.setting.data, "--out", job.folder, "--resume"]
    assert call(stretto, *flags, "--steps=40", "--lr=1e-3").returncode == 0
    result = call(stretto, *flags, "--steps=60", "--lr=0.5", "--checkpoint-every=5")
    assert "far above its best" in result.stdout or "diverged" in result.stderr
    assert "step-40" in job.checkpoints()


def test_a_lost_validation_file_can_be_dropped(own):
    own.train("--stop-at", 2)
    own.setting.val_data.unlink()
    again = (own.stretto, "train", "--out", own.folder, "--resume")
    assert call(*again).returncode == 2
    assert "is dropped from --val-data" in call(*again, "--change-inputs").stderr
    assert (own.folder / "model").exists()


@pytest.mark.parametrize("steps", [["--steps=1"], ["--steps=9", "--stop-at=1"]])
def test_a_last_update_that_ruins_the_weights_fails_the_run(stretto, job, steps):
    flags = ["--optimizer=sgd", "--clip=0", "--lr=1e30", "--data", job.setting.data]
    result = call(stretto, *TINY, *flags, *steps, "--out", job.folder)
    assert (result.returncode, "the weights of step 1" in result.stderr) == (1, True)
    assert not (job.folder / "model").exists()
    assert call(stretto, "export", job.folder, job.folder / "exported").returncode == 2
    assert call(stretto, "train", "--out", job.folder, "--resume", "--lr=0.1").returncode == 0


def test_weights_that_overflow_are_neither_scored_nor_exported(stretto, job, tmp_path):
    model = make_model(tmp_path / "large")
    with torch.no_grad():
        model.transformer.wpe.weight[0, 0] = 1e6
    model.save_pretrained(tmp_path / "large")
    data = ["--model", tmp_path / "large", "--data", job.setting.data]
    assert call(stretto, "eval", *data, "--precision=fp16").returncode == 1
    result = job.train(*data[:2], "--steps", 1, "--save-dtype=fp16", status=1)
    assert "too large for --save-dtype" in result.stderr
    job.train(*data[:2], "--steps", 1, "--resume", "--save-dtype=bf16")
    assert (job.folder / "model/model.safetensors").exists()


def test_a_limit_on_file_size_costs_only_the_checkpoints(job, unbroken):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    words = job.words("--checkpoint-every", 5)
    result = subprocess.run(words, preexec_fn=limit, capture_output=True, text=True, check=False)
    assert "File too large; training goes on" in result.stderr
    assert (result.returncode, job.events("restart")) == (1, [])
    assert job.bits() == unbroken().bits()


def test_what_is_named_is_what_is_trained_on(stretto, tmp_path):
    texts = [f"line {index} holds é" for index in range(40)]
    (tmp_path / "plain.txt").write_text("".join(text + "\n" for text in texts), "utf-8")
    rows = (json.dumps({"id": index, "text": text}) for index, text in enumerate(texts))
    (tmp_path / "rows.jsonl").write_text("\r\n".join(rows))
    for name in ("more.txt", "val.txt"):
        (tmp_path / name).write_text(name * 20)

    def losses(name, *data):
        flags = [word if word.startswith("--") else tmp_path / word for word in data]
        result = call(stretto, *TINY, "--steps", 6, *flags, "--out", tmp_path / name)
        assert result.returncode == 0, result.stderr
        return [line["loss"] for line in read_lines(tmp_path / name / "metrics.jsonl")]

    assert losses("one", "--data", "plain.txt", "more.txt") == losses(
        "two", "--data", "rows.jsonl", "val.txt", "--data", "more.txt", "--val-data", "val.txt"
    )
