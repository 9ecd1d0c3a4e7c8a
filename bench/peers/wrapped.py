"""The peers' own model and loop, under Stretto's Python package."""

from dataclasses import replace

from .gpt import Gpt
from .llama import Llama
from .recipe import CLIP, Setup, Trainer, adamw, compile_layers, data_parallel


def python_fsdp(model: Gpt | Llama, setup: Setup) -> Trainer:
    import stretto

    world = stretto.join(device="cuda" if setup.device.type == "cuda" else "cpu")
    optimizer = adamw(model)
    loss = compile_layers(model.layers, setup)
    stretto.wrap(model, optimizer, precision="bf16" if setup.compute_type else None, clip=CLIP)
    trainer = data_parallel(model, optimizer, clip=lambda: None, loss_of=loss)
    return replace(trainer, peak_gpu_bytes=lambda: world.peak_gpu_bytes)
