"""The examples in examples/python. tests/install runs first_trainer.py, from a wheel, and
tests/trainers those that need other libraries."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config

ROOT = Path(__file__).parents[2]


@pytest.fixture
def losses_of(stretto):
    def run(name, *arguments):
        launch = [stretto, "run", "-n2", "--threads=1", "--heartbeat-timeout=120", "--"]
        words = [*launch, sys.executable, ROOT / f"examples/python/{name}.py", *arguments]
        result = subprocess.run(words, capture_output=True, text=True, timeout=600)
        assert result.returncode == 0, result.stdout + result.stderr
        return [float(each) for each in re.findall(r"loss (\S+)", result.stdout)]

    return run


def test_the_pipeline_learns(losses_of):
    (loss,) = losses_of("pipeline")
    assert loss < 0.5


def test_fine_tuning_leaves_a_folder_that_transformers_loads(losses_of, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer.save_pretrained(tmp_path)
    torch.manual_seed(0)
    config = GPT2Config(n_embd=16, n_layer=2, n_head=2, n_positions=16)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    text = ROOT / "LICENSE"
    flags = ["--steps=12", "--seq-len=16", "--global-batch=5", "--lr=0.03"]
    losses = losses_of("fine_tune", tmp_path, text, tmp_path / "run", *flags)
    assert len(losses) == 12
    tuned = AutoModelForCausalLM.from_pretrained(tmp_path / "run/model")
    tokens = tokenizer(text.read_text(), return_tensors="pt").input_ids[0, :320].view(-1, 16)
    assert tuned(tokens, labels=tokens).loss < losses[0] - 1


def test_a_split_model_learns_and_one_rank_saves_it(losses_of, tmp_path):
    (loss,) = losses_of("split_model", "--pipeline=2", f"--out={tmp_path}")
    tokens = torch.tensor([list(b"import transformers\nfrom torch import nn")])
    assert max(loss, AutoModelForCausalLM.from_pretrained(tmp_path)(tokens, labels=tokens).loss) < 4


def test_the_reward_of_grpo_rises_through_the_kill_of_a_generator(stretto):
    words = [stretto, "run", "-n3", "--threads=1", "--heartbeat-timeout=120", "--independent=2"]
    words += ["--fault=kill:rank=2,actor=generator,message=20", "--", sys.executable]
    words += [ROOT / "examples/python/grpo.py", "--steps=60"]
    result = subprocess.run(words, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "restarting it alone" in result.stderr
    steps, rewards = zip(*re.findall(r"step (\d+): reward (\S+)", result.stdout), strict=True)
    assert list(map(int, steps)) == list(range(1, 61))
    assert float(rewards[0]) < 0.2 and float(rewards[-1]) > 0.6


def test_every_rank_adds_to_the_first_actor(stretto):
    words = [stretto, "run", "-n2", "--", sys.executable, ROOT / "examples/python/first_actor.py"]
    result = subprocess.run(words, capture_output=True, text=True, timeout=600, check=True)
    assert max(float(line.split()[-1]) for line in result.stdout.splitlines()) == 12
