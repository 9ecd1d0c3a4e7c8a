"""Under 16 bits, arguments reach a block as they are, and meet its weights all the same."""

import copy

import pytest
import torch
from torch import nn
from twins import WIDTH, Twins, expect_same_bits, rows

TIMES = torch.arange(1001.0, 1001 + WIDTH)
LAYOUTS = [{"sharding": "ddp"}, {"sharding": "fsdp"}, {"sharding": "zero1", "recompute": True}]


class Timed(nn.Linear):
    def forward(self, x, times, notes):
        notes["seen"].append(times)
        return x + super().forward(times.cos()) * super().forward(x)


class Diffusion(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Timed(WIDTH, WIDTH) for _ in range(2))

    def forward(self, x, times, notes):
        notes["input"] = x.dtype
        for block in self.blocks:
            x = block(x, times=times, notes=notes)
        return x


def test_arguments_and_shared_containers_arrive_unchanged_in_every_mode():
    outputs = []
    for options in LAYOUTS:
        both = Twins(Diffusion, precision="bf16", **options)
        notes = {"seen": [TIMES]}
        outputs.append(both.model(x=rows(0), times=TIMES, notes=notes))
        outputs[-1].float().mean().backward()
        assert notes["input"] == torch.bfloat16
        assert [each is TIMES for each in notes["seen"]] == [True] * 3
        both.optimizer.step()
        expect_same_bits(outputs[-1], outputs[0])
    expected = both.twin(rows(0), TIMES, notes)
    torch.testing.assert_close(outputs[0].float(), expected, rtol=0, atol=0.05)


class Mixing(nn.Module):
    def __init__(self):
        super().__init__()
        self.matrix = nn.Parameter(torch.eye(WIDTH))
        self.recurrent = nn.GRU(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.recurrent(x @ self.matrix)[0]


class Positioned(nn.Module):
    """Its buffer makes the stream between its blocks fp32."""

    def __init__(self):
        super().__init__()
        self.register_buffer("positions", rows(1, 1))
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 8, dropout=0, norm_first=True)
        self.blocks = nn.ModuleList([layer, Mixing()])
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2)

    def forward(self, x):
        x = x + self.positions
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


@pytest.mark.parametrize("options", LAYOUTS)
def test_an_fp32_stream_is_converted_where_it_meets_weights(options):
    both = Twins(Positioned, precision="bf16", **options)
    both.model(rows(0)).float().mean().backward()
    both.optimizer.step()
    both.step_twin(rows(0))
    both.check(0.02)
    if options["sharding"] == "ddp":
        head = copy.deepcopy(both.model.head).float()
        nn.init.zeros_(head.weight)
        expect_same_bits(head(rows(0))[0], head.bias)


class Turning(nn.Linear):
    def forward(self, pair):
        assert (pair[0].dtype, pair[1].tolist()) == (torch.bfloat16, TIMES.tolist())
        return super().forward(pair[0] * pair[1].cos()), pair[1]


def test_a_pipeline_converts_only_its_first_input(world):
    both = Twins(
        lambda: nn.Sequential(*(Turning(WIDTH, WIDTH) for _ in range(3))),
        precision="bf16",
        pipeline=world.size,
    )
    both.engine.run([((rows(0), TIMES), rows(1))], lambda pair, y: (pair[0] - y).square().mean())
    both.optimizer.step()
    assert not both.engine.last_step.skipped


def test_compiled_code_takes_fp32_arguments():
    torch.compiler.reset()
    operators = []

    def backend(graph, inputs):
        operators.extend(node.target for node in graph.graph.nodes)
        return graph

    for sharding in ("ddp", "fsdp"):
        model = Twins(Diffusion, precision="bf16", sharding=sharding).model
        found = torch.compile(model, backend=backend)(rows(0), TIMES, {"seen": []})
        expect_same_bits(found, model(rows(0), TIMES, {"seen": []}))
        assert "cos" in operators
        operators.clear()
