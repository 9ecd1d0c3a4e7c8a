"""Llama in plain PyTorch, with its head tied to the tokens' embedding, as in Llama 3.2 1B."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


def rotate(heads: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
    low, high = heads.chunk(2, dim=-1)
    return heads * cosines + torch.cat([-high, low], dim=-1) * sines


class Layer(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        width, hidden = config["hidden_size"], config["intermediate_size"]
        self.head_width = width // config["num_attention_heads"]
        shared = config["num_key_value_heads"] * self.head_width
        self.attention_norm = nn.RMSNorm(width, config["rms_norm_eps"])
        self.queries = nn.Linear(width, width, bias=False)
        self.keys = nn.Linear(width, shared, bias=False)
        self.values = nn.Linear(width, shared, bias=False)
        self.attention_out = nn.Linear(width, width, bias=False)
        self.mlp_norm = nn.RMSNorm(width, config["rms_norm_eps"])
        self.gate = nn.Linear(width, hidden, bias=False)
        self.mlp_in = nn.Linear(width, hidden, bias=False)
        self.mlp_out = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        queries, keys, values = (
            project(normed).unflatten(2, (-1, self.head_width)).transpose(1, 2)
            for project in (self.queries, self.keys, self.values)
        )
        queries, keys = rotate(queries, cosines, sines), rotate(keys, cosines, sines)
        mixed = functional.scaled_dot_product_attention(
            queries, keys, values, is_causal=True, enable_gqa=True
        )
        x = x + self.attention_out(mixed.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        return torch.add(x, self.mlp_out(functional.silu(self.gate(normed)) * self.mlp_in(normed)))


class Llama(nn.Module):
    """`config` is what a Hugging Face folder's config.json holds."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        width = config["hidden_size"]
        self.tokens = nn.Parameter(torch.empty(config["vocab_size"], width))
        self.layers = nn.ModuleList(Layer(config) for _ in range(config["num_hidden_layers"]))
        self.norm = nn.RMSNorm(width, config["rms_norm_eps"])
        for parameter in self.parameters():
            if parameter.dim() == 2:
                nn.init.normal_(parameter, std=0.02)
        head_width = width // config["num_attention_heads"]
        speeds = config["rope_theta"] ** -(torch.arange(0, head_width, 2) / head_width)
        angles = torch.arange(config["max_position_embeddings"])[:, None] * speeds.repeat(2)
        self.turns = nn.Buffer(torch.stack([angles.cos(), angles.sin()]), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        x = functional.embedding(x, self.tokens)
        cosines, sines = self.turns[:, : x.size(1)].to(x.dtype)
        for layer in self.layers:
            x = layer(x, cosines, sines)
        return functional.linear(self.norm(x), self.tokens)
