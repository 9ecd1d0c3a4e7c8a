"""The cases in ranks/, each of which runs on every rank of a job.

Starting a job takes seconds and most cases take milliseconds, so one job runs all that are chosen,
and the tests here report what it found. A failure leaves the ranks out of step. It ends the job,
and a new one takes the cases that have not finished.
"""

import ast
import json
import re
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

import pytest

RANKS = Path(__file__).with_name("ranks")
MOST_JOBS = 10


def functions_in(folder):
    """They are read, not imported: an import of stretto would change this process's variables."""
    return [
        f"{file.name}::{node.name}"
        for file in sorted(folder.glob("*.py"))
        for node in ast.parse(file.read_text()).body
        if isinstance(node, ast.FunctionDef) and node.name.startswith("test")
    ]


def function_of(case):
    return case.partition("[")[0]


@dataclass
class Findings:
    cases: dict[str, str | None] = field(default_factory=dict)
    """Why each failed, or None if it passed on every rank."""
    others: list[str] = field(default_factory=list)
    """The failures of jobs that belong to no case."""


def run_job(stretto, ranks, source, left_out, folder):
    """Returns the process, the cases that it meant to run, and the ranks' verdicts in order."""
    folder.mkdir()
    (folder / "left-out.json").write_text(json.dumps(left_out))
    (folder / "verdicts.jsonl").touch()
    files = sorted({name.partition("::")[0] for name in functions_in(source)})
    words = [stretto, "run", f"-n{ranks}", "--threads=1", "--stall-timeout=120"]
    words += ["--heartbeat-timeout=120", f"-xSTRETTO_TEST_FOLDER={folder}"]
    words += ["-xGLOO_SOCKET_IFNAME=lo", "--", sys.executable, "-m", "pytest", "-xsq"]
    # The project's settings are for the outer run.
    words += ["-c", "/dev/null", "--rootdir=.", "--confcutdir=.", "-p", "no:cacheprovider", *files]
    result = subprocess.run(words, capture_output=True, text=True, timeout=900, cwd=source)
    lines = [json.loads(line) for line in (folder / "verdicts.jsonl").read_text().splitlines()]
    cases = next((line["cases"] for line in lines if "cases" in line), [])
    return result, cases, [line for line in lines if "case" in line]


def crash_in(unfinished, verdicts, report):
    """The verdict that a rank could not give. The launcher names it, and others may lag behind."""
    named = re.findall(r"^stretto: rank (\d+)", report, re.M)[:1]
    passed = {line["case"] for line in verdicts if line["rank"] in named}
    case = next((case for case in unfinished if case not in passed), unfinished[0])
    return {"case": case, "failure": "A rank never finished it."}


def run_cases(stretto, ranks, source, left_out, folder):
    found = Findings()
    for job in count(1):
        result, cases, verdicts = run_job(
            stretto, ranks, source, [*left_out, *found.cases], folder / f"job-{job}"
        )
        passes = Counter(line["case"] for line in verdicts if not line["failure"])
        found.cases |= {case: None for case in cases if passes[case] == ranks}
        unfinished = [case for case in cases if case not in found.cases]
        ending = f"The job's status was {result.returncode}.\n{result.stderr}"
        if not unfinished:
            if result.returncode != 0:
                found.others.append(result.stdout + ending)
            return found
        # Later failures follow from the first.
        failures = (line for line in verdicts if line["failure"])
        first = next(failures, None) or crash_in(unfinished, verdicts, result.stderr)
        found.cases[first["case"]] = f"{first['failure']}\n{ending}"
        unfinished.remove(first["case"])
        if job == MOST_JOBS or not unfinished:
            found.cases |= dict.fromkeys(unfinished, f"It was not run, after {job} failures.")
            return found


def ranks_for(function):
    if function.startswith("axes.py"):
        return [2, 4]
    # Compiling is slow, and has nothing to do with the number of ranks.
    return [2] if "compiled" in function else [2, 3]


FUNCTIONS = functions_in(RANKS)
TESTS = [(n, name) for n in (2, 3, 4) for name in FUNCTIONS if n in ranks_for(name)]


@pytest.fixture(scope="module")
def findings(request, stretto, tmp_path_factory):
    """Gives what a job of so many ranks finds, of the functions that this run has chosen."""
    chosen = [
        (item.callspec.params["ranks"], item.callspec.params["function"])
        for item in request.session.items
        if getattr(item, "function", None) is test_on_every_rank
    ]
    known = {}

    def findings(ranks):
        if ranks not in known:
            # If the job times out, the next test does not wait for another.
            known[ranks] = Findings(others=["The job did not end."])
            wanted = chosen if any(n == ranks for n, _ in chosen) else TESTS
            left_out = [name for name in FUNCTIONS if (ranks, name) not in wanted]
            folder = tmp_path_factory.mktemp("ranks")
            known[ranks] = run_cases(stretto, ranks, RANKS, left_out, folder)
        return known[ranks]

    return findings


@pytest.mark.parametrize(
    ("ranks", "function"), TESTS, ids=[f"{name.replace('.py::', '.')}-{n}" for n, name in TESTS]
)
def test_on_every_rank(findings, ranks, function, subtests):
    found = findings(ranks)
    cases = [case for case in found.cases if function_of(case) == function]
    assert cases, "\n".join(["It was not run.", *found.others])
    for case in cases:
        with subtests.test(case.partition("::")[2]):
            if failure := found.cases[case]:
                pytest.fail(failure, pytrace=False)


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_the_job_ends_well_and_has_no_case_that_goes_unreported(findings, ranks):
    found = findings(ranks)
    assert not found.others, "\n".join(found.others)
    assert {function_of(case) for case in found.cases} <= {*FUNCTIONS}


def test_a_failure_or_a_crash_on_one_rank_hides_no_other_case(stretto, tmp_path):
    source = tmp_path / "source"
    source.mkdir()
    (source / "conftest.py").write_text((RANKS / "verdicts.py").read_text())
    (source / "cases.py").write_text(
        "import os, pytest\n"
        "RANK = int(os.environ['RANK'])\n"
        "@pytest.mark.parametrize('odd', [1, 2])\n"
        "def test_fails(odd): assert RANK != odd\n"
        "def test_crashes(): RANK == 0 or os._exit(7)\n"
        "def test_is_left_out(): assert False\n"
        "def test_passes(): pass\n"
    )
    found = run_cases(stretto, 2, source, ["cases.py::test_is_left_out"], tmp_path)
    cases = {case.partition("::test_")[2]: failure for case, failure in found.cases.items()}
    assert "On rank 1" in cases.pop("fails[1]")
    assert "status was 7" in cases.pop("crashes")
    assert (cases, found.others) == ({"fails[2]": None, "passes": None}, [])
