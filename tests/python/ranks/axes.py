"""Unchanged models of transformers on tensor, pipeline, expert and context ranks.

On 2 ranks each axis is alone. On 4 it meets sharding, and each of the others.
"""

import copy
import itertools
from contextlib import closing

import pytest
import torch
import transformers
from families import DENSE, MIXTURES, Models, build, mean_loss, microbatches, sgd
from torch import nn
from twins import Twins, expect_same_bits, rows

import stretto
from stretto import UsageError

AXES = ("tensor", "pipeline", "context", "expert")
SIZE = stretto.join().size
PAIRS = list(itertools.combinations(AXES, 2)) if SIZE % 4 == 0 else []
LAYOUTS = ["+".join(axes) for axes in [*zip(AXES), *PAIRS]]


def options_of(layout):
    return dict.fromkeys(layout.split("+"), 2)


@pytest.fixture(params=LAYOUTS)
def layout(request):
    return options_of(request.param)


@pytest.mark.parametrize(
    ("family", "axes"),
    [
        (x, axes)
        for x in DENSE | MIXTURES
        for axes in LAYOUTS
        if x in MIXTURES or "expert" not in axes
    ],
)
def test_a_family_gives_the_numbers_of_one_process(family, axes):
    Models(family, **options_of(axes)).run().check()


@pytest.mark.parametrize(
    "more",
    [
        {"sharding": "ddp"},
        {"sharding": "zero1", "offload": True},
        {"sharding": "zero2", "recompute": True},
        {"sharding": "auto"},
    ],
    ids=lambda more: more["sharding"],
)
@pytest.mark.parametrize("axis", AXES)
def test_each_axis_meets_each_sharding_mode(axis, more):
    Models("mixtral", **{axis: 2}, **more).run(range(4)).check()


@pytest.mark.parametrize("schedule", ["gpipe", "interleaved", "zero-bubble"])
def test_each_schedule_cuts_a_model_with_ties(schedule):
    Models("llama", pipeline=2, schedule=schedule).run().check()


def test_gradients_are_clipped_and_read_and_one_rank_reads_the_model(world, layout):
    norms = []

    def clip(model):
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
        norms.append(model.model.layers[1].mlp.experts.down_proj.grad.clone())

    both = Models(lambda: build("mixtral", tie_word_embeddings=True), **layout)
    both.run([0], before_step=clip)
    torch.testing.assert_close(norms[:2], norms[2:])
    with torch.no_grad():
        for ours, theirs in zip(both.model.parameters(), both.twin.parameters(), strict=True):
            assert ours.shape == theirs.shape
            ours.clamp_(-0.2, 0.2)
            theirs.clamp_(-0.2, 0.2)
    both.run([1])
    if world.rank == world.size - 1:
        state = {key: value.clone() for key, value in both.model.state_dict().items()}
        torch.testing.assert_close(state, both.twin.state_dict())
        prompt = torch.tensor([[5, 6]])
        settings = {"max_new_tokens": 3, "do_sample": False, "output_router_logits": False}
        texts = [
            x.generate(prompt, **settings)
            for x in (both.model, copy.deepcopy(both.model), both.twin)
        ]
        assert texts[0].equal(texts[2])
        assert texts[1].equal(texts[2])
    with torch.no_grad():
        expected = mean_loss(both.twin, microbatches(5)).item()
    assert both.engine.evaluate(microbatches(5)) == pytest.approx(expected, abs=1e-5)


def test_a_checkpoint_moves_through_every_layout(folder):
    def adam(model):
        return torch.optim.Adam(model.parameters(), lr=1e-3, eps=1e-3)

    before = None
    for step, axes in enumerate([*LAYOUTS, None]):
        both = Models("qwen3_moe", adam, **(options_of(axes) if axes else {}))
        if before:
            both.twin, both.twins_optimizer = before.twin, before.twins_optimizer
        with closing(stretto.Checkpointer(both.engine, folder)) as checkpointer:
            assert checkpointer.restore() == step
            both.run([step]).check()
            checkpointer.step()
            checkpointer.save()
        before = both


def test_a_model_on_the_meta_device_starts_alike_on_every_layout(layout):
    states = []
    for options in {}, layout:
        with torch.device("meta"):
            model = build("mixtral")
        states.append(stretto.wrap(model, seed=0, **options).state_dict())
    expect_same_bits(*states)


def test_ranks_and_experts_without_tokens_hang_nothing(layout):
    def few(step):
        """One short microbatch, whose only label lies with the first context rank."""
        ids = torch.tensor([[3, 3 + step, 3, 3]])
        return [{"input_ids": ids, "labels": torch.tensor([[-100, 9, -100, -100]])}]

    Models("qwen3_moe", **layout).run(batches=few).check()


@pytest.mark.parametrize("axis", ["tensor", "context", "expert"])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_plain_loop_works_with_the_models_own_checkpointing(axis, reentrant):
    def make():
        model = build("mixtral", output_router_logits=False, use_cache=False)
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model

    both = Models(make, sharding="ddp" if reentrant else "fsdp", **{axis: 2})
    ranks = both.engine.data_ranks
    batch = torch.randint(60, (4, 9), generator=torch.Generator().manual_seed(0))
    for model, optimizer, ids in [
        (both.model, both.optimizer, batch.chunk(ranks.size)[ranks.rank]),
        (both.twin, both.twins_optimizer, batch),
    ]:
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    both.check()


