"""FairScale and DeepSpeed as the reference, Accelerate's own tests, and the examples."""

import re
from pathlib import Path

import pytest
from trainer_support import run

EXAMPLES = Path(__file__).parents[2] / "examples/python"
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
IN_TURN = """
import runpy, sys, torch
torch.distributed.init_process_group("gloo")
for words in sys.argv[1:]:
    sys.argv = words.split("|")
    runpy.run_path(sys.argv[0], run_name="__main__")
"""


def losses_in(said):
    return [float(each) for each in re.findall(r"\bloss (\d\S+)", said)]


def test_fairscale_scripts_and_deepspeed_configs_give_their_libraries_losses():
    assert run(2, "sharding_libraries.py").count("[rank 0] passed") == 4


def test_accelerates_own_scripts_pass():
    assert run(2, "accelerates_own.py").count("[rank 0] passed") == 4


def test_lora_and_a_published_model_train_on_split_layouts():
    assert run(2, "split_models.py", "distilbert/distilgpt2").count("[rank 0] passed") == 9


def test_mistakes_are_named():
    assert "passed" in run(None, "mistakes.py")


def test_the_fairscale_example_prints_the_same_losses_on_stretto():
    before, after = (losses_in(run(2, EXAMPLES / f"fairscale_{x}.py")) for x in ("before", "after"))
    assert len(before) == 20 and before[-1] < before[0] / 10
    assert after == pytest.approx(before, abs=1e-5)


@pytest.mark.parametrize(
    ("launcher", "name"),
    [([], "lightning_module"), ([], "fabric_loop"), (TORCHRUN, "accelerate_loop")],
)
def test_an_example_learns_under_its_librarys_launcher(launcher, name, tmp_path):
    (loss,) = losses_in(run(None, *launcher, EXAMPLES / f"{name}.py", cwd=tmp_path))
    assert loss < 0.05


def test_the_other_examples_run(tmp_path):
    (text := tmp_path / "my.txt").write_text((EXAMPLES.parents[1] / "LICENSE").read_text()[:6000])
    make = "import transformers as t; name = 'distilbert/distilgpt2'; "
    make += "t.AutoTokenizer.from_pretrained(name).save_pretrained('tiny'); "
    make += "t.GPT2LMHeadModel(t.GPT2Config(n_embd=8, n_layer=1, n_head=1)).save_pretrained('tiny')"
    run(None, "-c", make, cwd=tmp_path)
    tuning = [f"{EXAMPLES / name}.py|tiny|{text}|{name}" for name in ("trainer_lora", "trl_sft")]
    said = run(2, "-c", IN_TURN, EXAMPLES / "deepspeed_config.py", *tuning, cwd=tmp_path)
    assert losses_in(said)[0] < 0.05
    assert (tmp_path / "trainer_lora/adapter_model.safetensors").exists()
    assert (tmp_path / "trl_sft/model.safetensors").exists()
