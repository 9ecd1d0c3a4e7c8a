"""Builds the model that a Hugging Face folder's config.json describes, with fresh weights."""

import json
from pathlib import Path

from .gpt import Gpt, Shape
from .llama import Llama


def load_model(folder: Path) -> Gpt | Llama:
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] == "llama":
        return Llama(config)
    width = config["n_embd"]
    sizes = config["n_positions"], config["vocab_size"], width // config["n_head"]
    return Gpt(Shape(config["n_layer"], width, *sizes))
