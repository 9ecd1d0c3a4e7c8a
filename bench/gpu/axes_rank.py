"""One rank that trains a mixture of experts on some axes of `stretto.wrap`, beside one process.

Its arguments are the device's kind, and the axes, each of which gets a run of its own. The axes of
`OF_TRANSFORMERS` need that library, and the others do without it.
"""

import copy
import sys
from typing import Any

import torch
from torch import Tensor, nn

import stretto

OF_TRANSFORMERS = ("pipeline", "context")
VOCABULARY, WIDTH, EXPERTS = 67, 32, 4
PLAN = {"up": "colwise", "down": "rowwise", "head": "colwise_gather_output"}


class Experts(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.num_experts = EXPERTS
        self.weight = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH) / WIDTH)

    def forward(self, tokens: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        return torch.einsum("tkoi,ti,tk->to", self.weight[chosen], tokens, weights)


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 50), nn.Linear(50, WIDTH)
        self.router, self.experts = nn.Linear(WIDTH, EXPERTS), Experts()

    def forward(self, x: Tensor) -> Any:
        x = x + self.down(self.up(x).tanh())
        weights, chosen = self.router(x).softmax(-1).topk(2)
        return x + self.experts(x, chosen, weights)


class Mixture(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.Sequential(Layer(), Layer())
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, input_ids: Tensor, labels: Tensor) -> Tensor:
        logits = self.head(self.layers(self.embedding(input_ids.flatten())))
        return nn.functional.cross_entropy(logits, labels.flatten())


def build(axis: str) -> Any:
    torch.manual_seed(0)
    if axis not in OF_TRANSFORMERS:
        return Mixture()
    import transformers

    sizes = {"hidden_size": WIDTH, "intermediate_size": 48, "num_hidden_layers": 2}
    config = transformers.AutoConfig.for_model(
        "llama", vocab_size=VOCABULARY, num_attention_heads=4, **sizes
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def main() -> None:
    world = stretto.join(device="cuda" if sys.argv[1] == "cuda" else "cpu")
    for axis in sys.argv[2:]:
        model = build(axis)
        twin = copy.deepcopy(model)
        optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, twin)]
        options: dict[str, Any] = {axis: 2, "plan": PLAN}
        engine = stretto.wrap(model, optimizers[0], **options)
        for batch in torch.randint(VOCABULARY, (2, 4, 9)):
            engine.run([{"input_ids": rows, "labels": rows} for rows in batch.chunk(2)])
            outputs = twin(input_ids=batch, labels=batch)
            getattr(outputs, "loss", outputs).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        torch.testing.assert_close(engine.state_dict(), twin.state_dict(), rtol=0, atol=1e-5)
        if world.rank == 0:
            print(f"{axis}: the weights are those of one process")


if __name__ == "__main__":
    main()
