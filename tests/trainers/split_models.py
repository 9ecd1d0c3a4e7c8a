"""Run on 2 ranks: LoRA and a published model on split layouts, with the newest transformers."""

import sys
from pathlib import Path

import peft
import torch
import transformers

import stretto

sys.path.append(str(Path(__file__).parents[1] / "python/ranks"))
from families import Models, build, mean_loss, microbatches

PLANS = {"gpt2": {"attn.c_attn": "colwise", "mlp.c_fc": "colwise", "c_proj": "rowwise"}}
PROSE = (Path(__file__).parents[2] / "apps/settings/demo_text.txt").read_text()


def with_lora():
    whole = ["q_norm", "embed_tokens"]
    config = peft.LoraConfig(
        r=3, target_modules="all-linear", init_lora_weights=False, modules_to_save=whole
    )
    return peft.get_peft_model(build("qwen3"), config)


def with_prompt():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    return peft.get_peft_model(build("qwen3"), config)


def checkpointing_itself():
    model = build("mixtral", output_router_logits=False)
    model.activation_checkpointing_enable()
    return model


def published(name, axis):
    def load():
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float)

    ids = transformers.AutoTokenizer.from_pretrained(name)(PROSE, return_tensors="pt").input_ids
    batches = [
        [{"input_ids": row, "labels": row} for row in step.split(1)]
        for step in ids[0, :96].view(3, 2, 16)
    ]
    model, losses = load(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    plan = PLANS.get(model.config.model_type)
    engine = stretto.wrap(model, optimizer, plan=plan, **{axis: 2})
    for batch in batches:
        engine.run(batch)
        optimizer.step()
        losses.append(engine.last_step.loss)
    if engine.world.rank == 0:
        twin, expected = load(), []
        optimizer = torch.optim.SGD(twin.parameters(), lr=1e-3)
        for batch in batches:
            (loss := mean_loss(twin, batch)).backward()
            optimizer.step()
            optimizer.zero_grad()
            expected.append(loss.item())
        torch.testing.assert_close(losses, expected, rtol=1e-5, atol=0)
    print(f"passed {name} on {axis} ranks: {losses}")
    engine.world.barrier()


for axis in "tensor", "pipeline", "context":
    Models(with_lora, **{axis: 2}).run().check()
    Models(with_prompt, **{axis: 2}).run(batches=lambda step: microbatches(step)[:1]).check()
    print("passed PEFT on", axis)
for axis in "tensor", "pipeline", "context", "expert":
    Models(checkpointing_itself, **{axis: 2}).run().check()
    print("passed checkpointing on", axis)
for axis in "tensor", "pipeline":
    published(sys.argv[1], axis)
