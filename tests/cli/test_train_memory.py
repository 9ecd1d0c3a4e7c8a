"""`--sharding auto` keeps real processes within their budget, and `stretto plan` foresees it."""

import json
import re
from itertools import count

import pytest
from train_support import (
    Setting,
    call,
    disagreements,
    make_llama,
    make_model,
    make_text,
    one_process,
    read_lines,
    read_outcome,
)

MIB = 2**20
# 6M parameters. Weights, gradients and activations each leave about 25 MiB to choose.
SHAPE = {"n_layer": 8, "n_embd": 256, "n_head": 4, "n_positions": 64, "vocab_size": 256}
WORK = ["-n2", "--seq-len=64", "--global-batch=12", "--micro-batch=3", "--device=cpu"]


@pytest.fixture
def model(tmp_path):
    rates = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2"} | SHAPE | rates))
    return f"--model={tmp_path}"


@pytest.fixture
def train(stretto, model, tmp_path):
    text, runs = make_text(tmp_path / "text.txt", 5000, 0), count()

    def train(*flags, status=0, out=None):
        out = out or tmp_path / f"run-{next(runs)}"
        words = [model, *WORK, f"--data={text}", "--steps=4", "--threads=1", f"--out={out}"]
        result = call(stretto, "train", *words, *flags)
        assert result.returncode == status, result.stderr
        return result, out

    return train


def asked_for(result):
    return int(re.search(r"a rank needs (?:about )?(\d+)MiB", result.stderr)[1])


def test_five_budgets_are_kept_and_foreseen(stretto, model, train):
    def plan(*flags):
        result = call(stretto, "plan", model, *WORK, *flags, "--pipeline=1", "--tensor=1", "--json")
        return json.loads(result.stdout)["layouts"][0]

    refused, out = train("--sharding=auto", "--memory=20MiB", status=2)
    assert not out.exists()
    train("--sharding=auto", f"--memory={asked_for(refused)}MiB", "--steps=1")
    expected = read_lines(train()[1] / "metrics.jsonl")
    nearly = expected[0]["peak_rss_bytes"] // MIB - 30
    least = asked_for(train("--sharding=auto", f"--memory={nearly}MiB", status=1)[0])

    sent = []
    for budget in range(least, least + 81, 20):
        flags = ["--sharding=auto", f"--memory={budget}MiB"]
        result, out = train(*flags)
        found = read_lines(out / "metrics.jsonl")
        assert found[-1]["peak_rss_bytes"] <= budget * MIB
        losses = [[each["loss"] for each in run] for run in (found, expected)]
        assert losses[0] == pytest.approx(losses[1], abs=1e-5)
        sent += map(float, re.findall(r"([\d.]+) MiB sent in a step", result.stdout))
        assert plan(*flags)["training_bytes"] == pytest.approx(
            found[-1]["peak_rss_bytes"], rel=0.15
        )
    assert "10 of 10 units stay gathered, 11 of 11 reduce" in result.stdout
    assert ", 0 of " in result.stdout
    assert plan("--sharding=auto")["sent_bytes"]["data"] / MIB == pytest.approx(sent[-1], rel=0.02)
    assert len(sent) == 5
    assert sent[-1] < 0.4 * sent[0]


def test_a_recovery_under_a_tight_budget_ends_on_the_same_bits(train):
    budget = asked_for(train("--sharding=auto", "--memory=20MiB", status=2)[0]) + 20
    flags = ["--sharding=auto", f"--memory={budget}MiB", "--snapshot-every=1", "--keep=9"]
    _, out = train(*flags, "--checkpoint-every=1", "--fault=kill:rank=1,step=3")
    recovered = read_lines(out / "metrics.jsonl")
    # Another start could choose otherwise, so this goes on from before the fault.
    for step in (2, 3, 4):
        (out / f"checkpoints/step-{step}").rename(out / f"step-{step}")
    train("--resume", out=out)
    again = read_lines(out / "metrics.jsonl")
    assert [(x["loss"], x["grad_norm"]) for x in again] == [
        (x["loss"], x["grad_norm"]) for x in recovered
    ]
    train("--resume", "--sharding=fsdp", "--steps=5", out=out)


def test_a_budget_needs_automatic_sharding(train):
    assert "--memory has no effect without" in train("--memory=1GB", "--steps=1")[0].stderr
    assert "such as 80GB" in train("--sharding=auto", "--memory=lots", status=2)[0].stderr


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_wide_layers_on_several_threads_give_the_numbers_of_one_process(
    stretto, tmp_path, architecture
):
    """Large products may go to another library, and the fused kernels then use the threads."""
    if architecture == "gpt2":
        made = make_model(tmp_path / "model", n_embd=132, n_positions=70)
    else:
        made = make_llama(tmp_path / "model", hidden_size=136, intermediate_size=301, head_dim=22)
    for parameter in made.parameters():
        parameter.data *= 0.3 if parameter.dim() == 2 else 1
    made.save_pretrained(tmp_path / "model")
    texts = (make_text(tmp_path / f"{seed}.txt", 3000, seed) for seed in (0, 1))
    setting = Setting(tmp_path / "model", *texts, 3, 70, 10, optimizer="sgd", lr=0.1)
    flags = ["-n2", "--threads=2", "--micro-batch=3", f"--out={tmp_path / 'run'}"]
    result = call(stretto, "train", *setting.flags(), *flags)
    assert result.returncode == 0, result.stderr
    assert not disagreements(read_outcome(tmp_path / "run"), one_process(setting))
