"""Each trainer on Stretto, against the same script in one plain process."""

import json

import pytest
import torch
from safetensors.torch import load_file
from trainer_support import run

TRL = [kind + ending for kind in ("sft", "dpo", "reward", "grpo") for ending in ("", "_lora")]
NAMES = ["trainer", "trainer_lora", *TRL, "accelerate_loop", "lightning_trainer", "fabric_loop"]
LOAD = """
import sys, pathlib, peft, transformers
for folder in pathlib.Path(sys.argv[1]).glob("*/model"):
    kind = "SequenceClassification" if "reward" in str(folder) else "CausalLM"
    load = getattr(transformers, "AutoModelFor" + kind).from_pretrained
    if "lora" in str(folder):
        peft.PeftModel.from_pretrained(load(folder.parent / "base"), folder)
    else:
        assert not any(load(folder, output_loading_info=True)[1].values())
    print("loaded", folder)
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    run(None, "scenarios.py", folder / "plain", *NAMES)
    run(2, "scenarios.py", folder / "2", *NAMES)
    resumed = [f"{name}+" for name in NAMES]
    run(3, "scenarios.py", folder / "3", *NAMES, *resumed, RESUME_FROM=str(folder / "2"))
    return folder


def weights_in(folder):
    (file,) = (folder / "model").glob("*.safetensors")
    return load_file(file)


def figures_in(folder, kept=("loss", "eval_loss", "eval_rows", "step")):
    lines = json.loads((folder / "log.json").read_text()) if (folder / "log.json").exists() else []
    return [float(line[key]) for line in lines for key in kept if key in line]


@pytest.mark.parametrize("ours", ["2/{}", "3/{}", "3/{}+"])
@pytest.mark.parametrize("name", NAMES)
def test_it_matches_one_process_and_resumes_on_other_ranks(runs, name, ours):
    ours, plain = runs / ours.format(name), runs / "plain" / name
    torch.testing.assert_close(weights_in(ours), weights_in(plain), rtol=0, atol=1e-5)
    assert figures_in(ours) == pytest.approx(figures_in(plain), rel=0, abs=1e-5)
    # As for `stretto train`. Other microbatches alone move the reward model's by 1e-4.
    norms, expected = (figures_in(each, ["grad_norm"]) for each in (ours, plain))
    assert norms == pytest.approx(expected, rel=1e-3)


def test_the_plain_libraries_load_what_is_saved(runs):
    assert run(None, "-c", LOAD, runs / "2").count("loaded") == len(NAMES)
