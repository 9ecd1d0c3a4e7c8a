"""Supervised fine-tuning with TRL, on the paragraphs of a text.

stretto run -n 2 -- python trl_sft.py distilbert/distilgpt2 my.txt run
"""

import sys
from pathlib import Path

import torch
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

import stretto

name, text, out = sys.argv[1:]
data = Dataset.from_dict({"text": Path(text).read_text(encoding="utf-8").split("\n\n")})
config = SFTConfig(out, max_length=64, use_cpu=not torch.cuda.is_available())
trainer = stretto.wrap_trainer(SFTTrainer(name, config, train_dataset=data))
trainer.train()
trainer.save_model()
