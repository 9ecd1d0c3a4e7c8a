"""The contests of unchanged models on tensor, expert and context ranks."""

from dataclasses import replace
from functools import partial

from contest import Contest, Target
from traffic import mebibytes_sent
from trainers import Peer, Work
from training import MEDIUM, MEDIUM_8, Trainer, afresh, peak_mebibytes, step_contest

LONG = Work(layers=8, width=512, seq_len=2048, global_batch=2, micro_batch=1)
SETTINGS = (
    "2 ranks of 1 thread, fp32, fused AdamW. The models are those of transformers, unchanged."
)


def activation_mebibytes(trainer: Trainer) -> float:
    return peak_mebibytes(trainer, LONG) - peak_mebibytes(trainer, replace(LONG, seq_len=8))


def contests() -> dict[str, Contest]:
    tensor: dict[str, Trainer] = {name: Peer(name) for name in ("llama-tensor", "llama-own-tensor")}
    tensor["llama-own-tensor-on-stretto"] = Peer("llama-own-tensor", backend="stretto")
    sent = partial(mebibytes_sent, work=replace(MEDIUM, layers=4))
    return {
        "planned-tensor": step_contest(
            "a step of a medium Llama on 8 samples, under wrap and its own tensor parallelism",
            MEDIUM_8,
            tensor,
            [Target("llama-tensor", "llama-own-tensor", at_most=0.85)],
            SETTINGS,
        ),
        "experts": Contest(
            "what a host sends in a step of a Mixtral of 4 medium layers, on 256 tokens a rank",
            "MiB",
            {name: afresh(sent, Peer(name)) for name in ("mixtral-fsdp", "mixtral-expert")},
            [Target("mixtral-expert", "mixtral-fsdp", at_most=0.25)],
            rounds=1,
            settings=SETTINGS,
        ),
        "context": Contest(
            "a rank's peak memory with a medium Llama on 2,048 tokens, above that on 8",
            "MiB",
            {
                name: afresh(activation_mebibytes, Peer(name))
                for name in ("llama-fsdp", "llama-context")
            },
            [Target("llama-context", "llama-fsdp", at_most=0.6)],
            rounds=1,
            settings=SETTINGS,
        ),
    }
