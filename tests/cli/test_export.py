"""`stretto export` and `stretto inspect`, and checkpoints that earlier releases wrote."""

import json
import resource
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from train_support import call, load_weights, make_model, read_lines

VERSION_1 = Path(__file__).parent / "stored/version-1"


@pytest.fixture
def split(unbroken):
    return unbroken("-n", 3, "--tensor", 3)


def test_export_gives_the_folder_that_the_run_saved(stretto, split, tmp_path):
    result = call(stretto, "export", split.folder, tmp_path / "new/mödel")
    assert result.returncode == 0, result.stderr
    saved = split.folder / "model"
    assert sorted(p.name for p in (tmp_path / "new/mödel").iterdir()) == sorted(
        p.name for p in saved.iterdir()
    )
    torch.testing.assert_close(
        load_weights(tmp_path / "new/mödel"), load_weights(saved), rtol=0, atol=0
    )
    assert "is there already" in call(stretto, "export", split.folder, tmp_path / "new").stderr


@pytest.mark.parametrize(("word", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_export_to_one_file_rounds_as_pytorch_does(stretto, split, tmp_path, word, dtype):
    out = tmp_path / "weights.safetensors"
    call(stretto, "export", split.folder / "checkpoints/step-12", out, "--save-dtype", word)
    expected = load_file(split.folder / "model/model.safetensors")
    rounded = {name: weight.to(dtype) for name, weight in expected.items()}
    torch.testing.assert_close(load_file(out), rounded, rtol=0, atol=0)
    assert list(tmp_path.iterdir()) == [out]


def test_export_holds_one_tensor_at_a_time(stretto, job, tmp_path):
    make_model(tmp_path / "large", n_embd=384, n_layer=8)
    job.train("--model", tmp_path / "large", "--steps", 1, "--optimizer", "sgd")
    limit = (job.folder / "model/model.safetensors").stat().st_size // 2
    subprocess.run(
        [stretto, "export", job.folder, tmp_path / "out"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (limit, limit)),
        check=True,
    )


def test_inspect_lists_the_contents_and_names_damage(stretto, split, tmp_path):
    copy = shutil.copytree(split.folder / "checkpoints/step-12", tmp_path / "copy")
    result = call(stretto, "inspect", copy)
    assert result.returncode == 0
    assert "step 12" in result.stdout and "every checksum matches" in result.stdout
    assert "[131, 24]        engine/exp_avg/transformer.wte.weight" in result.stdout

    shard = copy / "shard-00002.safetensors"
    content = bytearray(shard.read_bytes())
    content[len(content) // 2] ^= 4
    shard.write_bytes(content)
    for words in (["inspect", copy], ["export", copy / "nowhere", tmp_path / "out"]):
        result = call(stretto, *words)
        assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "shard-00002.safetensors: is damaged" in call(stretto, "inspect", copy).stderr
    assert not (tmp_path / "out").exists()


def test_the_documented_format_is_enough_to_read_a_checkpoint(split):
    name, whole = "engine/model/transformer.h.0.attn.c_attn.weight", None
    checkpoint = split.folder / "checkpoints/step-12"
    for shard in json.loads((checkpoint / "manifest.json").read_text())["shards"]:
        with safe_open(checkpoint / shard, "pt") as file:
            piece = json.loads(file.metadata()["stretto"])["pieces"][name]
            values = file.get_tensor(name)
        whole = torch.full(piece["shape"], torch.nan) if whole is None else whole
        offset, run, stride, first = piece["slice"]
        index = first + torch.arange(len(values))
        whole.view(-1)[offset + index // run * stride + index % run] = values
    saved = load_file(split.folder / "model/model.safetensors")
    assert torch.equal(whole, saved[name.removeprefix("engine/model/")])


def test_a_checkpoint_of_version_1_still_resumes(stretto, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(VERSION_1, tmp_path / "stored"))
    result = call(stretto, "train", *Path("flags.txt").read_text().split(), "--resume")
    assert result.returncode == 0, result.stderr
    found = [line["loss"] for line in read_lines(Path("run/metrics.jsonl"))]
    assert found == pytest.approx(json.loads(Path("later_losses.json").read_text()), abs=1e-5)
