"""FairScale and DeepSpeed, which need not be installed until one of these is called.

FairScale's FSDP is not among them, since it needs CUDA's streams.
"""

from importlib import import_module

import torch
from torch import Tensor, distributed

from .gpt import Gpt
from .recipe import ADAMW, CLIP, Setup, Trainer, adamw, data_parallel, decay_groups, own_loss


def fairscale_sdp(model: Gpt, _: Setup) -> Trainer:
    optimizer = import_module("fairscale.optim").OSS(
        decay_groups(model.parameters()), optim=torch.optim.AdamW, **ADAMW
    )
    wrapped = import_module("fairscale.nn").ShardedDataParallel(
        model, optimizer, broadcast_buffers=False, auto_refresh_trainable=False
    )
    return data_parallel(wrapped, optimizer, lambda: optimizer.clip_grad_norm(CLIP))


def deepspeed_zero2(model: Gpt, setup: Setup) -> Trainer:
    return deepspeed(model, setup, stage=2)


def deepspeed_zero3(model: Gpt, setup: Setup) -> Trainer:
    return deepspeed(model, setup, stage=3)


def deepspeed(model: Gpt, setup: Setup, stage: int) -> Trainer:
    config = {
        "train_micro_batch_size_per_gpu": setup.global_batch // distributed.get_world_size(),
        "gradient_clipping": CLIP,
        # The default buckets are of 2 GB, and are allocated at every step.
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 2**23},
    }
    library = import_module("deepspeed")
    engine, *_ = library.initialize(model=model, optimizer=adamw(model), config=config)

    def step(batch: Tensor) -> Tensor:
        loss = own_loss(engine, batch)
        engine.backward(loss)
        engine.step()
        return loss

    return Trainer(step)
