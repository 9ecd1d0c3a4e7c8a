"""`stretto train --device cuda`, unchanged, on the GPU double."""

from dataclasses import replace
from pathlib import Path

import pytest
from resume_support import Run
from train_support import make_llama, read_lines

DOUBLE = Path(__file__).resolve().parents[2] / "build/tests/gpu/double"
LIBRARY = DOUBLE / "libgpu_double_torch.so"

pytestmark = pytest.mark.skipif(
    not LIBRARY.exists(), reason="the double needs CUDA's headers and a LibTorch for the CPU"
)


def on_gpus(folder):
    folder.mkdir()
    variables = [f"LD_PRELOAD={LIBRARY}", f"GPU_DOUBLE_FOLDER={folder}"]
    return ["-n", 2, "--device", "cuda", *(word for each in variables for word in ("-x", each))]


def test_llama_gives_the_numbers_of_the_cpu_with_one_wait_a_step(stretto, setting, tmp_path):
    config = make_llama(tmp_path / "llama").config
    setting = replace(setting, model=tmp_path / "llama", steps=4, val_data=None, eval_every=None)
    cpu, gpu = (Run(stretto, setting, tmp_path / name) for name in ("cpu", "gpu"))
    cpu.train("-n", 2, "--device", "cpu")
    profiler = f"NVTX_INJECTION64_PATH={DOUBLE / 'libcuda.so.1'}"
    gpu.train(*on_gpus(tmp_path / "gpus"), "--peak-tflops", 0.5, "-x", profiler)
    assert gpu.losses() == pytest.approx(cpu.losses(), rel=1e-5)

    assert not {"mfu", "peak_gpu_bytes"} & read_lines(cpu.folder / "metrics.jsonl")[-1].keys()
    last = read_lines(gpu.folder / "metrics.jsonl")[-1]
    parameters = gpu.events("start")[0]["parameters"]
    # Each of two ranks has half of the weights, the gradients and two moments, in fp32.
    assert 8 * parameters < last["peak_gpu_bytes"] < 10**8
    flops_a_token = last["mfu"] * 2 * 0.5e12 * last["step_seconds"] / (7 * 16)
    in_products = parameters - config.vocab_size * config.hidden_size
    assert 0.9 * 6 * in_products < flops_a_token < 1.2 * 6 * parameters

    profiles = [path.read_text() for path in (tmp_path / "gpus").glob("profile-*")]
    assert len(profiles) == 2
    for profile in profiles:
        third = profile.split("\nstep\n")[2].splitlines()
        waits = [line for line in third if line.startswith("wait") and "side stream" not in line]
        assert waits == ["wait: Stream::synchronize"]
        assert {"forward model.layers.0", "backward model.layers.0"} <= set(third)
        assert any(line.startswith("reduce_scatter") for line in third)


def test_gpt2_in_bf16_recovers_from_a_snapshot_with_the_same_bits(stretto, setting, tmp_path):
    whole, broken = (Run(stretto, replace(setting, steps=6), tmp_path / name) for name in "ab")
    flags = [*on_gpus(tmp_path / "gpus"), "--precision", "bf16", "--snapshot-every", 1]
    whole.train(*flags)
    broken.train(*flags, "--fault", "kill:rank=1,step=5")
    assert broken.events("restore")[0]["from"] == "memory"
    assert broken.bits() == whole.bits()
    assert "mfu" not in read_lines(whole.folder / "metrics.jsonl")[-1]


@pytest.mark.parametrize("peak", ["0", "nan"])
def test_a_peak_must_be_positive(job, peak):
    assert "--peak-tflops" in job.train("--peak-tflops", peak, status=2).stderr
