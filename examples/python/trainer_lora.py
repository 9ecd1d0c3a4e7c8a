"""Fine-tunes a published model on a text with Trainer and LoRA. Two lines name Stretto.

stretto run -n 2 --max-restarts 3 -- python trainer_lora.py distilbert/distilgpt2 my.txt run
"""

import sys
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import stretto

name, text, out = sys.argv[1:]
tokens = AutoTokenizer.from_pretrained(name)(Path(text).read_text(encoding="utf-8")).input_ids
data: Any = [{"input_ids": x, "labels": x} for x in torch.tensor(tokens).unfold(0, 64, 64)]
model = get_peft_model(AutoModelForCausalLM.from_pretrained(name), LoraConfig())

trainer = Trainer(model, TrainingArguments(out, learning_rate=1e-3), train_dataset=data)
stretto.wrap_trainer(trainer)
trainer.train()
trainer.save_model()
