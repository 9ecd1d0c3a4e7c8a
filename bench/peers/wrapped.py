"""The peers' own model and loop, under Stretto's Python package."""

from dataclasses import replace

from .gpt import Gpt
from .llama import Llama
from .recipe import CLIP, Setup, Trainer, adamw, compile_layers, data_parallel


def python_fsdp(model: Gpt | Llama, setup: Setup, clips_itself: bool = False) -> Trainer:
    """With `clips_itself`, the loop calls clip_grad_norm_ in place of the engine's `clip`."""
    import stretto

    world = stretto.join(device="cuda" if setup.device.type == "cuda" else "cpu")
    optimizer = adamw(model)
    loss = compile_layers(model.layers, setup)
    stretto.wrap(
        model,
        optimizer,
        precision="bf16" if setup.compute_type else None,
        clip=None if clips_itself else CLIP,
    )
    trainer = data_parallel(
        model, optimizer, setup, clip=None if clips_itself else lambda: None, loss_of=loss
    )
    return replace(trainer, peak_gpu_bytes=lambda: world.peak_gpu_bytes)
