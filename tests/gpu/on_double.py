"""Runs a script, once PyTorch's Python side knows the GPU double, which is preloaded."""

import runpy
import sys
from types import ModuleType

import torch

device = ModuleType("torch.gpu")
vars(device).update(
    is_available=lambda: True,
    is_initialized=lambda: True,
    current_device=torch.accelerator.current_device_index,
    device_count=lambda: 2,
    manual_seed_all=lambda seed: None,
    _is_in_bad_fork=lambda: False,
    get_amp_supported_dtype=lambda: [torch.bfloat16, torch.half],
)
torch._register_device_module("gpu", device)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
