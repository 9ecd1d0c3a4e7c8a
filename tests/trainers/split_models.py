"""Run on 2 ranks: LoRA and a published model on split layouts, with the newest transformers."""

import sys
from pathlib import Path

import peft
import torch
import transformers

import stretto

sys.path.append(str(Path(__file__).parents[1] / "python/ranks"))
from families import Models, build, mean_loss

PLANS = {"gpt2": {"attn.c_attn": "colwise", "mlp.c_fc": "colwise", "c_proj": "rowwise"}}
PROSE = (Path(__file__).parents[2] / "apps/settings/demo_text.txt").read_text()


def with_lora():
    config = peft.LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(build("qwen3"), config)


def checkpointing_itself():
    model = build("mixtral", output_router_logits=False)
    model.activation_checkpointing_enable()
    return model


def own_mebibytes():
    status = Path("/proc/self/status").read_text()
    return int(status.partition("RssAnon:")[2].split()[0]) / 1024


def published(name, axis):
    def load():
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float)

    ids = transformers.AutoTokenizer.from_pretrained(name)(PROSE, return_tensors="pt").input_ids
    batches = [
        [{"input_ids": row, "labels": row} for row in step.split(1)]
        for step in ids[0, :96].view(3, 2, 16)
    ]
    model, before = load(), own_mebibytes()
    whole = sum(each.nbytes for each in model.parameters()) / 2**20
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    engine = stretto.wrap(model, optimizer, plan=PLANS.get(model.config.model_type), **{axis: 2})
    held, losses = own_mebibytes() - before, []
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
    print(f"passed {name} on {axis} ranks: {held:.0f} of {whole:.0f} MiB; {losses}")
    engine.world.barrier()


for axis in "tensor", "pipeline", "context":
    Models(with_lora, **{axis: 2}).run().check()
    print("passed LoRA on", axis)
for axis in "tensor", "pipeline", "context", "expert":
    Models(checkpointing_itself, **{axis: 2}).run().check()
    print("passed checkpointing on", axis)
for axis in "tensor", "pipeline":
    published(sys.argv[1], axis)
