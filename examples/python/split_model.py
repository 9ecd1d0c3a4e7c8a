"""Trains an unchanged model of transformers on tensor and pipeline ranks.

stretto run -n 4 -- python split_model.py --tensor 2 --pipeline 2 --out tuned
"""

import argparse
from pathlib import Path

import torch
import transformers
from torch import nn

import stretto

parser = argparse.ArgumentParser()
parser.add_argument("--tensor", type=int, default=1)
parser.add_argument("--pipeline", type=int)
parser.add_argument("--out", required=True)
flags = parser.parse_args()

torch.manual_seed(0)
sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4}
config = transformers.AutoConfig.for_model("llama", vocab_size=256, num_attention_heads=4, **sizes)
model = transformers.AutoModelForCausalLM.from_config(config)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
tokens = torch.tensor(list(Path(__file__).read_bytes())).unfold(0, 32, 8)
engine = stretto.wrap(model, optimizer, tensor=flags.tensor, pipeline=flags.pipeline)

for batch in tokens.split(8):  # The whole batch, alike on every rank.
    engine.run([{"input_ids": rows, "labels": rows} for rows in batch.split(2)])
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()

if engine.world.rank == 0:
    print(f"loss {engine.last_step.loss:.4f}")
    model.save_pretrained(flags.out)
