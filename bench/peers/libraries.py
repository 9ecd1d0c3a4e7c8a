"""FairScale and DeepSpeed, which need not be installed until one of these is called.

FairScale's FSDP is not among them, since it needs CUDA's streams.
"""

from importlib import import_module

import torch
from torch import Tensor, distributed

from .gpt import Gpt, mean_loss
from .recipe import (
    ADAMW,
    CLIP,
    Setup,
    Trainer,
    adamw,
    data_parallel,
    decay_groups,
    own_microbatches,
)


def fairscale_sdp(model: Gpt, setup: Setup) -> Trainer:
    optimizer = import_module("fairscale.optim").OSS(
        decay_groups(model.parameters()), optim=torch.optim.AdamW, **ADAMW
    )
    wrapped = import_module("fairscale.nn").ShardedDataParallel(
        model, optimizer, broadcast_buffers=False, auto_refresh_trainable=False
    )
    return data_parallel(wrapped, optimizer, setup, lambda: optimizer.clip_grad_norm(CLIP))


def deepspeed(model: Gpt, setup: Setup, stage: int) -> Trainer:
    share = setup.global_batch // distributed.get_world_size()
    config = {
        "train_batch_size": setup.global_batch,
        "train_micro_batch_size_per_gpu": setup.micro_batch or share,
        "gradient_clipping": CLIP,
        # The default buckets are of 2 GB, and are allocated at every step.
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 2**23},
    }
    library = import_module("deepspeed")
    engine, *_ = library.initialize(model=model, optimizer=adamw(model), config=config)

    def step(batch: Tensor) -> Tensor:
        losses = []
        for rows in own_microbatches(batch, setup):
            losses.append(mean_loss(engine(rows[:, :-1]), rows[:, 1:]))
            engine.backward(losses[-1])
            engine.step()
        return torch.stack(losses).mean()

    return Trainer(step)
