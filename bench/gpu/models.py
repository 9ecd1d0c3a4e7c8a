"""The models and the text that both Stretto and PyTorch are given."""

import json
import random
from pathlib import Path
from typing import Any

type Config = dict[str, Any]


def gpt2(layers: int, heads: int, width: int, positions: int, vocabulary: int = 256) -> Config:
    return {
        "model_type": "gpt2",
        "activation_function": "gelu_new",
        "vocab_size": vocabulary,
        "n_positions": positions,
        "n_layer": layers,
        "n_head": heads,
        "n_embd": width,
        **dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0),
    }


def llama(layers: int, heads: int, width: int, positions: int, vocabulary: int = 256) -> Config:
    return {
        "model_type": "llama",
        "hidden_act": "silu",
        "vocab_size": vocabulary,
        "max_position_embeddings": positions,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 4,
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "tie_word_embeddings": True,
    }


def write_config(config: Config, folder: Path) -> Path:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_text(path: Path) -> Path:
    words = ["subject", "answer", "episode", "pedal", "stretto", "and", "then", "a", "coda.\n"]
    path.write_text(" ".join(random.Random(0).choices(words, k=200_000)))
    return path
