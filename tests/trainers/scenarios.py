"""Scripts on the real trainers: `scenarios.py FOLDER NAME...`. Each saves in FOLDER/NAME.

Under a launcher they are on Stretto, by the lines that test LAUNCHED. Started by hand, they are the
plain reference. A name that ends in "+" resumes from step 8 of the run in $RESUME_FROM.
"""

import json
import os
import random
import sys
from functools import partial
from pathlib import Path

import datasets
import lightning
import numpy as np
import peft
import torch
import transformers
import trl
from torch import nn
from torch.utils.data import DataLoader

LAUNCHED = "RANK" in os.environ
RANKS, RANK = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
STEPS, SAVED_STEP, ROWS = 20, 8, 6 // RANKS
TEXT = (Path(__file__).parents[2] / "LICENSE").read_text()
WORDS = TEXT.split()
# 5 steps of 2 microbatches make an epoch. Their lengths differ, so tokens must be weighed.
TEXTS = [" ".join(WORDS[7 * row : 7 * row + 1 + row % 5]) for row in range(60)]

if LAUNCHED:
    import stretto
    from stretto.accelerate import Accelerator

    # The libraries would each make it in their own way, and here they share it.
    torch.distributed.init_process_group("gloo")
else:
    from accelerate import Accelerator


def tokenizer():
    return transformers.ByT5Tokenizer(extra_ids=0)


def llama(kind=transformers.LlamaForCausalLM, seed=0, **settings):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    tokens = {"vocab_size": 259, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    config = transformers.LlamaConfig(
        num_hidden_layers=2, tie_word_embeddings=True, **sizes, **tokens, **settings
    )
    return kind(config)


def saved(model, out):
    """As users have it, and so that TRL can load a second copy."""
    if RANK == 0:
        model.save_pretrained(out / "base")
    if LAUNCHED:
        stretto.join().barrier()
    return type(model).from_pretrained(out / "base")


def lora(**settings):
    return peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], **settings)


def arguments(kind, out, **settings):
    usual = {"max_steps": STEPS, "save_steps": SAVED_STEP, "logging_steps": 1, "bf16": False}
    usual |= {"per_device_train_batch_size": ROWS, "gradient_accumulation_steps": 2}
    usual |= {"learning_rate": 2e-3, "use_cpu": True, "disable_tqdm": True, "report_to": []}
    return kind(str(out), **usual | settings)


def train(trainer, out, resumed, **options):
    if LAUNCHED:
        stretto.wrap_trainer(trainer, **options)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(resumed and str(resumed / f"checkpoint-{SAVED_STEP}"))
    trainer.save_model(out / "model")
    if LAUNCHED:
        assert stretto.engine_of(trainer.model).last_step.count == RANKS
    if RANK == 0:
        (out / "log.json").write_text(json.dumps(trainer.state.log_history))


def language_data():
    rows = [{"input_ids": tokenizer()(text).input_ids} for text in TEXTS]
    collator = transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False)
    return {"train_dataset": rows, "data_collator": collator}


def trainer(out, resumed):
    data = language_data()
    settings = {"eval_strategy": "steps", "eval_steps": 4, "per_device_eval_batch_size": ROWS}
    # The best is then not the last.
    settings |= {"load_best_model_at_end": True, "metric_for_best_model": "early"}
    settings |= {"activation_checkpointing": True, "weight_decay": 0.1, "use_cpu": False}
    made = transformers.Trainer(
        llama(),
        arguments(transformers.TrainingArguments, out, **settings),
        eval_dataset=data["train_dataset"][:12],
        compute_metrics=lambda x: {"early": -abs(made.state.global_step - 16), "rows": len(x[1])},
        **data,
    )
    train(made, out, resumed)


def trainer_lora(out, resumed):
    model = peft.get_peft_model(saved(llama(), out), lora())
    settings = arguments(transformers.TrainingArguments, out)
    train(transformers.Trainer(model, settings, **language_data()), out, resumed, sharding="zero2")


def with_trl(kind, config, rows, out, resumed, model, adapts, task="CAUSAL_LM", **more):
    model = saved(model, out)
    torch.manual_seed(1)
    made = kind(
        model,
        args=config,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer(),
        peft_config=lora(task_type=task) if adapts else None,
        **more,
    )
    train(made, out, resumed)


def sft(out, resumed, adapts=False):
    rows = [{"text": text} for text in TEXTS]
    with_trl(trl.SFTTrainer, arguments(trl.SFTConfig, out), rows, out, resumed, llama(), adapts)


def pairs():
    return [{"prompt": "A", "chosen": text, "rejected": text[::-1] + "!"} for text in TEXTS]


