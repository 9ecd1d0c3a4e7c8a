"""Both models give the numbers of one process when pipeline and tensor ranks split them.

The layouts are a sample that has every schedule and every sharding mode.
tests/strategies has the whole product, on a smaller model.
"""

from dataclasses import replace

import pytest
from train_support import (
    Setting,
    call,
    disagreements,
    edit_config,
    make_llama,
    make_model,
    make_text,
    one_process,
    read_lines,
    read_outcome,
)


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    """No number of tensor ranks divides the vocabulary, the MLP's width or GPT-2's positions."""
    folder = tmp_path_factory.mktemp("inputs")
    make_model(folder / "gpt2", n_head=4, n_layer=3, n_inner=37)
    make_llama(folder / "llama")
    make_llama(folder / "tied", tie_word_embeddings=True, attention_bias=True, mlp_bias=True)
    common = {
        "data": make_text(folder / "train.txt", 23 * 16 + 9, seed=1),
        "val_data": make_text(folder / "held-out.txt", 3 * 16 + 1, seed=2),
        "steps": 3,
        "optimizer": "sgd",
        "lr": 0.1,
        "momentum": 0.5,
    }
    return {name: Setting(model=folder / name, **common) for name in ["gpt2", "llama", "tied"]}


@pytest.fixture
def train(stretto, tmp_path):
    def run(setting, layout, name="run"):
        result = call(stretto, "train", *setting.flags(), *layout.split(), "--out", tmp_path / name)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("gpt2", "-n 4 --pipeline 2 --schedule gpipe --sharding zero2 --stages 1,4"),
        ("gpt2", "-n 4 --pipeline 2 --schedule interleaved --sharding zero1"),
        ("gpt2", "-n 4 --tensor 4 --sequence-parallel --sharding ddp --recompute"),
        ("gpt2", "-n 8 --pipeline 2 --tensor 2 --schedule zero-bubble"),
        ("llama", "-n 4 --pipeline 2 --schedule zero-bubble --sharding ddp"),
        ("llama", "-n 4 --tensor 4"),
        ("tied", "-n 2 --pipeline 2 --schedule interleaved --recompute"),
        ("tied", "-n 8 --pipeline 2 --tensor 2 --sequence-parallel --micro-batch 2"),
    ],
)
def test_a_layout(train, settings, tmp_path, model, layout):
    train(settings[model], layout)
    assert not disagreements(read_outcome(tmp_path / "run"), one_process(settings[model]))


YARN = {
    "rope_type": "yarn",
    "rope_theta": 100.0,
    "factor": 4.0,
    "original_max_position_embeddings": 8,
}
LATE_WINDOWS = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}


@pytest.mark.parametrize(
    ("family", "changes", "layout"),
    [
        ("mistral", {"sliding_window": 5}, "-n 1"),
        ("qwen2", LATE_WINDOWS | {"rope_parameters": YARN}, "-n 2 --pipeline 2"),
        ("qwen3", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "-n 2 --tensor 2"),
        ("qwen3", LATE_WINDOWS | {"attention_bias": True}, "-n 2 --tensor 2 --sequence-parallel"),
    ],
)
def test_a_family_that_is_a_setting_of_llama(train, settings, tmp_path, family, changes, layout):
    make_llama(tmp_path / family, family, **changes)
    setting = replace(settings["llama"], model=tmp_path / family)
    train(setting, layout)
    assert not disagreements(read_outcome(tmp_path / "run"), one_process(setting))


def test_llama_with_the_old_form_of_rotary_positions(train, settings, tmp_path):
    make_llama(tmp_path / "old", num_key_value_heads=1, hidden_act="gelu", rms_norm_eps=1e-2)
    scaling = {"type": "linear", "factor": 2.0}
    edit_config(tmp_path / "old", rope_parameters=None, rope_theta=50.0, rope_scaling=scaling)
    setting = replace(settings["llama"], model=tmp_path / "old")
    train(setting, "-n 1")
    assert not disagreements(read_outcome(tmp_path / "run"), one_process(setting))


@pytest.mark.parametrize(("model", "more"), [("gpt2", "--sequence-parallel"), ("llama", "")])
def test_dropout_on_tensor_ranks_is_alike_in_a_pipeline(train, settings, tmp_path, model, more):
    common = f"--tensor 2 {more} --dropout 0.3 --micro-batch 2"
    train(settings[model], f"-n 2 {common}", "flat")
    train(settings[model], f"-n 4 {common} --pipeline 2 --recompute", "piped")
    flat = read_outcome(tmp_path / "flat")
    assert not disagreements(read_outcome(tmp_path / "piped"), flat)
    assert "loss" in disagreements(flat, one_process(settings[model]))


def test_a_split_preset_starts_and_writes_as_a_whole_one(train, settings, tmp_path):
    setting = replace(settings["llama"], model="llama-tiny", val_data=None, steps=1)
    # From 3 bytes to more than --seq-len, so the window has every length.
    writing = "--generate 16 --prompt one --temperature 0.05"
    layout = "-n 4 --pipeline 2 --schedule interleaved --chunks 3 --tensor 2 --sequence-parallel"
    whole = train(setting, f"-n 1 {writing}", "whole")
    split = train(setting, f"{layout} {writing}", "split")
    assert "1 data x 2 pipeline x 2 tensor ranks" in split
    assert "interleaved, with 1 + 1 + 1 + 1 + 1 + 1 blocks" in split
    assert split.split("writes:")[1] == whole.split("writes:")[1]
    assert not disagreements(read_outcome(tmp_path / "split"), read_outcome(tmp_path / "whole"))
    assert read_lines(tmp_path / "split/events.jsonl")[0]["settings"]["micro_batch"] == 1
