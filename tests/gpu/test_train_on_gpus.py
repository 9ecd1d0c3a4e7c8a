"""`stretto train --device cuda`, unchanged, on the GPU double."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from resume_support import Run
from train_support import call, make_llama, read_lines

DOUBLE = Path(__file__).resolve().parents[2] / "build/tests/gpu/double"
LIBRARY = DOUBLE / "libgpu_double_torch.so"

pytestmark = pytest.mark.skipif(
    not LIBRARY.exists(), reason="the double needs CUDA's headers and a LibTorch for the CPU"
)


def on_gpus(folder):
    folder.mkdir()
    variables = [f"LD_PRELOAD={LIBRARY}", f"GPU_DOUBLE_FOLDER={folder}"]
    return ["-n", 2, "--device", "cuda", *(word for each in variables for word in ("-x", each))]


def test_the_axes_of_python_give_the_numbers_of_the_cpu(stretto, tmp_path):
    axes = ["tensor", "expert", "pipeline", "context"]
    words = [stretto, "run", "-n2", *on_gpus(tmp_path / "gpus")[4:], "--", sys.executable]
    program = Path(__file__).parents[2] / "bench/gpu/axes_rank.py"
    result = call(*words, Path(__file__).with_name("on_double.py"), program, "cuda", *axes)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("those of one process") == len(axes)


def test_llama_gives_the_numbers_of_the_cpu_with_one_wait_a_step(stretto, setting, tmp_path):
    config = make_llama(tmp_path / "llama").config
    setting = replace(setting, model=tmp_path / "llama", steps=4, val_data=None, eval_every=None)
    cpu, gpu = (Run(stretto, setting, tmp_path / name) for name in ("cpu", "gpu"))
    cpu.train("-n", 2, "--device", "cpu")
    profiler = f"NVTX_INJECTION64_PATH={DOUBLE / 'libcuda.so.1'}"
    gpu.train(*on_gpus(tmp_path / "gpus"), "--precision=fp32", "--peak-tflops=0.5", "-x", profiler)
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
    flags = [*on_gpus(tmp_path / "gpus"), "--snapshot-every", 1]
    whole.train(*flags)
    said = broken.train(*flags, "--fault", "kill:rank=1,step=5").stdout
    assert (
        said.count("precision: bf16, since GPU double has it") == said.count("microbatch: 4") == 1
    )
    assert [each["settings"]["precision"] for each in broken.events("start")] == ["bf16"] * 2
    assert broken.events("restore")[0]["from"] == "memory"
    assert broken.bits() == whole.bits()
    assert "mfu" not in read_lines(whole.folder / "metrics.jsonl")[-1]


def chosen(run):
    settings = run.events("start")[-1]["settings"]
    return settings["precision"], settings["tf32"], settings["micro_batch"]


def test_the_defaults_follow_the_card(stretto, setting, tmp_path):
    old, small = (Run(stretto, replace(setting, steps=1), tmp_path / name) for name in "ab")
    flags = on_gpus(tmp_path / "gpus")
    assert "GPU double has no bf16" in old.train(*flags, "-x", "GPU_DOUBLE_GENERATION=7").stdout
    assert chosen(old) == ("fp32", False, 4)
    said = small.train(*flags, "--bind-numa", "-x", "GPU_DOUBLE_FREE_BYTES=1000000000").stdout
    assert "may not fit the 1.0 GB that are free on each GPU" in said
    assert chosen(small) == ("bf16", False, 1)


def test_a_resumed_run_keeps_what_it_has_stored_unless_a_flag_says_otherwise(job, tmp_path):
    flags = on_gpus(tmp_path / "gpus")
    job.train("-n", 2, "--device=cpu", "--micro-batch=3", "--tf32", "--stop-at=1")
    (job.folder / "settings.toml").unlink()
    result = job.train(*flags, "--resume", "--stop-at=2")
    assert chosen(job) == ("fp32", True, 3)
    assert "precision: fp32, as the run has stored it" in result.stdout
    assert "changes" not in result.stderr
    job.train(*flags, "--resume", "--stop-at=3", "--precision=bf16", "--tf32=false")
    assert chosen(job) == ("bf16", False, 3)


def test_ranks_that_slurm_has_hidden_from_each_other_are_told_what_to_do(job, tmp_path):
    step = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"}
    step |= {"SLURM_STEP_NUM_NODES": "1", "STRETTO_RENDEZVOUS": str(tmp_path)}
    step |= {"CUDA_VISIBLE_DEVICES": "0", "GPU_DOUBLE_CONFINED": "1"}
    words = job.words(*on_gpus(tmp_path / "gpus"), "--stall-timeout=60")
    ranks = [
        subprocess.Popen(
            words,
            env=os.environ | step | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    said = [rank.communicate(timeout=120)[1] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [1, 1]
    assert "--gpus-per-node in place of --gpus-per-task" in said[0]


@pytest.mark.parametrize("peak", ["0", "nan"])
def test_a_peak_must_be_positive(job, peak):
    assert "--peak-tflops" in job.train("--peak-tflops", peak, status=2).stderr


def test_a_gpu_that_stops_is_named(stretto, tmp_path):
    script = """
import os, time, stretto
os.environ["GPU_DOUBLE_STOP_FILE"] = f"{__file__}.{os.environ['RANK']}"
world = stretto.join("cuda")
if world.rank == 1:
    open(__file__ + ".1", "w").close()
time.sleep(100)
"""
    (tmp_path / "script.py").write_text(script)
    words = [stretto, "run", "-n2", "--heartbeat-timeout=4", *on_gpus(tmp_path / "gpus")[4:], "--"]
    on_double = Path(__file__).with_name("on_double.py")
    result = call(*words, sys.executable, on_double, tmp_path / "script.py")
    assert "stretto: the GPU of rank 1 (localhost) has not answered for" in result.stderr


def test_microbatches_are_repeated_on_gpus_too(stretto, setting, tmp_path):
    run = Run(stretto, replace(setting, steps=4, val_data=None, eval_every=None), tmp_path / "run")
    flags = ["--reproducible", "--repeat-every=1", "--max-restarts=0", "--fault=flip:rank=0,step=3"]
    result = run.train(*on_gpus(tmp_path / "gpus"), "--precision=fp32", *flags, status=1)
    assert "rank 0 (localhost) computes wrongly" in result.stderr
    assert len(run.losses()) == 2
