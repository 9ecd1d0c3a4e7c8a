"""Models that are built on the meta device, against the same on the CPU."""

import copy
import pickle

import pytest
import torch
import transformers as hf
from torch import nn
from twins import expect_same_bits, sgd

import stretto

SIZE = 48


def filled(make, **options):
    with torch.device("meta"):
        model = make()
    return stretto.wrap(model, sgd(model), seed=1, **options).state_dict()


def expect_as_on_the_cpu(make, **options):
    """What is not random is equal, and the rest has the same spread."""
    found, usual = filled(make, **options), []
    for seed in (0, 1):
        torch.manual_seed(seed)
        usual.append(make().state_dict())
    assert found.keys() == usual[0].keys()
    for key, value in found.items():
        first, second = (each[key].to(value.dtype) for each in usual)
        if first.equal(second):
            assert value.equal(first), key
        else:
            assert value.std() == pytest.approx(first.std(), rel=4 / value.numel() ** 0.5), key
            assert (value[(first == 0) & (second == 0)] == 0).all(), key
    return found


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(SIZE))
        self.layer = nn.Linear(SIZE, SIZE)
        nn.init.zeros_(self.layer.weight)

    def reset_parameters(self):
        nn.init.ones_(self.gain)
        self.layer.reset_parameters()


class Customised(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(SIZE, SIZE, padding_idx=2)
        self.blocks = nn.ModuleList(nn.Linear(SIZE, SIZE) for _ in range(5))
        self.blocks.apply(self._init_weights)
        self.blocks[0].weight.data.mul_(10)
        nn.init.trunc_normal_(self.blocks[1].weight, std=3, a=-9, b=9)
        nn.init.orthogonal_(self.blocks[2].weight)
        self.blocks[3].bias.data[:5] = 1
        self.blocks[4].weight.data.copy_(torch.eye(SIZE, device="cpu"))
        self.norm, self.scaled = nn.BatchNorm1d(SIZE), Scaled()
        self.norm.running_var.fill_(2)
        self.teacher = copy.deepcopy(self.blocks[0])
        self.head = nn.Linear(SIZE, SIZE, bias=False)
        self.head.weight = self.embed.weight

    def _init_weights(self, module):
        if isinstance(module, nn.Linear):
            nn.init.normal_(module.weight.data, std=0.02)
            module.bias.data.zero_()


def changed_afterwards():
    model = Customised().double()
    nn.init.constant_(model.norm.weight, 0.5)
    return model


@pytest.mark.parametrize("make", [Customised, changed_afterwards])
def test_what_the_program_wrote_is_replayed(make):
    state = expect_as_on_the_cpu(make)
    expect_same_bits(state["teacher.weight"], state["blocks.0.weight"])
    expect_same_bits(state, filled(make, sharding="ddp", units=()))


def test_a_transformer_of_pytorch_gets_its_own_initialisation():
    state = expect_as_on_the_cpu(lambda: nn.Transformer(SIZE, 2, 2, 1, 192, batch_first=True))
    assert not state["encoder.layers.0.linear1.weight"].equal(
        state["encoder.layers.1.linear1.weight"]
    )


SIZES = dict(hidden_size=SIZE, intermediate_size=SIZE, num_hidden_layers=1, num_attention_heads=2)


def llava():
    return hf.LlavaForConditionalGeneration(
        hf.LlavaConfig(
            vision_config=hf.CLIPVisionConfig(image_size=8, patch_size=4, **SIZES),
            text_config=hf.LlamaConfig(vocab_size=SIZE, initializer_range=0.1, **SIZES),
            image_token_id=1,
        )
    )


def tied_with_additions():
    config = hf.LlamaConfig(vocab_size=SIZE, pad_token_id=3, tie_word_embeddings=True, **SIZES)
    model = hf.LlamaForCausalLM(config)
    nn.init.zeros_(model.model.layers[0].mlp.down_proj.weight)
    model.value_head = nn.Linear(SIZE, SIZE)
    return model


def tied_by_its_parent():
    tokens = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "cls", "sep")}
    sizes = SIZES | {"num_hidden_layers": 2}
    return hf.ModernBertForMaskedLM(hf.ModernBertConfig(vocab_size=SIZE, **tokens, **sizes))


@pytest.mark.parametrize("make", [llava, tied_with_additions, tied_by_its_parent])
def test_each_model_of_transformers_fills_its_own_modules(make):
    # With these units, CLIP's attention reaches into those below it.
    expect_same_bits(expect_as_on_the_cpu(make), filled(make, units=nn.Linear))


def test_initialise_may_reach_into_units_whatever_each_ranks_seed(world):
    def initialise(module):
        if isinstance(module, nn.Sequential):
            nn.init.trunc_normal_(module[0].weight, a=-1, b=1)
            module[1].weight.data = module[0].weight.t() * 2
            module[1].weight[0].zero_()
            module[2].weight = nn.Parameter(torch.ones(4, 4))

    torch.manual_seed(world.rank)
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(3)))
    first, second, third = (
        stretto.wrap(model, sgd(model), initialise=initialise).state_dict().values()
    )
    assert 0 < first.abs().max() <= 1 and third.eq(1).all()
    expect_same_bits(second, 2 * first.t().index_fill(0, torch.tensor(0), 0))


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: setattr(layer, "weight", nn.Parameter(torch.zeros(2, 2))),
        lambda layer: setattr(layer.weight, "data", torch.randn(2, 2)),
        lambda layer: layer.weight.data.copy_(torch.eye(2)),
        nn.utils.parametrizations.weight_norm,
    ],
)
def test_what_cannot_be_known_is_refused(change):
    def make():
        change(layer := nn.Linear(2, 2))
        return layer

    with pytest.raises(stretto.UsageError, match="nothing gave '.*weight.*' a value"):
        filled(make)


def with_buffer(value, change):
    layer = nn.Linear(2, 2)
    layer.register_buffer("table", value)
    change(layer.table)
    return layer


@pytest.mark.parametrize(
    "make",
    [
        lambda: with_buffer(torch.arange(4), lambda table: table.add_(1)),
        lambda: with_buffer(torch.ones(3, dtype=torch.bool), lambda table: table[0].fill_(True)),
        lambda: nn.Embedding.from_pretrained(torch.ones(5, 4), freeze=False),
    ],
)
def test_values_that_were_given_there_are_not_made_up(make):
    with pytest.raises(stretto.UsageError, match="nothing gave"):
        filled(make)


def test_an_identity_and_integers_that_are_written_whole_are_known():
    with torch.device("meta"):
        layer = with_buffer(torch.empty(2, dtype=torch.long), lambda table: table.zero_().add_(3))
        nn.init.eye_(layer.weight)
    state = stretto.wrap(layer, sgd(layer)).state_dict()
    assert (state["weight"].tolist(), state["table"].tolist()) == ([[1, 0], [0, 1]], [3, 3])


def test_a_model_that_was_moved_there_is_refused():
    model = nn.Linear(2, 2).to("meta")
    with pytest.raises(stretto.UsageError, match="did not see how 'weight' was initialised"):
        stretto.wrap(model, sgd(model))


def test_other_uses_of_the_meta_device_are_as_they_were():
    layer = nn.Linear(2, 2, device="meta")
    assert type(layer(torch.ones(2, device="meta"))) is torch.Tensor
    assert repr(pickle.loads(pickle.dumps(layer)).weight) == repr(layer.weight)
    assert type(copy.deepcopy(layer).to_empty(device="cpu").weight) is nn.Parameter
    layer.load_state_dict(state := nn.Linear(2, 2).state_dict(), assign=True)
    expect_same_bits(layer.state_dict(), state)
