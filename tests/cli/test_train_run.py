"""What `stretto train` and `stretto demo` print and leave behind."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from train_support import Setting, call, load_weights, make_model, make_text, read_lines

DEMO_TEXT = Path(__file__).parents[2] / "apps/settings/demo_text.txt"


@pytest.fixture
def train(stretto, tmp_path):
    text = make_text(tmp_path / "my téxt.txt", 400, seed=1)

    def run(model, name, *more, status=0):
        flags = Setting(model=model, data=text, steps=3).flags()
        result = call(stretto, "train", *flags, "--out", tmp_path / name, *more)
        assert result.returncode == status, result.stderr
        return result

    return run


def test_the_folder_of_a_run(train, tmp_path):
    source, run = tmp_path / "source", tmp_path / "a run"
    make_model(source, note="kept", attn_pdrop=0.25)
    (source / "tokenizer.json").write_text("{}")
    more = ["--data-format", "text", "--save-dtype", "bf16", "--dropout", 0, "--lr", 0.1 + 0.2]
    result = train(source, run.name, "-n", 2, *more)

    assert re.findall(r"^step (\d)/3  loss ", result.stdout, re.M) == ["1", "2", "3"]
    assert not set(result.stdout) & {"\r", "\x1b"}
    assert {path.name for path in run.iterdir()} == {
        "checkpoints",
        "events.jsonl",
        "logs",
        "metrics.jsonl",
        "model",
        "settings.toml",
        "scalars.json",
        "tensorboard",
    }
    assert "step 3/3" in (run / "logs/rank-0.log").read_text()
    for line in read_lines(run / "metrics.jsonl"):
        assert line["lr"] == 0.1 + 0.2
        assert 0 <= line["comm_wait_seconds"] < 600
        assert line["step_seconds"] > 0
        assert 10**7 < line["peak_rss_bytes"] < 10**10
    start, *saves, end = read_lines(run / "events.jsonl")
    assert (start["event"], end["event"]) == ("start", "end")
    assert [save["path"] for save in saves] == ["model", "checkpoints/step-3"]
    assert (start["format_version"], start["ranks"], start["settings"]["micro_batch"]) == (1, 2, 4)

    original = json.loads((source / "config.json").read_text())
    assert json.loads((run / "model/config.json").read_text()) == original | {"dtype": "bfloat16"}
    assert (run / "model/tokenizer.json").read_text() == "{}"
    assert {weight.dtype for weight in load_weights(run / "model").values()} == {torch.bfloat16}


def test_a_preset_starts_as_gpt2_does_from_the_seed_alone(train, tmp_path):
    def start(ranks, seed):
        train("gpt2-tiny", f"{ranks}-{seed}", "-n", ranks, "--seed", seed, "--lr", 0)
        return load_weights(tmp_path / f"{ranks}-{seed}/model")

    one, three, other = start(1, 7), start(3, 7), start(1, 8)
    for name, weight in one.items():
        assert torch.equal(weight, three[name])
        if weight.ndim == 1:
            assert (weight == name.endswith("weight")).all()
        else:
            assert weight.std().item() == pytest.approx(
                0.01 if "c_proj" in name else 0.02, rel=0.05
            )
            assert not torch.equal(weight, other[name])


def test_dropout_is_on_in_training_alone_and_alike_on_every_layout(train, tmp_path):
    make_model(tmp_path / "source", attn_pdrop=0.3, embd_pdrop=0.3, resid_pdrop=0.3)
    held_out = make_text(tmp_path / "held-out.txt", 100, seed=2)

    def metrics(name, *more):
        frozen = ["--lr", 0, "--micro-batch", 2, "--val-data", held_out, "--eval-every", 1]
        train(tmp_path / "source", name, *frozen, *more)
        return read_lines(tmp_path / name / "metrics.jsonl")

    alone = metrics("alone", "-n", 1)
    for one, off in zip(alone, metrics("off", "--dropout", 0), strict=True):
        assert one["loss"] != pytest.approx(off["loss"], abs=1e-3)
        assert one["val_loss"] == pytest.approx(off["val_loss"], abs=1e-5)

    def losses(mode, ranks):
        flags = ["-n", ranks, "--sharding", mode, "--optimizer", "sgd", "--lr", 0.5]
        return [line["loss"] for line in metrics(f"{mode}-{ranks}", *flags)]

    learning = losses("fsdp", 1)
    for mode, ranks in [("ddp", 2), ("zero1", 4), ("zero2", 2), ("fsdp", 3)]:
        assert losses(mode, ranks) == pytest.approx(learning, abs=1e-4)


def test_a_step_that_is_not_finite_is_reported_in_valid_json(train, tmp_path):
    make_model(tmp_path / "source")
    tensors = {k: v.clone() for k, v in load_file(tmp_path / "source/model.safetensors").items()}
    tensors["transformer.ln_f.bias"][0] = torch.nan
    save_file(tensors, tmp_path / "source/model.safetensors")
    result = train(tmp_path / "source", "run", "-n", 2, status=1)
    assert "not finite" in result.stdout
    lines = read_lines(tmp_path / "run/metrics.jsonl")
    assert [(line["loss"], line["skipped"]) for line in lines] == [(None, True)] * 3


def test_a_run_that_has_diverged_fails_and_saves_no_model(stretto, tmp_path):
    data = make_text(tmp_path / "text.txt", 2000, seed=1)
    flags = ["--model", "gpt2-tiny", "--data", data, "--seq-len", 8, "--global-batch", 2]
    flags += ["--steps", 100, "--lr", 1e30, "--out", tmp_path / "run"]
    result = call(stretto, "train", "-n", 2, *flags)
    assert result.returncode == 1
    assert result.stderr.count("the run has diverged") == 1
    assert all(line["skipped"] for line in read_lines(tmp_path / "run/metrics.jsonl")[-50:])
    assert not (tmp_path / "run/model").exists()


def test_the_demo_learns_its_text_and_writes_nothing(stretto, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = call(stretto, "demo")
    assert result.returncode == 0, result.stderr
    report, sample = result.stdout.split("A sample of what the model writes:")
    assert "fsdp on 2 " in report
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", report)]
    assert losses[0] > 5
    assert losses[-1] < 1
    known = set(DEMO_TEXT.read_text().split())
    words = sample.split()
    assert len(set(words)) > 20
    assert sum(word in known for word in words) > 0.8 * len(words)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("sharding", ["ddp", "fsdp"])
def test_a_nan_on_a_rank_without_work_makes_all_skip_that_step_alone(train, tmp_path, sharding):
    flags = ["-n", 2, "--sharding", sharding, "--micro-batch", 64]
    train("gpt2-tiny", "run", *flags, "--fault", "nan:rank=1,step=2")
    lines = read_lines(tmp_path / "run/metrics.jsonl")
    assert [line.get("skipped", False) for line in lines] == [False, True, False]
    assert all(weight.isfinite().all() for weight in load_weights(tmp_path / "run/model").values())


@pytest.mark.parametrize("layout", [["-n", 1], ["-n", 2, "--tensor", 2]])
def test_a_wide_vocabulary_takes_less_memory_than_its_logits(stretto, tmp_path, layout):
    (tmp_path / "model").mkdir()
    shape = {"vocab_size": 50257, "n_embd": 64, "n_layer": 1, "n_head": 2, "n_positions": 1024}
    (tmp_path / "model/config.json").write_text(json.dumps({"model_type": "gpt2"} | shape))
    text = make_text(tmp_path / "text", 10_000, seed=0)
    flags = Setting(tmp_path / "model", text, steps=2, seq_len=1024, global_batch=4).flags()
    result = call(stretto, "train", *layout, *flags, "--micro-batch=4", "--out", tmp_path / "run")
    assert result.returncode == 0, result.stderr
    peak = read_lines(tmp_path / "run/metrics.jsonl")[-1]["peak_rss_bytes"]
    assert peak < 4 * 1024 * 50257 * 4
