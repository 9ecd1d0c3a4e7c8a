"""The peers' own model and loop, under Stretto's Python package."""

from .gpt import Gpt
from .recipe import CLIP, Setup, Trainer, adamw, data_parallel


def python_fsdp(model: Gpt, _: Setup) -> Trainer:
    import stretto

    optimizer = adamw(model)
    stretto.wrap(model, optimizer, sharding="fsdp", clip=CLIP)
    return data_parallel(model, optimizer, clip=lambda: None)
