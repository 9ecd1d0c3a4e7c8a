"""Models of transformers, unmodified, against one process."""

import copy
from functools import cache

import pytest
import torch
import transformers as hf
from torch import nn
from twins import BATCH, expect_same_bits, sgd, share

import stretto

STEPS = 4
MODELS = {
    "gpt2": lambda: hf.GPT2LMHeadModel(
        hf.GPT2Config(
            vocab_size=61, n_positions=8, n_embd=16, n_layer=2, n_head=2, bos_token_id=0,
            eos_token_id=0, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0,
        )
    ),
    "llama": lambda: hf.LlamaForCausalLM(
        hf.LlamaConfig(
            vocab_size=61, hidden_size=16, intermediate_size=24, num_hidden_layers=2,
            num_attention_heads=4, num_key_value_heads=2,
        )
    ),
    "bert": lambda: hf.BertForMaskedLM(
        hf.BertConfig(
            vocab_size=61, hidden_size=16, intermediate_size=24, num_hidden_layers=2,
            num_attention_heads=2, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0,
        )
    ),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(
            vocab_size=61, d_model=16, d_kv=8, d_ff=24, num_layers=2, num_heads=2,
            dropout_rate=0.0, decoder_start_token_id=0,
        )
    ),
    "resnet": lambda: hf.ResNetForImageClassification(
        hf.ResNetConfig(embedding_size=4, hidden_sizes=[8, 16], depths=[1, 2], num_labels=5)
    ),
}  # fmt: skip


def loss_of(model, step, part=lambda batch: batch):
    random = torch.Generator().manual_seed(step)
    if isinstance(model, hf.ResNetForImageClassification):
        inputs = torch.randn(BATCH, 3, 24, 24, generator=random)
        labels = torch.randint(5, (BATCH,), generator=random)
    else:
        inputs = labels = torch.randint(1, 61, (BATCH, 8), generator=random)
    return model(part(inputs).to(inputs.dtype), labels=part(labels)).loss


def train(model, optimizer, part=lambda batch: batch):
    losses = []
    for step in range(STEPS):
        loss = loss_of(model, step, part)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return torch.tensor(losses)


def slow_sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)


@cache
def one_process(name):
    """The model as it starts, the losses, and the state at the end."""
    torch.manual_seed(0)
    start = MODELS[name]().train()
    model = copy.deepcopy(start)
    return start, train(model, slow_sgd(model)), model.state_dict()


def expect_one_process(world, name, prepare=lambda model: None, **options):
    start, losses, state = one_process(name)
    model = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(start))
    prepare(model)
    optimizer = slow_sgd(model)
    engine = stretto.wrap(model, optimizer, **options)
    found = world.all_reduce(train(model, optimizer, share)) / world.size
    if world.rank == 0:
        print(f"{name} {options}: the loss is within {(found - losses).abs().max():.1e}")
    torch.testing.assert_close(found, losses, rtol=0, atol=1e-4)
    torch.testing.assert_close(engine.state_dict(), state, rtol=0, atol=1e-4)
    return model, engine


@pytest.mark.parametrize("name", MODELS)
def test_each_mode_gives_the_losses_and_weights(world, name, sharding):
    expect_one_process(world, name, sharding=sharding)


@pytest.mark.parametrize("name", MODELS)
def test_recomputing_changes_nothing_though_a_cache_or_statistics_are_written(world, name):
    expect_one_process(world, name, recompute=True)


@pytest.mark.parametrize("name", MODELS)
def test_units_may_be_chosen_by_size(world, name):
    expect_one_process(world, name, units=300)


@pytest.mark.parametrize("units", [None, ()])
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_the_models_own_checkpointing_works(world, units, is_reentrant):
    def prepare(model):
        model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})

    expect_one_process(world, "llama", prepare, units=units)


def test_one_rank_saves_and_generates_alone(world, folder):
    model, engine = expect_one_process(world, "gpt2")
    state = engine.state_dict()
    if world.rank == 0:
        model.save_pretrained(folder)
        plain = hf.AutoModelForCausalLM.from_pretrained(folder)
        expect_same_bits(plain.state_dict(), state)
        prompt, options = torch.arange(3)[None], {"max_new_tokens": 4, "do_sample": False}
        expect_same_bits(*(each.eval().generate(prompt, **options) for each in (model, plain)))
    world.barrier()


def test_save_pretrained_takes_the_state_dict(world, folder):
    model, engine = expect_one_process(world, "gpt2")
    state = engine.state_dict(rank=0)
    assert bool(state) == (world.rank == 0)
    if state:
        model.save_pretrained(folder, state_dict=dict(state))
        expect_same_bits(hf.AutoModelForCausalLM.from_pretrained(folder).state_dict(), state)


@pytest.mark.parametrize("dtype", [torch.float, torch.half])
def test_a_saved_config_names_the_type_of_the_weights_beside_it(world, folder, dtype):
    holder = nn.ModuleDict({"inner": MODELS["llama"]()})
    engine = stretto.wrap(holder, sgd(holder), precision="bf16")
    state = {key.removeprefix("inner."): x.to(dtype) for key, x in engine.state_dict().items()}
    holder.inner.save_pretrained(folder / str(world.rank), True, dict(state))
    loaded = hf.AutoModelForCausalLM.from_pretrained(folder / str(world.rank))
    expect_same_bits(loaded.state_dict(), state)
    assert holder.inner.dtype == torch.bfloat16


def test_ranks_may_generate_texts_of_unequal_length(world):
    model, engine = expect_one_process(world, "llama")
    twin = MODELS["llama"]()
    twin.load_state_dict(engine.state_dict())
    prompt, length = torch.tensor([[5, 6]]), 2 + 2 * world.rank
    text = model.eval().generate(prompt, max_new_tokens=length)
    engine.finish()
    assert text.tolist() == twin.eval().generate(prompt, max_new_tokens=length).tolist()


@pytest.mark.parametrize("name", MODELS)
def test_a_model_on_the_meta_device_gets_the_same_values_on_every_layout(world, name):
    states = []
    for options in ({"sharding": "ddp", "world": world.subset([world.rank])}, {}):
        with torch.device("meta"):
            model = MODELS[name]()
        engine = stretto.wrap(model, sgd(model), seed=3, **options)
        states.append(engine.state_dict())
    expect_same_bits(*states)
    start, losses, _ = one_process(name)
    for key, usual in start.state_dict().items():
        if usual.numel() > 200:
            assert states[0][key].std() == pytest.approx(usual.std(), rel=0.3), key
    model.load_state_dict(start.state_dict())
    with torch.no_grad():
        assert loss_of(model.train(), 0).item() == pytest.approx(losses[0], abs=1e-5)
