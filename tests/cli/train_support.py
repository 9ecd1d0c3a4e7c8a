"""Models, text and flags for the tests of `stretto train`, and the numbers that it must give.

The numbers come from one process that runs transformers' models under PyTorch's own optimizers and
sampler. It shares no code with Stretto.
"""

import json
import math
import random
import subprocess
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch.utils.data import DistributedSampler
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    GPT2Config,
    GPT2LMHeadModel,
    PreTrainedModel,
)


@dataclass(frozen=True)
class Setting:
    """Each field is the flag of the same name. One that is None is left to its default."""

    model: Path
    data: Path
    val_data: Path | None = None
    steps: int = 20
    seq_len: int = 16
    global_batch: int = 7
    optimizer: str | None = None
    lr: float | None = None
    min_lr: float | None = None
    warmup: int | None = None
    lr_schedule: str | None = None
    beta1: float | None = None
    beta2: float | None = None
    momentum: float | None = None
    weight_decay: float | None = None
    clip: float | None = None
    seed: int | None = None
    eval_every: int | None = None
    no_shuffle: bool | None = None

    def flags(self) -> list[str]:
        given = {k.replace("_", "-"): v for k, v in asdict(self).items() if v is not None}
        return [f"--{name}" if v is True else f"--{name}={v}" for name, v in given.items()]


@dataclass(frozen=True)
class Outcome:
    metrics: list[dict[str, float]]
    weights: dict[str, torch.Tensor]


def call(stretto: str, *arguments: object) -> subprocess.CompletedProcess[str]:
    command = [stretto, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, timeout=600, check=False)
    # Text mode would turn a stray carriage return into a newline.
    output, errors = result.stdout.decode(), result.stderr.decode()
    return subprocess.CompletedProcess(command, result.returncode, output, errors)


def save_with_noise(model: PreTrainedModel, folder: Path) -> PreTrainedModel:
    """Gives it weights that are large enough for every part of the maths to show."""
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_gain = parameter.ndim == 1 and name.endswith("weight")
            parameter.normal_(1.0 if is_gain else 0.0, 0.25, generator=generator)
    model.save_pretrained(folder)
    return model


def make_model(folder: Path, **changes: object) -> PreTrainedModel:
    """Saves a GPT-2."""
    shape = {"vocab_size": 131, "n_positions": 19, "n_embd": 24, "n_layer": 2, "n_head": 3}
    rates = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    tokens = {"bos_token_id": None, "eos_token_id": None}
    config = GPT2Config(**(shape | rates | tokens | changes))
    return save_with_noise(GPT2LMHeadModel(config), folder)


def make_llama(folder: Path, family: str = "llama", **changes: object) -> PreTrainedModel:
    """Saves a Llama 3 or its like. Its heads have a rotation in each band, and "e" pads."""
    shape = {"vocab_size": 131, "hidden_size": 24, "intermediate_size": 37, "num_hidden_layers": 3}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 6}
    band = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
    rotary = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0} | band
    others = {"rope_parameters": rotary, "pad_token_id": ord("e")}
    config = AutoConfig.for_model(family, **(shape | heads | others | changes))
    return save_with_noise(AutoModelForCausalLM.from_config(config), folder)


def edit_config(folder: Path, **changes: object) -> None:
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def make_text(path: Path, size: int, seed: int) -> Path:
    words = ["one", "voice", "enters", "before", "the", "last", "has", "finished", "again.\n"]
    path.write_text(" ".join(random.Random(seed).choices(words, k=size))[:size])
    return path


