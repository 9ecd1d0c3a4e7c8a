"""GPT-2 in plain PyTorch, with PyTorch's fused operators."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    positions: int
    vocabulary: int = 256
    head_width: int = 64


class Layer(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.head_width = shape.head_width
        self.attention_norm = nn.LayerNorm(shape.width)
        self.attention_in = nn.Linear(shape.width, 3 * shape.width)
        self.attention_out = nn.Linear(shape.width, shape.width)
        self.mlp_norm = nn.LayerNorm(shape.width)
        self.mlp_in = nn.Linear(shape.width, 4 * shape.width)
        self.mlp_out = nn.Linear(4 * shape.width, shape.width)

    def forward(self, x: Tensor) -> Tensor:
        # A head's query, key and value lie together, so a split by columns keeps heads whole.
        parts = self.attention_in(self.attention_norm(x)).unflatten(2, (-1, 3, self.head_width))
        queries, keys, values = (part.transpose(1, 2) for part in parts.unbind(3))
        mixed = functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        x = x + self.attention_out(mixed.transpose(1, 2).flatten(2))
        hidden = functional.gelu(self.mlp_in(self.mlp_norm(x)), approximate="tanh")
        return torch.add(x, self.mlp_out(hidden))


class Gpt(nn.Module):
    """The head is tied to the tokens' embedding. A pipeline's stage keeps only some layers."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.tokens = nn.Parameter(torch.empty(shape.vocabulary, shape.width))
        self.positions = nn.Parameter(torch.empty(shape.positions, shape.width))
        self.layers = nn.ModuleList(Layer(shape) for _ in range(shape.layers))
        self.norm = nn.LayerNorm(shape.width)
        self.embeds = self.predicts = True
        self.head_width = shape.head_width
        for name, parameter in self.named_parameters():
            if parameter.dim() == 2:
                writers = 2 * shape.layers if name.endswith("_out.weight") else 1
                nn.init.normal_(parameter, std=0.02 / math.sqrt(writers))
            elif name.endswith("bias"):
                nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        if self.embeds:
            x = functional.embedding(x, self.tokens) + self.positions[: x.size(1)]
        for layer in self.layers:
            x = layer(x)
        return functional.linear(self.norm(x), self.tokens) if self.predicts else x


def mean_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())
