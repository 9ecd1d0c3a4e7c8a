"""Reading DeepSpeed's configs. tests/trainers compares the losses with DeepSpeed's own."""

import json

import pytest
import torch

from stretto import UsageError
from stretto.deepspeed import options

ZERO = {"stage": 3, "offload_optimizer": {"device": "cpu"}, "mics_shard_size": 2}
CONFIG = {"bf16": {"enabled": True}, "gradient_clipping": "5E-1", "zero_optimization": ZERO}
EXPECTED = {"sharding": "fsdp", "precision": "bf16", "clip": 0.5, "offload": True, "shard_group": 2}


@pytest.fixture
def file(world, folder):
    return folder / f"config-{world.rank}.json"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("change", [str, str.title, lambda text: text.replace("\n", "\r\n\r\n")])
def test_a_config_is_read_as_people_save_it(file, encoding, change):
    file.write_bytes(
        change(json.dumps(CONFIG, indent=1)).replace("True", '"True"').encode(encoding)
    )
    assert options(file) == EXPECTED


def test_a_config_may_have_comments_and_commas_at_the_end(file):
    text = json.dumps(CONFIG, indent=1).replace("\n }", ', // "why\n }')
    file.write_text("# A heading\n" + text.replace("{", "{ /* {\n */"))
    assert options(file) == EXPECTED
    file.write_text('{"optimizer": {"type": "a#b,}"}}')
    with pytest.raises(UsageError, match="is 'a#b,}'"):
        options(file)


def test_auto_leaves_a_setting_to_the_program():
    adam = {"type": "AdamW", "params": {"lr": "auto", "eps": 1e-6, "bias_correction": True}}
    config = {"fp16": {"enabled": "auto"}, "gradient_clipping": "auto", "optimizer": adam}
    found = options(config | {"train_batch_size": "auto"})
    assert found == {"sharding": "ddp"}
    with pytest.raises(UsageError, match='optimizer.params.lr is "auto"'):
        found.optimizer([torch.ones(1)])
    with pytest.raises(UsageError, match="eps is 1e-06 in the config, and the argument is 0.1"):
        found.optimizer([torch.ones(1)], lr=0.5, eps=0.1)
    with pytest.raises(UsageError, match='train_batch_size is "auto"'):
        found.batch(2, train_micro_batch_size_per_gpu=4)
    assert found.batch(2, train_batch_size=16, gradient_accumulation_steps=4) == (2, 4)
    settings = found.optimizer([torch.ones(1)], lr=0.5).defaults
    assert (settings["lr"], settings["eps"], settings["weight_decay"]) == (0.5, 1e-6, 0)


def test_what_means_nothing_or_is_not_used_is_named_once(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    config = {"steps_per_print": 9, "zero_optimization": {"stage3_max_live_parameters": 1e9}}
    config |= {"train_batch_size": 8, "curriculum_learning": {"enabled": False, "min": 8}}
    with pytest.warns() as said:
        assert options(config) == {"sharding": "ddp", "clip": 1}
    ignored, unused = (str(each.message) for each in said)
    assert ignored.endswith(": steps_per_print, zero_optimization.stage3_max_live_parameters")
    assert unused.endswith("only through options.batch()")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"zero_optimization": {"offload_param": {"device": "cpu"}}}', "offload_param.device"),
        ('{"zero_optimization": {"offload_optimizer": {"device": "nvme"}}}', "optimizer.device"),
        ('{"zero_optimization": {"stage": 4}}', "stage is 4"),
        ('{"gradient_clipping": "high"}', "must be a number"),
        ('{"optimizer": {"type": "OneBitAdam"}}', "optimizer.type is 'onebitadam'"),
        ('{"fp16": {"enabled": true}, "bfloat16": {"enabled": true}}', "cannot both"),
        ('{"bf16": {}, "BF16": {}}', "'BF16' twice"),
        ('# why\n{"a" 1}', "line 2"),
        ("[]", "no object"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(file, text, cause):
    file.write_text(text)
    with pytest.raises(UsageError, match=cause):
        options(file)


def test_a_batch_is_completed_as_deepspeed_does():
    found = options({"train_batch_size": 24, "train_micro_batch_size_per_gpu": 4})
    assert [found.batch(ranks) for ranks in (2, 3)] == [(4, 3), (4, 2)]
    with pytest.raises(UsageError, match="does not fit 4 ranks"):
        found.batch(4)
