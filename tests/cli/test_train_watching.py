"""What `stretto train` shows of itself: on a terminal, in real TensorBoard, and in a trace."""

import json
import os
import pty
import re
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from dataclasses import replace
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest
from resume_support import STEPS, Run
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from train_support import call, load_weights, make_llama, read_lines


@pytest.fixture(scope="module")
def recovered(stretto, setting, tmp_path_factory):
    """It went back from step 5 to the start, stopped at 6, and went back there from step 10."""
    run = Run(stretto, setting, tmp_path_factory.mktemp("recovered"))
    flags = ["-n", 2, "--snapshot-every", "off", "--histogram-every", 4, "--generate", 5]
    run.train(*flags, "--stop-at", 6, "--fault", "kill:rank=0,step=6")
    run.train(*flags, "--resume", "--fault", "kill:rank=1,step=11")
    return run


def curve_of(run, key):
    lines = read_lines(run.folder / "metrics.jsonl")
    return [(line["step"], float(np.float32(line[key]))) for line in lines if key in line]


@contextmanager
def tensorboard(folder):
    """Gives a function that asks a real server, as its page does."""
    words = ["tensorboard", "--logdir", folder, "--host", "127.0.0.1", "--port", "0"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, process_group=0) as server:
        try:
            found = (re.search(r"http://127\.0\.0\.1:\d+/", line) for line in server.stderr)
            address = next(match[0] for match in found if match)

            def ask(route, is_loaded, **query):
                deadline = time.monotonic() + 60
                while time.monotonic() < deadline:
                    url = f"{address}data/plugin/{route}?{urlencode(query)}"
                    with suppress(HTTPError), build_opener(ProxyHandler({})).open(url) as reply:
                        if is_loaded(answer := json.load(reply)):
                            return answer
                    time.sleep(0.1)
                raise TimeoutError(f"TensorBoard never had all of {query}")

            yield ask
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def test_tensorboard_serves_each_step_once_after_a_resume_and_recoveries(recovered):
    def has_last_step(points):
        return points and points[-1][1] == STEPS

    with tensorboard(recovered.folder / "tensorboard") as ask:
        for run, tag, key in [
            (".", "loss", "loss"),
            (".", "step_seconds", "step_seconds"),
            ("validation", "losses", "val_loss"),
        ]:
            points = ask("scalars/scalars", has_last_step, run=run, tag=tag)
            assert [(step, value) for _, step, value in points] == curve_of(recovered, key)
        tag = "parameters/transformer.wte.weight"
        histograms = ask("histograms/histograms", has_last_step, run=".", tag=tag)
        assert [step for _, step, _ in histograms] == [4, 8, 12]
        assert sum(count for _, _, count in histograms[0][2]) == pytest.approx(131 * 24)
        settings = ask("text/text", lambda texts: len(texts) == 2, run=".", tag="settings")
        assert [text["step"] for text in settings] == [1, 7]
        assert '"seq_len": 16' in settings[0]["text"].replace("&quot;", '"')


def test_the_exported_scalars_are_those_that_tensorboard_reads(recovered):
    exported = json.loads((recovered.folder / "scalars.json").read_text())["scalars"]
    assert {(series["tag"], series["curve"]) for series in exported} >= {
        ("grad_norm", None),
        ("losses", "training"),
        ("losses", "validation"),
    }
    for series in exported:
        events = EventAccumulator(str(recovered.folder / "tensorboard" / (series["curve"] or "")))
        points = [(point.step, point.value) for point in events.Reload().Scalars(series["tag"])]
        assert list(zip(series["steps"], series["values"], strict=True)) == points
        assert series["steps"] in ([5, 10, 12], list(range(1, STEPS + 1)))


