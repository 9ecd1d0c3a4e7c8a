"""Runs the distributed tests that PyTorch's wheel ships, on Gloo and on Stretto's back end.

It fails if a test passes on Gloo and not on Stretto, unless the test asks for Gloo by name.
"""

import argparse
import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import unittest
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

# One test of each kind of call, and DDP.
QUICK = (
    "test_(all_reduce_full_group_sum|all_gather_coalesced_with_empty|ddp_logging_data_cpu"
    "|barrier|broadcast|gather_complex|reduce_max|scatter_complex|gather_object"
    "|send_recv_any_source|send_recv_with_tag|DistributedDataParallelCPU)$"
)
# Verdicts, by the test's name. A skipped test has its reason.
Verdicts = dict[str, str]


def with_expecttest() -> Path:
    """The folder of the one package that the suite needs beyond PyTorch."""
    folder = Path(os.environ["STRETTO_CACHE"], "torch-suite")
    if not (folder / "expecttest").exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", f"--target={folder}"]
        subprocess.run([*pip, "--root-user-action=ignore", "expecttest==0.3.0"], check=True)
    return folder


def run_in_this_process(pattern: str) -> Verdicts:
    """The suite reads its back end and its number of ranks from variables, as it is imported."""
    import torch.distributed as dist
    from torch.testing._internal.common_distributed import DistTestCases

    for feature in ("cuda", "ddp", "gpu", "plugin", "subgroup"):
        DistTestCases.backend_feature[feature].add("stretto")
    from torch.testing._internal.distributed import distributed_test as suite

    dist.BackendConfig(os.environ["BACKEND"])  # Loads the back end, as a first init would.

    def set_up(case: Any) -> None:
        """The suite leaves starting the ranks to its driver. Forked ones import nothing again."""
        suite.TestDistBackend.setUp(case)
        case._start_processes(multiprocessing.get_context("fork").Process)

    bases = (suite.TestDistBackend, suite.DistributedTest._DistTestBase)
    cases: Any = type("Cases", bases, {"setUp": set_up})
    verdicts = {}
    for name in filter(re.compile(pattern).search, unittest.TestLoader().getTestCaseNames(cases)):
        result = unittest.TestResult()
        unittest.TestSuite([cases(name)]).run(result)
        faults = [text for _, text in result.errors + result.failures]
        skips = [f"skipped: {reason}" for _, reason in result.skipped]
        verdicts[name] = f"failed: {faults[0]}" if faults else skips[0] if skips else "passed"
    return verdicts


def verdicts_on(backend: str, ranks: int, pattern: str) -> Verdicts:
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "verdicts.json")
        variables = os.environ | {"BACKEND": backend, "WORLD_SIZE": str(ranks), "TEMP_DIR": folder}
        variables |= {"INIT_METHOD": f"file://{folder}/init", "GLOO_SOCKET_IFNAME": "lo"}
        variables |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        words = [sys.executable, __file__, f"--only={pattern}", f"--into={out}"]
        done = subprocess.run(words, env=variables, capture_output=True, text=True, timeout=3600)
        if done.returncode:
            raise SystemExit(f"the suite broke down on {backend}:\n{done.stderr[-4000:]}")
        verdicts: Verdicts = json.loads(out.read_text())
        return verdicts


def compare(ranks: int, gloo: Verdicts, stretto: Verdicts) -> bool:
    counts: Counter[str] = Counter()
    for name, verdict in stretto.items():
        if gloo[name] != "passed" and not verdict.startswith("failed"):
            continue
        by_name = verdict.startswith("skipped") and "gloo" in verdict.lower()
        kind = "passed" if verdict == "passed" else "by name" if by_name else "other"
        counts[kind] += 1
        if kind == "other":
            print(f"{name} on {ranks} ranks, which on Gloo {gloo[name][:200]}, {verdict}")
    print(
        f"{ranks} ranks: of {len(gloo)} tests, {[*gloo.values()].count('passed')} pass on Gloo. "
        f"On Stretto {counts['passed']} of those pass, {counts['by name']} ask for Gloo by name, "
        f"and {counts['other']} fail."
    )
    return counts["passed"] > 0 and counts["other"] == 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev torch-suite", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a few tests, on 3 ranks")
    parser.add_argument("--only", default="", metavar="PATTERN", help="the tests whose names match")
    parser.add_argument("--ranks", type=int, action="append", help="repeatable (2 and 3)")
    parser.add_argument("--into", type=Path, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    sys.path.append(str(with_expecttest()))
    if flags.into:
        flags.into.write_text(json.dumps(run_in_this_process(flags.only)))
        return 0
    pattern = QUICK if flags.quick else flags.only
    results = []
    with ThreadPoolExecutor() as pool:
        for ranks in flags.ranks or ([3] if flags.quick else [2, 3]):
            runs = [pool.submit(verdicts_on, each, ranks, pattern) for each in ("gloo", "stretto")]
            results.append(compare(ranks, runs[0].result(), runs[1].result()))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
