"""Fine-tunes a Hugging Face language model on a text file, and survives failures and preemption.

stretto run -n 2 --max-restarts 3 -- python fine_tune.py distilbert/distilgpt2 book.txt runs/tuned
"""

import argparse
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset
from transformers import AutoModelForCausalLM, AutoTokenizer

import stretto

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
parser.add_argument("text", type=Path)
parser.add_argument("out", type=Path)
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--seq-len", type=int, default=128)
parser.add_argument("--global-batch", type=int, default=8, help="at least the number of ranks")
parser.add_argument("--lr", type=float, default=5e-5)
flags = parser.parse_args()

world = stretto.join()
torch.manual_seed(world.rank)
tokenizer = AutoTokenizer.from_pretrained(flags.model)
tokens = torch.tensor(tokenizer(flags.text.read_text(), verbose=False)["input_ids"])
if len(tokens) < flags.global_batch * flags.seq_len:
    parser.error(f"{flags.text} has {len(tokens)} tokens, which is less than one step takes")
data = TensorDataset(tokens.unfold(0, flags.seq_len, flags.seq_len))

model = AutoModelForCausalLM.from_pretrained(flags.model, dtype=torch.float).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=flags.lr, fused=True)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, flags.steps)
engine = stretto.wrap(model, optimizer, sharding="fsdp", clip=1.0)

sampler = stretto.Sampler(data, flags.global_batch, drop_last=True)
# With a generator of its own, starting a pass does not change what dropout draws.
loader = DataLoader(data, batch_sampler=sampler, generator=torch.Generator())
checkpointer = stretto.Checkpointer(engine, flags.out / "checkpoints", every_seconds=1200)
checkpointer.add("scheduler", scheduler)
step = checkpointer.restore()
writer = stretto.SummaryWriter(flags.out / "tensorboard", first_step=step + 1)

while step < flags.steps:
    sampler.set_step(step)
    for _, (batch,) in zip(range(flags.steps - step), loader, strict=False):
        batch = batch.to(world.device)
        mean = model(batch, labels=batch, use_cache=False).loss
        engine.backward(mean * len(batch), len(batch))
        optimizer.step()
        scheduler.step()
        step += 1
        writer.add_scalar("loss", engine.last_step.loss, step)
        if world.rank == 0:
            print(f"step {step}: loss {engine.last_step.loss:.4f}")
        checkpointer.step()

state = engine.state_dict(rank=0)
if world.rank == 0:
    model.save_pretrained(flags.out / "model", state_dict=state)
    tokenizer.save_pretrained(flags.out / "model")
