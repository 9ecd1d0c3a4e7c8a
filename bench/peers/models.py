"""Builds the model that a Hugging Face folder's config.json describes.

As a program, it gives the folder of a GPT-2 fresh weights, for every trainer to start from.
"""

import json
import sys
from pathlib import Path

import torch
from torch import Tensor

from .gpt import Gpt, Shape
from .llama import Llama

WEIGHTS = "model.safetensors"


def build_model(folder: Path) -> Gpt | Llama:
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] == "llama":
        return Llama(config)
    width = config["n_embd"]
    sizes = config["n_positions"], config["vocab_size"], width // config["n_head"]
    return Gpt(Shape(config["n_layer"], width, *sizes))


def load_model(folder: Path) -> Gpt | Llama:
    """With the weights that this program has put in the folder, if it has."""
    model = build_model(folder)
    if isinstance(model, Gpt) and (folder / WEIGHTS).exists():
        from safetensors.torch import load_file

        stored = load_file(folder / WEIGHTS)
        for name, view in views_by_stored_name(model).items():
            view.copy_(stored[name].view(view.shape))
    return model


def published_weights(model: Gpt) -> dict[str, Tensor]:
    return {
        name: (view.flatten(-3) if view.dim() > 2 else view).contiguous()
        for name, view in views_by_stored_name(model).items()
    }


def views_by_stored_name(model: Gpt) -> dict[str, Tensor]:
    """Each has its elements in the order of transformers. Those of c_attn have three dimensions
    for its outputs."""
    names = {"tokens": "wte.weight", "positions": "wpe.weight", "layers": "h", "norm": "ln_f"}
    names |= {"attention_norm": "ln_1", "attention_in": "attn.c_attn", "mlp_norm": "ln_2"}
    names |= {"attention_out": "attn.c_proj", "mlp_in": "mlp.c_fc", "mlp_out": "mlp.c_proj"}
    views = {}
    for name, view in model.state_dict().items():
        if name.startswith("layers"):
            view = view.t()
        if "attention_in" in name:
            view = view.unflatten(-1, (-1, 3, model.head_width)).transpose(-2, -3)
        views[".".join(["transformer", *(names.get(part, part) for part in name.split("."))])] = (
            view
        )
    return views


if __name__ == "__main__":
    from safetensors.torch import save_file

    torch.manual_seed(0)
    fresh = build_model(Path(sys.argv[1]))
    assert isinstance(fresh, Gpt)
    save_file(published_weights(fresh), Path(sys.argv[1], WEIGHTS), {"format": "pt"})
