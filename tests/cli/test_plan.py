"""`stretto plan`. bench/plan_memory.py compares its memory with real runs."""

import json
import subprocess
from pathlib import Path

import pytest

LLAMA = "--model llama-8b --seq-len 4096 --global-batch 256 --precision bf16 --device cuda"
NANO = "--model gpt2-nano --seq-len 32 --global-batch 16 --device cpu"
EXACT = "--micro-batch 1 --no-recompute --no-sequence-parallel"


@pytest.fixture
def call(stretto):
    def call(words, *more):
        command = [stretto, *words.split(), *map(str, more)]
        return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)

    return call


@pytest.fixture
def plan(call):
    def plan(words):
        result = call(f"plan {words} --json")
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return plan


def by_mode(answer, figure):
    return {layout["sharding"]: figure(layout) for layout in answer["layouts"]}


def test_it_gives_the_figures_of_the_zero_paper(call, plan):
    words = "--parameters 7.5B -n 64 --precision fp16 --gradient-bytes 2"
    found = by_mode(plan(words), lambda layout: round(layout["peak_bytes"] / 1e9, 1))
    assert found == {"ddp": 120, "zero1": 31.4, "zero2": 16.6, "fsdp": 1.9}
    text = call(f"plan {words}").stdout
    for phrase in ["120.0 GB", "31.4 GB", "16.6 GB", "1.9 GB", "keeps and sums them in fp32"]:
        assert phrase in text


@pytest.mark.parametrize(
    "flags, ddp, zero1, zero2, fsdp",
    [
        ("", 16, 8 + 8 / 4, 4 + 12 / 4, 16 / 4),
        ("--precision bf16 --device cuda --offload", 6, 6, 2, 2 / 4),
        ("--precision bf16", 18, 6 + 12 / 4, 2 + 16 / 4, 18 / 4),
        ("--optimizer sgd", 8, 8, 4 + 4 / 4, 8 / 4),
        ("--shard-group 2", 16, 8 + 8 / 2, 4 + 12 / 2, 16 / 2),
    ],
)
def test_state_follows_the_engines_formulas(plan, flags, ddp, zero1, zero2, fsdp):
    found = by_mode(plan(f"--parameters 1M -n 4 {flags}"), lambda each: each["peak_bytes"] / 1e6)
    assert found == {"ddp": ddp, "zero1": zero1, "zero2": zero2, "fsdp": fsdp}


@pytest.mark.parametrize("rounds, zero2, fsdp", [(1, 8, 12), (3, 16, 36)])
def test_data_traffic_follows_the_engines_formulas(plan, rounds, zero2, fsdp):
    answer = plan(f"--parameters 1M -n 4 --global-batch {4 * rounds}")
    found = by_mode(answer, lambda layout: layout["sent_bytes"]["data"] / 0.75e6)
    assert found == {"ddp": 8, "zero1": 8, "zero2": zero2, "fsdp": fsdp}


def test_tensor_and_pipeline_ranks_send_activations(plan):
    activations = 16 * 32 * 128 * 4
    [tensor] = plan(f"{NANO} {EXACT} -n 2 --tensor 2")["layouts"]
    # Four sums in each of four layers, one for the embeddings, and one for the head.
    assert tensor["sent_bytes"] == {"data": 0, "pipeline": 0, "tensor": 18 * activations}
    [pipeline] = plan(f"{NANO} {EXACT} -n 2 --pipeline 2 --schedule gpipe")["layouts"]
    tied_gradient = 256 * 128 * 4
    assert pipeline["sent_bytes"]["pipeline"] == activations + tied_gradient


@pytest.mark.parametrize("microbatches", [8, 60, 1_000_000])
@pytest.mark.parametrize(
    "schedule, idle", [("gpipe", 9), ("1f1b", 9), ("interleaved", 4.5), ("zero-bubble", 3)]
)
def test_bubbles_of_equal_stages(plan, schedule, idle, microbatches):
    words = f"--parameters 8M -n 4 --pipeline 4 --schedule {schedule} --global-batch {microbatches}"
    answer = plan(f"{words} --timeline")
    assert answer["layouts"][0]["bubble"] == pytest.approx(idle / (3 * microbatches + idle))
    assert answer["timeline"]["length"] == 3 * min(microbatches, 64) + idle


