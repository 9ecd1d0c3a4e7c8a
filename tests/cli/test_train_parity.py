"""`stretto train` gives the numbers of one process, on any number of ranks."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from train_support import (
    Setting,
    call,
    disagreements,
    make_model,
    make_text,
    one_process,
    read_outcome,
)


@pytest.fixture(scope="module")
def adamw(tmp_path_factory):
    """23 samples, so batches of 7 straddle epochs and divide among no number of ranks but 1."""
    folder = tmp_path_factory.mktemp("inputs")
    make_model(folder / "model")
    return Setting(
        model=folder / "model",
        data=make_text(folder / "train.txt", 23 * 16 + 9, seed=1),
        val_data=make_text(folder / "held-out.txt", 5 * 16 + 1, seed=2),
    )


@pytest.fixture(scope="module")
def sgd(adamw):
    """Adam hides a gradient's scale. The clip binds on some of these steps and not on others."""
    schedule = {"lr": 0.1, "min_lr": 0.005, "warmup": 3, "lr_schedule": "cosine"}
    return replace(
        adamw,
        optimizer="sgd",
        momentum=0.5,
        weight_decay=0.2,
        clip=1.5,
        seed=5,
        eval_every=6,
        **schedule,
    )


@pytest.fixture
def train(stretto, tmp_path):
    def run(setting, ranks, *more):
        result = call(
            stretto, "train", "-n", ranks, *setting.flags(), "--out", tmp_path / "run", *more
        )
        assert result.returncode == 0, result.stderr
        return read_outcome(tmp_path / "run")

    return run


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_sgd(train, sgd, ranks):
    assert not disagreements(train(sgd, ranks), one_process(sgd))


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_adamw_with_every_default(train, adamw, ranks):
    # A key's bias has no true gradient, and Adam turns its rounding noise into whole steps.
    assert disagreements(train(adamw, ranks), one_process(adamw)) <= {"weights"}


@pytest.mark.parametrize(("ranks", "batch"), [(2, 1), (3, 2), (4, 2)])
def test_fewer_samples_than_ranks(train, sgd, ranks, batch):
    setting = replace(sgd, global_batch=batch)
    assert not disagreements(train(setting, ranks), one_process(setting))


@pytest.mark.parametrize("sharding", ["ddp", "oss", "sdp", "zero3"])
def test_every_sharding_with_uneven_microbatches(train, sgd, sharding):
    found = train(sgd, 2, "--sharding", sharding, "--micro-batch", 3)
    assert not disagreements(found, one_process(sgd))


@pytest.mark.parametrize(
    ("ranks", "layout"), [(3, ""), (3, "--tensor 3"), (4, "--pipeline 2 --sharding ddp")]
)
def test_muon(train, adamw, ranks, layout):
    muon = replace(adamw, optimizer="muon", lr=3e-3)
    found, expected = train(muon, ranks, *layout.split()), one_process(muon)
    assert disagreements(found, expected) <= {"weights"}
    for name, weight in expected.weights.items():
        if ".h." in name and weight.dim() == 2:
            torch.testing.assert_close(found.weights[name], weight, rtol=0, atol=1e-4)


def test_hybrid_sharding_with_recomputation(train, sgd):
    assert not disagreements(train(sgd, 4, "--shard-group", 2, "--recompute"), one_process(sgd))


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 0.02), ("fp16", 0.002)])
def test_half_precision_stays_close(train, sgd, precision, tolerance):
    pairs = zip(
        train(sgd, 2, "--precision", precision).metrics, one_process(sgd).metrics, strict=True
    )
    assert 1e-5 < max(abs(ours["loss"] - theirs["loss"]) for ours, theirs in pairs) < tolerance


def test_the_setting_clips_some_steps_and_not_others(sgd):
    assert {line["grad_norm"] > sgd.clip for line in one_process(sgd).metrics} == {True, False}


def test_the_setting_notices_a_dropped_weight_decay(train, sgd):
    found = train(replace(sgd, weight_decay=0.0), 1)
    assert disagreements(found, one_process(sgd)) >= {"loss", "weights"}


def test_the_setting_notices_the_other_gelu(train, sgd, tmp_path):
    make_model(tmp_path / "exact", activation_function="gelu")
    swapped = replace(sgd, model=tmp_path / "exact")
    found = train(swapped, 1)
    assert "weights" in disagreements(found, one_process(sgd))
    assert not disagreements(found, one_process(swapped))


@pytest.mark.parametrize("activation", ["relu", "silu", "quick_gelu"])
def test_other_configs_in_sharded_bf16_files(train, sgd, tmp_path, activation):
    model = make_model(
        tmp_path / "whole",
        activation_function=activation,
        n_inner=37,
        layer_norm_epsilon=1e-2,
        scale_attn_weights=activation != "relu",
        scale_attn_by_inverse_layer_idx=True,
        tie_word_embeddings=False,
    )
    model.to(torch.bfloat16).save_pretrained(tmp_path / "sharded", max_shard_size="10KB")
    assert (tmp_path / "sharded/model.safetensors.index.json").exists()
    setting = replace(sgd, model=tmp_path / "sharded", steps=5)
    assert not disagreements(train(setting, 1), one_process(setting))


def test_old_fp16_files_and_npy_tokens_under_the_other_flags(train, adamw, tmp_path):
    model = make_model(
        tmp_path / "old", vocab_size=300, attn_pdrop=0.5, resid_pdrop=0.5, embd_pdrop=0.5
    )
    tensors = model.half().transformer.state_dict() | {"h.0.attn.bias": torch.ones(1, 1, 19, 19)}
    save_file(tensors, tmp_path / "old/model.safetensors", {"format": "pt"})
    np.save(
        tmp_path / "tokens.npy", np.random.default_rng(0).integers(300, size=200, dtype=np.uint16)
    )
    setting = Setting(
        model=tmp_path / "old",
        data=tmp_path / "tokens.npy",
        seq_len=19,
        lr=0.01,
        lr_schedule="linear",
        beta1=0.7,
        beta2=0.8,
        weight_decay=1.0,
        clip=0.0,
        no_shuffle=True,
    )
    assert disagreements(train(setting, 2, "--dropout", 0), one_process(setting)) <= {"weights"}