@pytest.mark.parametrize(
    "layout", ["-n 4 --shard-group 2 --offload", "-n 4 --pipeline 2 --tensor 2 --precision bf16"]
)
def test_histograms_count_each_element_once(job, tmp_path, layout):
    make_llama(tmp_path / "tied", tie_word_embeddings=True)
    job.setting = replace(job.setting, model=tmp_path / "tied", steps=1)
    job.train(*layout.split())
    events = EventAccumulator(str(job.folder / "tensorboard")).Reload()
    weights = load_weights(job.folder / "model")
    del weights["lm_head.weight"]
    assert set(events.Tags()["histograms"]) == {f"parameters/{name}" for name in weights}
    for name, weight in weights.items():
        values = weight.double().numpy()
        found = events.Histograms(f"parameters/{name}")[0].histogram_value
        counts, edges = np.histogram(values, 120)
        assert (found.min, found.max, found.bucket) == (values.min(), values.max(), counts.tolist())
        assert found.bucket_limit == pytest.approx(edges[1:])
        assert (found.sum, found.sum_squares) == pytest.approx((values.sum(), (values**2).sum()))


@pytest.mark.parametrize(
    ("flags", "last"), [(["--trace-steps", 3], 3), (["--time-limit", "0.001s"], 1)]
)
def test_a_trace_has_every_rank_on_one_clock(job, flags, last):
    result = job.train("-n", 2, "--trace", *flags, status=0 if last == 3 else 75)
    assert f"traced steps 1 to {last} in " in result.stdout
    events = json.loads((job.folder / "trace.json").read_text())["traceEvents"]
    ranks = {e["args"]["name"][:6]: e["pid"] for e in events if e["name"] == "process_name"}

    def spans(rank, track, start):
        own = (e for e in events if (e["pid"], e.get("cat")) == (ranks[f"rank {rank}"], track))
        return [(e["ts"], e["ts"] + e["dur"]) for e in own if e["name"].startswith(start)]

    for rank in (0, 1):
        assert len(spans(rank, "program", "step")) == last
        assert len(spans(rank, "compute", "optimizer")) == last
        assert len(spans(rank, "compute", "backward transformer.h.")) == 2 * last
        assert spans(rank, "gather", "all_gather")
    pairs = list(zip(*(spans(rank, "reduce", "reduce_scatter") for rank in (0, 1)), strict=True))
    assert len(pairs) > last
    # Neither rank can finish a reduction that the other has not begun.
    assert all(max(one[0], other[0]) <= min(one[1], other[1]) for one, other in pairs)


@pytest.mark.parametrize(("kind", "has_bar"), [("xterm", True), ("dumb", False)])
def test_a_terminal_gets_a_bar_and_the_log_does_not(job, kind, has_bar):
    ours, theirs = pty.openpty()
    shown = b""
    with subprocess.Popen(job.words("-n", 2), stdout=theirs, env=os.environ | {"TERM": kind}):
        os.close(theirs)
        with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while piece := terminal.read(4096):
                shown += piece
    bar = rb"\[=+> +\]  6/12  loss \S+  \d+ tokens/s  \d+:\d\d left\x1b\[\?7h\r\x1b\[K"
    assert bool(re.search(bar, shown)) == (b"\x1b" in shown) == has_bar

    log = (job.folder / "logs/rank-0.log").read_bytes().decode()
    assert not set(log) & {"\r", "\x1b"}
    assert len(re.findall(r"^step +\d+/12  loss", log, re.M)) == STEPS
    assert "\ntransport: UCX over shared memory; 1 host, " in log
    assert re.search(r"^memory: about \S+ MB a rank.*\n  weights ", log, re.M)
    shares = dict(re.findall(r"^  ([a-z ]+?) +[\d.:]+(?: s)? +([\d.]+)%$", log, re.M))
    assert {"forward and backward", "waiting for ranks", "evaluating", "saving"} <= shares.keys()
    assert sum(map(float, shares.values())) == pytest.approx(100, abs=0.4)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--trace"], "need --out"),
        (["--trace-steps", 5], "needs --trace"),
        (["--histogram-every", -1], "--histogram-every is -1"),
    ],
)
def test_flags_that_could_do_nothing_are_refused(stretto, flags, words):
    result = call(stretto, "demo", *flags)
    assert (result.returncode, result.stdout) == (2, "")
    assert words in result.stderr