@pytest.mark.parametrize("kind", [torch.optim.Adafactor, torch.optim.Muon])
def test_an_optimizer_that_needs_whole_tensors_gets_them(kind):
    def make(model):
        return kind([each for each in model.parameters() if each.dim() == 2], lr=1e-3)

    # Muon orthogonalises in bf16, which magnifies the last bits of a gradient.
    Models("llama", make, tensor=2).run([0]).check(1e-5 if kind is torch.optim.Adafactor else 1e-4)


def test_bf16_stays_near(layout):
    both = Models("mixtral", precision="bf16", **layout)
    both.engine.run(microbatches(0))
    both.optimizer.step()
    assert both.engine.last_step.loss == pytest.approx(
        mean_loss(both.twin, microbatches(0)).item(), abs=0.05
    )
    assert not both.engine.last_step.skipped


def test_tensor_ranks_drop_out_alike(world):
    model = build("starcoder2", residual_dropout=0.5)
    engine = stretto.wrap(model, tensor=2)
    torch.manual_seed(world.rank)
    losses = world.all_gather(model(**microbatches(engine.data_ranks.rank)[0]).loss.detach())
    assert losses[0] == losses[1]


@pytest.mark.parametrize(
    ("family", "heads", "groups"), [("llama", 4, 1), ("qwen3", 3, 3), ("gpt_neox", 1, 1)]
)
def test_heads_need_not_divide_among_tensor_ranks(family, heads, groups):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": groups}
    Models(lambda: build(family, **sizes), tensor=2).run().check()


def test_stacks_that_a_plan_splits_without_a_sum_get_one():
    sizes = {"num_local_experts": 2, "intermediate_size": 48, "intermediate_size_mlp": 48}
    Models(lambda: build("llama4_text", head_dim=8, **sizes), tensor=2).run().check()


def test_context_ranks_share_attention_sinks_and_return_whole_hidden_states():
    sizes = {"num_local_experts": 2, "num_experts_per_tok": 1, "intermediate_size": 48}
    both = Models(lambda: build("gpt_oss", head_dim=8, **sizes), context=2).run()
    both.check()
    ids = microbatches(0)[0]["input_ids"]
    states = [x(ids, output_hidden_states=True).hidden_states for x in (both.model, both.twin)]
    torch.testing.assert_close(*states, rtol=1e-4, atol=1e-4)


def test_a_users_plan_splits_a_fused_layer():
    plan = {"attn.c_attn": "colwise", "mlp.c_fc": "colwise", "h.*.*.c_proj": "rowwise"}
    rates = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0)
    for more in {}, {"pipeline": 2}, {"context": 2}:
        tensor = {"tensor": 2, "plan": plan} if SIZE > 2 or not more else {}
        Models(lambda: build("gpt2", **rates), **tensor, **more).run().check()


def test_a_plan_splits_any_module_and_run_takes_pairs():
    def make():
        return nn.Sequential(nn.Linear(12, 7), nn.Tanh(), nn.Linear(7, 12))

    both = Twins(make, tensor=2, plan={"0": "colwise", "2": "rowwise"})
    pairs = [(rows(0, 2), rows(1, 2)), (rows(2, 3), rows(3, 3))]
    both.engine.run(pairs, nn.functional.mse_loss)
    both.optimizer.step()
    inputs, targets = map(torch.cat, zip(*pairs, strict=True))
    nn.functional.mse_loss(both.twin(inputs), targets).backward()
    both.twins_optimizer.step()
    both.check()


@pytest.mark.parametrize(
    ("family", "changes", "options", "cause"),
    [
        ("llama", {}, {"tensor": 2, "plan": {"nowhere": "colwise"}}, "'nowhere' matches no module"),
        ("llama", {}, {"tensor": 2, "plan": {"q_proj": "sideways"}}, "has the style 'sideways'"),
        ("llama", {}, {"tensor": 2, "plan": {"mlp": "colwise"}}, "cannot be split as colwise"),
        ("llama", {}, {"expert": 2}, "has no stacks of experts"),
        ("llama", {}, {"context": 3}, "cannot share the 4 heads.*context=2"),
        ("llama", {}, {"tensor": 0}, "must be a number of ranks"),
        ("llama", {"num_hidden_layers": 1}, {"pipeline": 2}, "2 stages need a block each"),
        (
            "mixtral",
            {"num_local_experts": 3},
            {"expert": 2},
            "3 experts of 'model.layers.0.mlp.experts'",
        ),
        ("gpt2", {}, {"tensor": 2}, "nothing to split.*give a plan"),
        (
            "lfm2",
            {"layer_types": ["conv"] * 4},
            {"context": 2},
            "uses positions outside plain attention",
        ),
    ],
)
def test_what_cannot_be_cut_is_refused_and_left_whole(family, changes, options, cause):
    model = build(family, **changes)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(UsageError, match=cause):
        stretto.wrap(model, sgd(model), **options)
    expect_same_bits(model.state_dict(), before)


def test_ranks_that_share_a_microbatch_must_be_given_the_same(world):
    model = build("llama")
    stretto.wrap(model, tensor=2)
    with pytest.raises(UsageError, match=r"different inputs.*engine\.data_ranks"):
        model(**microbatches(world.rank)[0])
    with pytest.raises(UsageError, match="differs between tensor ranks"), torch.no_grad():
        model.model.norm.weight.fill_(world.rank)


def test_a_saved_model_loads_plainly(world, folder):
    both = Models("llama", tensor=2).run()
    if world.rank == 0:
        both.model.save_pretrained(folder)
        loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
        torch.testing.assert_close(loaded.state_dict(), both.twin.state_dict())
    world.barrier()
