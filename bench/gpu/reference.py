"""The numbers that every layout must give: one process of plain PyTorch, on the CPU, in fp32."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from peers.gpt import Gpt, mean_loss
from peers.llama import Llama
from peers.models import build_model, published_weights
from peers.recipe import CLIP, adamw
from torch import Tensor, nn

from .machine import Metrics
from .models import Config, write_config

STEPS, SEQ_LEN, GLOBAL_BATCH = 6, 32, 8
# From the names of the peers' modules to those of Hugging Face.
LLAMA_NAMES = {
    "tokens": "embed_tokens.weight",
    "attention_norm": "input_layernorm",
    "queries": "self_attn.q_proj",
    "keys": "self_attn.k_proj",
    "values": "self_attn.v_proj",
    "attention_out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "mlp_in": "mlp.up_proj",
    "mlp_out": "mlp.down_proj",
}


@dataclass(frozen=True)
class Reference:
    folder: Path
    """The model before its first step, for Stretto and, in state.pt, for the peers' modules."""
    flags: list[str]
    """What makes `stretto train` do the same, but for the number of steps."""
    metrics: Metrics


def published(model: Gpt | Llama) -> dict[str, Tensor]:
    if isinstance(model, Gpt):
        return published_weights(model)
    return {
        ".".join(LLAMA_NAMES.get(part, part) for part in name.split(".")): weight
        for name, weight in model.state_dict().items()
    }


def write_safetensors(weights: dict[str, Tensor], path: Path) -> None:
    header, data = {}, bytearray()
    for name, weight in weights.items():
        start = len(data)
        data += bytes(weight.flatten().view(torch.uint8).tolist())
        header[name] = {"dtype": "F32", "shape": weight.shape, "data_offsets": [start, len(data)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def batches(text: Path) -> tuple[Tensor, ...]:
    tokens = torch.tensor(list(text.read_bytes()[: STEPS * GLOBAL_BATCH * SEQ_LEN + 1]))
    return tokens.unfold(0, SEQ_LEN + 1, SEQ_LEN).chunk(STEPS)


def train(model: nn.Module, text: Path) -> Metrics:
    optimizer = adamw(model)
    metrics = []
    for step, rows in enumerate(batches(text), 1):
        loss = mean_loss(model(rows[:, :-1]), rows[:, 1:])
        torch.autograd.backward(loss)
        norm = nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
        metrics.append({"step": step, "loss": loss.item(), "grad_norm": norm.item()})
    return metrics


def make_reference(config: Config, folder: Path, text: Path) -> Reference:
    torch.manual_seed(0)
    model = build_model(write_config(config, folder))
    # Fresh weights are so small that a fault in attention would hardly show.
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    write_safetensors(published(model), folder / "model.safetensors")
    torch.save(model.state_dict(), folder / "state.pt")
    flags = [f"--model={folder}", f"--data={text}", "--no-shuffle"]
    flags += [f"--seq-len={SEQ_LEN}", f"--global-batch={GLOBAL_BATCH}"]
    return Reference(folder, flags, train(model, text))
