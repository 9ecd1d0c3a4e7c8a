"""The global generators of PyTorch, of Python and, where it is in use, of NumPy."""

import random
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch


def torch_generators(device: torch.device) -> list[torch.Generator]:
    """Those that a rank on this device draws from."""
    on_gpu = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *on_gpu]


def generator_states() -> dict[str, Any]:
    """They hold no value of NumPy's, so they can be compared, and read without it."""
    numpy = sys.modules.get("numpy.random")
    return {"python": random.getstate(), "numpy": numpy and _plain(numpy.get_state(legacy=False))}


def set_generator_states(states: dict[str, Any]) -> None:
    random.setstate(states["python"])
    if states["numpy"] and find_spec("numpy"):
        import_module("numpy.random").set_state(states["numpy"])


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _plain(each) for key, each in state.items()}
    return state.tolist() if hasattr(state, "tolist") else state
