"""The GPT-2 of transformers: under its Trainer, on DDP or on Stretto, and in a plain loop."""

import argparse
import math
import os
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed, nn

from .recipe import ADAMW, CLIP, State, adamw, batch_of, restore, save

PEERS = ["trainer-ddp", "trainer-stretto", "trainer-plain-loop", "trainer-plain-ddp"]
# Logging takes time, so only these have their losses reported.
LOGGED_STEPS = 4
Report = Callable[[dict[str, float]], None]


def train(flags: argparse.Namespace, samples: Tensor, report: Report) -> None:
    import transformers

    torch.manual_seed(0)
    config = transformers.GPT2Config.from_pretrained(flags.model, use_cache=False)
    model = transformers.GPT2LMHeadModel(config)
    rows = flags.global_batch // int(os.environ["WORLD_SIZE"])
    last = time.perf_counter()

    def end_step(step: int, loss: float = math.nan) -> None:
        nonlocal last
        report(
            {
                "step": step,
                "loss": loss,
                "step_seconds": time.perf_counter() - last,
                "pid": os.getpid(),
            }
        )
        last = time.perf_counter()

    if flags.peer == "trainer-plain-loop":
        return plain_loop(model, samples, rows, flags, end_step)
    if flags.peer == "trainer-plain-ddp":
        return plain_ddp(model, samples, rows, flags, end_step)

    class Timer(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            control.should_log = state.global_step <= LOGGED_STEPS
            if not control.should_log:
                end_step(state.global_step)

        def on_log(self, args: Any, state: Any, control: Any, **more: Any) -> None:
            end_step(state.global_step, more["logs"]["loss"])

    arguments = transformers.TrainingArguments(
        str(flags.out),
        use_cpu=True,
        max_steps=flags.steps,
        per_device_train_batch_size=rows,
        learning_rate=ADAMW["lr"],
        lr_scheduler_type="constant",
        adam_beta2=ADAMW["betas"][1],
        weight_decay=0.1,
        train_sampling_strategy="sequential",
        save_strategy="no",
        disable_tqdm=True,
        ddp_find_unused_parameters=False,
    )
    data: Any = [{"input_ids": each, "labels": each} for each in samples]
    make = transformers.Trainer
    if flags.peer == "trainer-stretto":
        import stretto

        make = stretto.wrap_trainer(make)
    make(model, arguments, train_dataset=data, callbacks=[Timer()]).train()


def plain_loop(
    model: nn.Module,
    samples: Tensor,
    rows: int,
    flags: argparse.Namespace,
    end_step: Callable[[int, float], None],
) -> None:
    import stretto

    optimizer = adamw(model)
    world = stretto.join("cpu")
    engine = stretto.wrap(model, optimizer, clip=CLIP, world=world)
    checkpointer = stretto.Checkpointer(engine) if flags.restartable else None
    for step in range(checkpointer.restore() + 1 if checkpointer else 1, flags.steps + 1):
        batch = samples[batch_of(step, rows * world.size, len(samples)).split(rows)[world.rank]]
        # For GPT-2, Trainer counts the first label of each sample too.
        loss = model(batch, labels=batch, num_items_in_batch=batch.numel()).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        is_logged = step <= LOGGED_STEPS
        end_step(step, world.all_reduce(loss.detach(), "average").item() if is_logged else math.nan)
        if checkpointer:
            checkpointer.step()


def plain_ddp(
    model: nn.Module,
    samples: Tensor,
    rows: int,
    flags: argparse.Namespace,
    end_step: Callable[[int, float], None],
) -> None:
    """It saves every step, and goes on from there."""
    distributed.init_process_group("gloo")
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    wrapped, optimizer = nn.parallel.DistributedDataParallel(model), adamw(model)
    state: State = [model, optimizer]
    file = flags.out / "state.pt"
    for step in range(restore(state, file) + 1, flags.steps + 1):
        batch = samples[batch_of(step, rows * ranks, len(samples)).split(rows)[rank]]
        wrapped(batch, labels=batch).loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), CLIP, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        end_step(step, math.nan)
        if rank == ranks - 1:
            save(state, step, file)