def test_a_timeline_is_drawn(call):
    words = "--parameters 1M -n 2 --pipeline 2 --schedule 1f1b --global-batch 3 --timeline"
    lines = call(f"plan {words}").stdout.splitlines()
    assert "rank 0   F0F1....B0--F2B1--..B2--" in lines
    assert "rank 1   ..F0B0--F1B1--F2B2--...." in lines


def test_what_saves_activations(plan):
    def activations(flags):
        answer = plan(f"{LLAMA} -n 8 --pipeline 4 --tensor 2 {EXACT} --schedule 1f1b {flags}")
        return answer["layouts"][0]["memory_bytes"]["activations"]

    usual = activations("")
    assert activations("--schedule gpipe") > 50 * usual
    assert activations("--micro-batch 2") > 1.9 * usual
    assert activations("--global-batch 512") == usual


def test_less_memory_gives_a_slower_layout_that_fits(plan):
    seconds = []
    for gigabytes in [1000, 40, 12]:
        answer = plan(f"{LLAMA} -n 64 --memory {gigabytes}GB")
        layouts = answer["layouts"]
        fitting = [each for each in layouts if each["peak_bytes"] <= gigabytes * 1e9]
        assert [each for each in layouts if each["fits"]] == fitting == layouts[: len(fitting)]
        assert answer["best"] == min(fitting, key=lambda each: each["step_seconds"])["flags"]
        seconds.append(fitting[0]["step_seconds"])
    assert seconds == sorted(seconds) and seconds[0] < seconds[-1]


def test_crossing_hosts_is_slower(plan):
    words = f"{LLAMA} {EXACT} -n 8 --tensor 8 --ranks-per-host"
    within, across = (plan(f"{words} {size}")["layouts"][0]["step_seconds"] for size in (8, 4))
    assert within < across


def test_named_hosts_give_the_cluster(plan, tmp_path):
    hostfile = tmp_path / "hosts"
    hostfile.write_text("a slots=4\nb slots=4\nc slots=4\n")
    described = plan(f"{LLAMA} -n 12 --ranks-per-host 4")
    assert plan(f"{LLAMA} --hostfile {hostfile}") == described
    assert plan(f"{LLAMA} --hosts n[1-5]:4 -n 12") == described
    assert plan(f"{LLAMA} --hosts a:12") != described


def test_when_nothing_fits_it_says_so(call):
    result = call(f"plan {LLAMA} -n 2 --memory 24GiB")
    assert result.returncode == 1
    assert "25.8 GB each" in result.stdout and "Nothing fits. The smallest: -n 2" in result.stdout


def test_it_takes_a_huge_cluster(plan):
    answer = plan(f"{LLAMA} --global-batch 100000 -n 100000 --memory 80GB")
    meshes = {(each["data"], each["pipeline"], each["tensor"]) for each in answer["layouts"]}
    assert {(100_000, 1, 1), (500, 25, 8)} <= meshes


def test_train_takes_the_flags_of_every_layout(call, plan, tmp_path):
    layouts = plan(f"{NANO} -n 4 --precision bf16")["layouts"]
    assert len(layouts) > 20
    text = Path(__file__)
    for layout in layouts:
        words = f"train {NANO} {layout['flags']} --steps 1 --dry-run"
        result = call(words, "--data", text, "--data-format", "text", "--out", tmp_path / "run")
        assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    "words, message",
    [
        ("-n 2", "give --model or --parameters"),
        ("--model gpt2", "--model needs --seq-len and --global-batch"),
        (f"{NANO} --parameters 1B", "excludes"),
        ("--parameters 1B --recompute", "--recompute requires --model"),
        ("--parameters many", "it must be a whole number"),
        ("--parameters nan", "it must be a whole number"),
        ("--parameters 1B -n 2.5", "it must be a whole number"),
        ("--parameters 1B --memory 80", "such as 80GB"),
        ("--parameters 1B --network-bandwidth 100Gb/s", "bytes a second"),
        ("--parameters 1B --gradient-bytes 2", "2 with --precision bf16"),
        ("--parameters 1B --ranks-per-host 4", "needs -n"),
        ("--parameters 1B -n 1000 --pipeline 1000", "at most 256 pipeline stages"),
        (f"{NANO} --seq-len 65", "has only 64 positions"),
        (f"{NANO} --micro-batch 0", "--micro-batch is 0"),
        (f"{NANO} -n 3 --tensor 3", "The nearest layouts that work"),
        (f"{NANO} -n 8 --pipeline 8", "the model has only 6 blocks"),
    ],
)
def test_bad_input_is_refused(call, words, message):
    result = call(f"plan {words}")
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr
