"""An nn.Sequential across ranks, against one process."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from twins import Twins, expect_same_bits, sgd

import stretto


class Fork(nn.Linear):
    def forward(self, x):
        return super().forward(x), x


class Join(nn.Module):
    def forward(self, pair):
        return pair[0].tanh() + pair[1]


def language_model():
    model = nn.Sequential(
        nn.Embedding(11, 8), Fork(8, 8), Join(), Fork(8, 8), Join(), nn.Linear(8, 11, bias=False)
    )
    model[-1].weight = model[0].weight
    return model


TOKENS = torch.arange(7) * 3 % 11
MICROBATCHES = [(part, part.flip(0)) for part in TOKENS.split(2)]
TARGETS = torch.cat([targets for _, targets in MICROBATCHES])


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "interleaved", "zero-bubble", None])
def test_each_schedule_gives_the_weights_of_one_process(world, schedule, recompute):
    layout = {"pipeline": world.size, "schedule": schedule} if schedule else {"pipeline": 1}
    both = Twins(language_model, recompute=recompute, **layout)
    assert both.engine.data_ranks.size * layout["pipeline"] == world.size
    for _ in range(2):
        both.engine.run(MICROBATCHES, cross_entropy)
        both.optimizer.step()
        loss = cross_entropy(both.twin(TOKENS), TARGETS)
        assert both.engine.last_step.loss == pytest.approx(loss.item(), rel=1e-5)
        loss.backward()
        both.twins_optimizer.step()
        both.twins_optimizer.zero_grad()
    both.check()
    with torch.no_grad():
        torch.testing.assert_close(both.model(TOKENS), both.twin(TOKENS))
        expected = cross_entropy(both.twin(TOKENS), TARGETS).item()

    def summed(outputs, targets):
        assert not both.model.training
        return cross_entropy(outputs, targets, reduction="sum"), len(targets)

    assert both.engine.evaluate(MICROBATCHES, summed) == pytest.approx(expected, rel=1e-5)
    assert both.model.training


def test_one_rank_reads_all_stages_of_a_model_on_the_meta_device(world):
    states = []
    for pipeline in (None, world.size):
        with torch.device("meta"):
            model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(world.size)))
        states.append(stretto.wrap(model, sgd(model), pipeline=pipeline, seed=0).state_dict())
    expect_same_bits(*states)
    if world.rank == 0:
        expect_same_bits({key: x.clone() for key, x in model.state_dict().items()}, states[0])
    with pytest.raises(stretto.UsageError, match=r"engine\.run"):
        model(torch.ones(1, 2))