def dpo(out, resumed, adapts=False):
    with_trl(trl.DPOTrainer, arguments(trl.DPOConfig, out), pairs(), out, resumed, llama(), adapts)


def reward(out, resumed, adapts=False):
    model = llama(transformers.LlamaForSequenceClassification, num_labels=1)
    config = arguments(trl.RewardConfig, out)
    with_trl(trl.RewardTrainer, config, pairs(), out, resumed, model, adapts, task="SEQ_CLS")


class FixedCompletions(trl.GRPOTrainer):
    """It generates, and then gives each place in the global batch a completion of its own."""

    def _generate_single_turn(self, prompt_ids, *args, **kwargs):
        drawn, *rest = super()._generate_single_turn(prompt_ids, *args, **kwargs)
        places = range(RANK * len(drawn), (RANK + 1) * len(drawn))
        fixed = [
            [40 + (ids[0] + 7 * place) % 50] * (1 + place % 3) + [1]
            for ids, place in zip(prompt_ids, places, strict=True)
        ]
        return fixed, *rest


def grpo(out, resumed, adapts=False):
    settings = {"num_generations": 2, "max_completion_length": 4, "beta": 0.1}
    config = arguments(trl.GRPOConfig, out, shuffle_dataset=False, **settings)
    rows = [{"prompt": text} for text in TEXTS]

    def score(completion_ids, **_):
        return [float(each[0] % 7) for each in completion_ids]

    with_trl(FixedCompletions, config, rows, out, resumed, llama(), adapts, reward_funcs=score)


sft_lora, dpo_lora, reward_lora, grpo_lora = (
    partial(each, adapts=True) for each in (sft, dpo, reward, grpo)
)


def even_rows():
    """48 of one length, so that means weigh them alike."""
    return torch.tensor(list(TEXT.encode()[300 : 300 + 48 * 9])).view(48, 9) + 3


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=2e-3)


def accelerate_loop(out, resumed):
    accelerator = Accelerator(gradient_accumulation_steps=2)
    optimizer = adamw(model := llama())
    loader = DataLoader(even_rows(), batch_size=ROWS)
    optimizer, model, loader = accelerator.prepare(optimizer, model, loader)
    if resumed:
        accelerator.load_state(resumed / "state")
    for epoch in range(2 if resumed else 0, 5):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch, labels=batch).loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
        if epoch == 1:
            accelerator.save_state(out / "state")
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        accelerator.unwrap_model(model).save_pretrained(out / "model")


class Module(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        return self.model(batch, labels=batch).loss

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch), sync_dist=True)

    def configure_optimizers(self):
        optimizer = adamw(self)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)]


def fit(out, module, loader, resumed=None, **settings):
    made = lightning.Trainer(
        **{"strategy": stretto.lightning.Strategy()} if LAUNCHED else {},
        default_root_dir=out,
        max_epochs=5,
        accumulate_grad_batches=2,
        gradient_clip_val=0.5,
        logger=False,
        enable_progress_bar=False,
        **settings,
    )
    checks = DataLoader(even_rows()[:6], batch_size=ROWS)
    made.fit(module, loader, checks, ckpt_path=resumed and resumed / "epoch=1.ckpt")
    (metrics,) = made.validate(module, checks, verbose=False)
    if made.is_global_zero:
        module.model.save_pretrained(out / "model")
        (out / "log.json").write_text(json.dumps([metrics | {"step": made.global_step}]))


def in_order():
    sampler = torch.utils.data.DistributedSampler(even_rows(), RANKS, RANK, shuffle=False)
    return DataLoader(even_rows(), batch_size=ROWS, sampler=sampler)


def lightning_trainer(out, resumed):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(out, "{epoch}", save_top_k=-1)
    fit(out, Module(llama()), in_order(), resumed, callbacks=[saver])


def fabric_loop(out, resumed):
    fabric = lightning.Fabric(
        **{"strategy": stretto.lightning.FabricStrategy()} if LAUNCHED else {}
    )
    fabric.launch()
    optimizer = adamw(plain := llama())
    model, optimizer = fabric.setup(plain, optimizer)
    loader = fabric.setup_dataloaders(DataLoader(even_rows(), batch_size=ROWS))
    state = {"model": model, "optimizer": optimizer, "epoch": 0}
    if resumed:
        fabric.load(resumed / "state.ckpt", state)
    while state["epoch"] < 5:
        for number, batch in enumerate(loader):
            with fabric.no_backward_sync(model, enabled=number % 2 == 0):
                fabric.backward(model(batch, labels=batch).loss / 2)
            if number % 2:
                fabric.clip_gradients(model, optimizer, max_norm=0.5)
                optimizer.step()
                optimizer.zero_grad()
        state["epoch"] += 1
        if state["epoch"] == 2:
            fabric.save(out / "state.ckpt", state)
    if fabric.is_global_zero:
        plain.save_pretrained(out / "model")


