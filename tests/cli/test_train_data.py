"""Token files as other programs write them, many of them, and more than fits in memory."""

import json

import numpy as np
import pytest
import torch
from train_support import call, make_model, mean_loss, read_lines

SHAPE = ["--model", "gpt2-tiny", "--seq-len", 8, "--global-batch", 64, "--steps", 4]


def write_llm_c(path, tokens, magic, version, dtype):
    header = np.zeros(256, np.int32)
    header[:3] = magic, version, len(tokens)
    path.write_bytes(header.tobytes() + tokens.astype(dtype).tobytes())


def test_a_folder_of_every_format_is_scored_as_transformers_does(stretto, tmp_path):
    model = make_model(tmp_path / "source").eval()
    generator = np.random.default_rng(0)
    parts = [generator.integers(0, 131, size) for size in (100, 45, 70, 20)]
    data = tmp_path / "data"
    (data / "more").mkdir(parents=True)
    parts[0].astype(np.uint16).tofile(data / "a.bin")
    write_llm_c(data / "b.bin", parts[1], 20240520, 1, np.uint16)
    write_llm_c(data / "c.bin", parts[2], 20240801, 7, np.uint32)
    np.save(data / "more/d.npy", parts[3])
    (data / "prepare.py").write_text("# Not a file of tokens, so it is passed over.\n")
    rows = torch.cat([torch.from_numpy(part).unfold(0, 20, 19) for part in parts])

    def loss(*flags):
        result = call(stretto, "eval", "--model", tmp_path / "source", "--json", *flags)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)["loss"]

    assert loss("--data", data) == pytest.approx(mean_loss(model, rows).item(), abs=1e-5)
    some = loss("--data", data / "a.bin", data / "[bc].*", "--samples=8", "-n", 2, "--pipeline=2")
    assert some == pytest.approx(mean_loss(model, rows[:8]).item(), abs=1e-5)


def test_a_terabyte_of_tokens_takes_no_more_memory_than_a_few(stretto, tmp_path):
    def peak(size):
        data, run = tmp_path / f"{size}.bin", tmp_path / f"run-{size}"
        with data.open("wb") as sparse:
            sparse.truncate(size)
        result = call(stretto, "train", *SHAPE, "--data", data, "--out", run)
        data.unlink()
        assert result.returncode == 0, result.stderr
        return read_lines(run / "metrics.jsonl")[-1]["peak_rss_bytes"]

    assert peak(10**12) < peak(10**4) + 50e6


def test_a_bad_token_that_only_a_rank_comes_to_is_named(stretto, tmp_path):
    samples = 5_000_000
    order = torch.randperm(samples, generator=torch.Generator().manual_seed(0))
    offset = 8 * order[:64].max().item() + 3
    with (tmp_path / "a.bin").open("wb") as sparse:
        sparse.truncate(2 * (8 * samples + 1))
        sparse.seek(2 * offset)
        sparse.write(b"\0\1")
    result = call(stretto, "train", *SHAPE, "--data", tmp_path, "--out", tmp_path / "run")
    assert result.returncode != 0
    assert (tmp_path / "run/events.jsonl").exists()
    assert f"a.bin: token 256 at offset {offset} is outside" in result.stderr


def test_a_resume_takes_in_a_new_file_only_when_asked(stretto, tmp_path):
    (tmp_path / "a.txt").write_text("seventeen letters")
    flags = ["train", *SHAPE, "--data", tmp_path, "--out", tmp_path / "run", "--resume"]
    assert call(stretto, *flags, "--stop-at", 1).returncode == 0
    (tmp_path / "b.txt").write_text("nine more")
    assert "--data has grown" in call(stretto, *flags, "--stop-at", 2).stderr
    assert '"data_samples" from 2 to 3' in call(stretto, *flags, "--change-inputs").stderr