def read_lines(path: Path) -> list[dict[str, float]]:
    def refuse(word: str) -> None:
        raise ValueError(f"{word} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in path.read_text().splitlines()]


def load_weights(folder: Path) -> dict[str, torch.Tensor]:
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return dict(model.state_dict())


def read_outcome(run: Path) -> Outcome:
    return Outcome(read_lines(run / "metrics.jsonl"), load_weights(run / "model"))


def cut(path: Path, length: int) -> torch.Tensor:
    tokens = np.load(path).tolist() if path.suffix == ".npy" else list(path.read_bytes())
    starts = range(0, len(tokens) - length, length)
    return torch.tensor([tokens[start : start + length + 1] for start in starts])


def mean_loss(model: PreTrainedModel, rows: torch.Tensor) -> torch.Tensor:
    logits = model(input_ids=rows[:, :-1]).logits
    # Along any dimension but the last, PyTorch sums a real vocabulary with an error of 1e-4.
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


def given[T](value: T | None, default: T) -> T:
    return default if value is None else value


def rates(setting: Setting) -> list[float]:
    peak, floor, warmup = given(setting.lr, 3e-4), setting.min_lr or 0.0, setting.warmup or 0
    rising = np.linspace(0, peak, warmup + 1)[1:]
    angle = np.linspace(0, math.pi, setting.steps - warmup + 1)[1:]
    heights = {"cosine": np.cos(angle / 2) ** 2, "linear": 1 - angle / math.pi}
    height = heights.get(setting.lr_schedule or "constant", np.ones_like(angle))
    return [*rising.tolist(), *(floor + (peak - floor) * height).tolist()]


def batches(setting: Setting) -> torch.Tensor:
    samples = cut(setting.data, setting.seq_len)
    sampler = DistributedSampler(samples, 1, 0, not setting.no_shuffle, setting.seed or 0)
    needed = setting.steps * setting.global_batch
    order: list[int] = []
    for epoch in range(math.ceil(needed / len(samples))):
        sampler.set_epoch(epoch)
        order.extend(sampler)
    return samples[order[:needed]].view(setting.steps, setting.global_batch, -1)


class MuonAndAdamW:
    def __init__(self, groups, betas):
        matrices = [each for each in groups if each["is_layers_matrix"]]
        others = [each for each in groups if not each["is_layers_matrix"]]
        self.muon = torch.optim.Muon(matrices, adjust_lr_fn="match_rms_adamw")
        self.adamw = torch.optim.AdamW(others, betas=betas)
        self.param_groups = self.muon.param_groups + self.adamw.param_groups

    def step(self):
        # In fp32, `stretto train` does not round the matrices that it orthogonalises.
        with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):
            self.muon.step()
        self.adamw.step()


def optimizer_for(model: PreTrainedModel, setting: Setting):
    decay = given(setting.weight_decay, 0.1)
    groups = [{"params": [p], "weight_decay": decay * (p.ndim > 1)} for p in model.parameters()]
    if setting.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=setting.momentum or 0.0)
    betas = given(setting.beta1, 0.9), given(setting.beta2, 0.95)
    if setting.optimizer == "muon":
        for group, (name, parameter) in zip(groups, model.named_parameters(), strict=True):
            group["is_layers_matrix"] = parameter.ndim == 2 and ".h." in name
        return MuonAndAdamW(groups, betas)
    return torch.optim.AdamW(groups, betas=betas)


@cache
def one_process(setting: Setting) -> Outcome:
    torch.set_num_threads(1)
    # It stays in evaluation mode, which is training without dropout.
    model = AutoModelForCausalLM.from_pretrained(setting.model, dtype=torch.float32)
    optimizer = optimizer_for(model, setting)
    metrics = []
    for step, (rows, rate) in enumerate(zip(batches(setting), rates(setting), strict=True), 1):
        model.zero_grad()
        loss = mean_loss(model, rows)
        loss.backward()
        limit = given(setting.clip, 1.0) or math.inf
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), limit)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        metrics.append({"step": step, "loss": loss.item(), "grad_norm": norm.item(), "lr": rate})
        if setting.val_data and (
            step == setting.steps or step % (setting.eval_every or math.inf) == 0
        ):
            metrics[-1]["val_loss"] = mean_loss(
                model, cut(setting.val_data, setting.seq_len)
            ).item()
    return Outcome(metrics, dict(model.state_dict()))


def disagreements(found: Outcome, expected: Outcome) -> set[str]:
    """Which of loss, val_loss, grad_norm, lr and weights are further apart than is promised."""
    faults = set()
    for ours, theirs in zip(found.metrics, expected.metrics, strict=True):
        assert ours["step"] == theirs["step"]
        assert ("val_loss" in ours) == ("val_loss" in theirs)
        limits = {
            "loss": 1e-4,
            "val_loss": 1e-4,
            "grad_norm": 1e-3 * theirs["grad_norm"],
            "lr": 1e-12,
        }
        faults |= {
            key for key in limits.keys() & theirs if not abs(ours[key] - theirs[key]) <= limits[key]
        }
    assert found.weights.keys() == expected.weights.keys()
    for name, weight in expected.weights.items():
        if not torch.allclose(found.weights[name], weight, rtol=0, atol=1e-5):
            faults.add("weights")
    return faults
