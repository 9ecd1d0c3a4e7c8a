"""distilgpt2 as it is published, from text to a fine-tuned folder. It is downloaded once."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer, normalizers, processors
from tokenizers.models import BPE
from tokenizers.trainers import BpeTrainer
from train_support import Setting, call, cut, mean_loss, one_process, read_lines
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "distilbert/distilgpt2"
PROSE = (Path(__file__).parents[2] / "apps/settings/demo_text.txt").read_text()


@pytest.fixture(scope="module")
def published():
    wanted = ["*.json", "*.txt", "*.safetensors"]
    return Path(snapshot_download(NAME, allow_patterns=wanted, ignore_patterns=["*/*"]))


def tokenize(stretto, model, out, *texts):
    result = call(stretto, "tokenize", "--model", model, *texts, "--out", out)
    assert result.returncode == 0, result.stderr
    return np.load(out).tolist()


def test_the_loss_is_that_of_transformers_before_and_after_tuning(stretto, published, tmp_path):
    for name, text in [("train", PROSE[:-300]), ("val", PROSE[-300:])]:
        (tmp_path / name).write_text(text)
        tokenize(stretto, NAME, tmp_path / f"{name}.npy", tmp_path / name)
    held_out = tmp_path / "val.npy"
    setting = Setting(NAME, tmp_path / "train.npy", held_out, steps=10, global_batch=2, lr=1e-4)

    def evaluate(model, *layout):
        flags = ["--model", model, "--data", held_out, "--seq-len", 16, "--json"]
        result = call(stretto, "eval", *flags, *layout)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    rows = cut(held_out, 16)
    with torch.no_grad():
        before = mean_loss(AutoModelForCausalLM.from_pretrained(published), rows).item()
    found = evaluate(NAME, "-n", 2)
    assert found["loss"] == pytest.approx(before, abs=1e-4)
    assert found["perplexity"] == pytest.approx(np.exp(found["loss"]))
    assert found["tokens"] == 16 * len(rows)

    run = tmp_path / "run"
    more = ["--dropout", 0, "--checkpoint-every", "never", "--snapshot-every", "off"]
    result = call(stretto, "train", "-n", 2, *setting.flags(), *more, "--out", run)
    assert result.returncode == 0, result.stderr
    # Without the cache, which would hold on to the weights.
    expected = one_process.__wrapped__(replace(setting, model=published)).metrics
    losses = [line["loss"] for line in read_lines(run / "metrics.jsonl")]
    assert losses == pytest.approx([line["loss"] for line in expected], abs=1e-4)
    after = expected[-1]["val_loss"]
    assert abs(after - before) > 0.01
    assert evaluate(run / "model", "-n", 2, "--tensor", 2)["loss"] == pytest.approx(after, abs=1e-4)
    assert AutoTokenizer.from_pretrained(run / "model").encode("Hello world") == [15496, 995]
    (run / "model/model.safetensors").unlink()


def test_text_as_people_save_it_gives_the_tokenizers_tokens(stretto, published, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(published)
    long, short = (PROSE + "\tCafé, 賦格.\n\n") * 100, "Two\nlines é\n"
    folder = tmp_path / "my téxts"
    folder.mkdir()
    (folder / "1.txt").write_text(long, encoding="utf-8-sig", newline="\r\n")
    (folder / "2.txt").write_text(short, newline="\r\n")
    (folder / "3.jsonl").write_text(f"{json.dumps({'text': short})}\n\n" * 2)
    expected = tokenizer.encode(long) + [50256, *tokenizer.encode(short)] * 3
    assert tokenize(stretto, published.parents[1], tmp_path / "all.npy", folder) == expected

    (folder / "4.txt").write_text(short, encoding="latin-1")
    result = call(stretto, "tokenize", "--model", NAME, folder, "--out", tmp_path / "bad.npy")
    assert result.returncode == 2
    assert "4.txt:2: byte 0xe9 is not UTF-8" in result.stderr
    (folder / "4.txt").write_text(short, encoding="utf-16")
    result = call(stretto, "tokenize", "--model", NAME, folder, "--out", tmp_path / "bad.npy")
    assert "4.txt:1: byte 0xff is not UTF-8" in result.stderr
    assert {path.name for path in tmp_path.iterdir()} == {folder.name, "all.npy"}


def test_a_tokenizer_that_marks_the_start_of_a_text_as_llama_2_does(stretto, tmp_path):
    tokenizer = Tokenizer(BPE())
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    words = [*PROSE.split(), "\n"]
    tokenizer.train_from_iterator(words, BpeTrainer(special_tokens=["<s>"], show_progress=False))
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "text").write_text(PROSE * 100)
    found = tokenize(stretto, tmp_path, tmp_path / "all.npy", tmp_path / "text")
    assert found == tokenizer.encode(PROSE * 100).ids