# These draw random numbers, and are compared only with runs on the same ranks.


class Augmented:
    def __init__(self, as_item):
        self.rows, self.as_item = even_rows(), as_item

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index].clone()
        row[:3] = (
            torch.tensor([random.randrange(9), np.random.randint(9), torch.randint(9, ())]) + 3
        )
        return self.as_item(row)


def announce(model):
    def say(module, _):
        if torch.is_grad_enabled() and RANK == 0:
            print("microbatch", flush=True)

    model.register_forward_pre_hook(say)
    return model


def augmented_trainer(out, _):
    data = Augmented(lambda row: {"input_ids": row, "labels": row})
    settings = arguments(transformers.TrainingArguments, out, dataloader_num_workers=2)
    model = announce(llama(attention_dropout=0.2))
    train(transformers.Trainer(model, settings, train_dataset=data), out, None)


class Hooked(Module):
    """Its hooks must take effect once, and its scheduler needs the last validation's loss."""

    def on_train_epoch_start(self):
        self.model.model.norm.weight.data.mul_(0.9)

    def on_train_batch_start(self, batch, batch_idx):
        self.optimizers().param_groups[0]["lr"] *= 0.99
        if batch_idx == 1:
            next(iter(self.trainer.train_dataloader))

    def configure_optimizers(self):
        optimizer = adamw(self)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "loss"}}


def augmented_lightning(out, _):
    lightning.seed_everything(RANK, verbose=False)
    loader = DataLoader(Augmented(nn.Identity()), batch_size=ROWS, shuffle=True, num_workers=1)
    folder = out / os.environ["TORCHELASTIC_RESTART_COUNT"]  # A logger makes a new one too.
    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", "loss", mode="max")
    module = Hooked(announce(llama(attention_dropout=0.2)))
    fit(out, module, loader, callbacks=[saver], val_check_interval=5)
    assert saver.best_model_path == str(out / "0/epoch=0.ckpt")


def resumes_itself(out, _):
    """Its checkpoint of step 5 is newer than the snapshot of step 4."""
    settings = arguments(transformers.TrainingArguments, out, save_strategy="epoch")
    made = stretto.wrap_trainer(transformers.Trainer)(llama(), settings, **language_data())
    assert stretto.engine_of(made.model).world.size == RANKS
    result = made.train(transformers.trainer_utils.get_last_checkpoint(out))
    print("ended at", result.global_step)


def batch_shrinks(out, _):
    """As on fewer ranks, its global batch is smaller after a restart."""
    rows = 1 if int(os.environ["TORCHELASTIC_RESTART_COUNT"]) else 3
    settings = {"max_steps": -1, "num_train_epochs": 2, "per_device_train_batch_size": rows}
    config = arguments(transformers.TrainingArguments, out, **settings)
    train(transformers.Trainer(llama(), config, **language_data()), out, None)


def unfreezes(out, _):
    class Unfreezing(Module):
        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                self.requires_grad_()

    (model := llama()).model.layers[0].requires_grad_(False)
    fit(out, Unfreezing(announce(model)), in_order(), enable_checkpointing=False)


def raises(out, _):
    class Raising(Module):
        def on_train_batch_end(self, *_):
            assert RANK == 0, "the hook's own mistake"

    fit(out, Raising(llama()), in_order(), enable_checkpointing=False)


def published_lora(out, _):
    name = "distilbert/distilgpt2"
    tokens = transformers.AutoTokenizer.from_pretrained(name)(" ".join(WORDS[:600])).input_ids
    data = [{"input_ids": x, "labels": x} for x in torch.tensor(tokens[:640]).view(-1, 16)]
    torch.manual_seed(0)
    adapters = peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1, fan_in_fan_out=True)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(name), adapters)
    settings = {"max_steps": 8, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 1}
    config = arguments(transformers.TrainingArguments, out, **settings)
    train(transformers.Trainer(announce(model), config, train_dataset=data), out, None)


if __name__ == "__main__":
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    for name in sys.argv[2:]:
        plain_name = name.removesuffix("+")
        source = Path(os.environ["RESUME_FROM"], plain_name) if name != plain_name else None
        (folder := Path(sys.argv[1], name)).mkdir(parents=True, exist_ok=True)
        globals()[plain_name](folder, source)
