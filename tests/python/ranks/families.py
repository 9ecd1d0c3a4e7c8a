"""Small models of transformers, their batches, and the one process that a layout must match."""

import torch
import transformers
from twins import Twins

VOCABULARY, LENGTH = 67, 11
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 37,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 1,
    "bos_token_id": None,
    "eos_token_id": None,
    "initializer_range": 0.15,
}
MIXTURE = {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.3}
# The grouped products of experts need rows of whole 16 bytes.
MIXTURE |= {"intermediate_size": 48}
DENSE = {
    "llama": {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 4},
    "qwen2": {},
    "qwen3": {"head_dim": 6},
    "gemma2": {"head_dim": 8, "sliding_window": 4, "attn_implementation": "eager"},
    "gemma3_text": {"head_dim": 8, "sliding_window": 4},
    "phi3": {},
    "olmo2": {},
    "starcoder2": {},
    "gpt_neox": {},
}
MIXTURES = {
    "mixtral": MIXTURE | {"num_local_experts": 4},
    "qwen3_moe": MIXTURE | {"num_experts": 8, "moe_intermediate_size": 16},
    "olmoe": MIXTURE | {"num_experts": 4},
}


def build(family, **changes):
    settings = SIZES | (DENSE | MIXTURES).get(family, {}) | changes
    config = transformers.AutoConfig.for_model(family, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        if parameter.dim() == 1 and not parameter.is_meta:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def microbatches(step):
    """One is plain, one padded, and one holds packed documents. Some labels do not count."""
    random = torch.Generator().manual_seed(step)
    plain, padded, packed = (
        {"input_ids": ids, "labels": ids.clone()}
        for rows in (2, 3, 1)
        for ids in [torch.randint(VOCABULARY, (rows, LENGTH), generator=random)]
    )
    plain["labels"][:, :7] = -100
    padded["attention_mask"] = (torch.arange(LENGTH) < torch.tensor([[LENGTH], [3], [8]])).long()
    padded["labels"][padded["attention_mask"] == 0] = -100
    packed["position_ids"] = torch.cat([torch.arange(4), torch.arange(LENGTH - 4)])[None]
    return [plain, padded, packed]


def mean_loss(model, batch):
    counts = [(each["labels"][:, 1:] != -100).sum() for each in batch]
    losses = [model(**each, use_cache=False).loss for each in batch]
    return sum(n * loss for n, loss in zip(counts, losses, strict=True) if n) / sum(counts)


def sgd(model):
    trained = [each for each in model.parameters() if each.requires_grad]
    return torch.optim.SGD(trained, lr=0.05, momentum=0.9)


class Models(Twins):
    def __init__(self, make, optimizer=sgd, **options):
        super().__init__(
            (lambda: build(make)) if isinstance(make, str) else make, optimizer, **options
        )

    def run(self, steps=(0, 1), batches=microbatches, before_step=lambda model: None):
        for step in steps:
            self.engine.run(batches(step))
            loss = mean_loss(self.twin, batches(step))
            loss.backward()
            for model, optimizer in (self.model, self.optimizer), (self.twin, self.twins_optimizer):
                before_step(model)
                optimizer.step()
                optimizer.zero_grad()
            torch.testing.assert_close(self.engine.last_step.loss, loss.item(), rtol=0, atol=1e-5)
        return self
