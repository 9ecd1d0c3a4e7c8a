"""An unchanged Llama or Mixtral of transformers, on the axes of `stretto.wrap` or on its own."""

import argparse
import json
import os
import time
from typing import Any

import torch
from torch import Tensor

from .hugging_face import Report
from .recipe import adamw, batch_of

LAYOUTS: dict[str, dict[str, Any]] = {
    "llama-fsdp": {},
    "llama-tensor": {"tensor": 2},
    "llama-context": {"context": 2},
    "mixtral-fsdp": {},
    "mixtral-expert": {"expert": 2},
}
PEERS = [*LAYOUTS, "llama-own-tensor"]


def build(flags: argparse.Namespace) -> Any:
    """With the sizes of the work's GPT-2. Mixtral has 8 experts, and chooses 2."""
    import transformers

    like = json.loads((flags.model / "config.json").read_text())
    config = transformers.AutoConfig.for_model(
        flags.peer.partition("-")[0],
        vocab_size=like["vocab_size"],
        hidden_size=like["n_embd"],
        intermediate_size=3 * like["n_embd"],
        num_hidden_layers=like["n_layer"],
        num_attention_heads=like["n_embd"] // 32,
        num_key_value_heads=like["n_embd"] // 32,
        use_cache=False,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    if flags.peer in LAYOUTS:
        return model
    folder = flags.out / f"start-{os.environ['RANK']}"
    model.save_pretrained(folder)
    torch.distributed.init_process_group(flags.backend)
    split = transformers.DistributedConfig(tp_size=2)  # type: ignore[attr-defined, call-arg, unused-ignore]
    return type(model).from_pretrained(folder, distributed_config=split).train()


def train(flags: argparse.Namespace, samples: Tensor, report: Report) -> None:
    model = build(flags)
    optimizer = adamw(model)
    if flags.peer in LAYOUTS:
        import stretto

        engine = stretto.wrap(model, optimizer, world=stretto.join("cpu"), **LAYOUTS[flags.peer])
    for step in range(1, flags.steps + 1):
        start = time.perf_counter()
        batch = samples[batch_of(step, flags.global_batch, len(samples))]
        if flags.peer in LAYOUTS:
            parts = batch.split(flags.micro_batch or len(batch) // engine.data_ranks.size)
            engine.run([{"input_ids": each, "labels": each} for each in parts])
            optimizer.step()
            loss = engine.last_step.loss
        else:
            mean = model(batch, labels=batch).loss
            mean.backward()
            optimizer.step()
            loss = mean.item()
        optimizer.zero_grad()
        report({"step": step, "loss": loss, "step_seconds": time.perf_counter() - start})
