"""A restarted Python rank has done its imports, and is otherwise as one that was started afresh."""

import json
import sys

import pytest
from test_faults import HOSTS
from train_support import call

NOTE = """
import os
with open(f"{os.environ['FOLDER']}/runs", "a") as runs:
    print(__name__, os.getpid(), file=runs)
"""

LIBRARY = f"""
import contextlib, importlib, os
for number in range(400):
    importlib.import_module(f"heavy.part{{number}}")
with contextlib.suppress(ImportError):
    import heavy.extra
os.environ.copy()
SEEN = {{name: os.environ.get(name) for name in os.environ["READS"].split()}}
os.environ["OF_HEAVY"] = "set"
{NOTE}
"""

SCRIPT = f"""
import os
rank, restarts = os.environ["RANK"], int(os.environ["TORCHELASTIC_RESTART_COUNT"])
{NOTE}
import json, sys, time
was_warm, before = "heavy" in sys.modules, os.environ.get("EARLY")
if os.environ["READS"].startswith("EARLY"):
    os.environ["EARLY"] = rank
if os.environ["READS"] == "BLOCKED":
    sys.modules["heavy.extra"] = None
import heavy, own
os.environ["LATE"] = "1"
if restarts < int(sys.argv[1]):
    def has_spares():
        runs = open(os.environ["FOLDER"] + "/runs").read().split()
        return runs.count("heavy") >= int(os.environ["WORLD_SIZE"]) * (restarts + 2)
    deadline = time.monotonic() + float(sys.argv[2])
    while not has_spares() and time.monotonic() < deadline:
        time.sleep(0.01)
    if rank == "0":
        os.kill(os.getppid() if "lose-host" in sys.argv else os.getpid(), 9)
    time.sleep(100)
variables = {{k: v for k, v in os.environ.items() if not k.startswith(("STRETTO_", "MASTER_PORT"))}}
state = [rank, before, heavy.SEEN, variables, sys.path, sys.argv[0], sys.stdin.read()]
if rank == "0":
    print(json.dumps([was_warm, *state, sys.modules["sitecustomize"].OWN]))
"""


@pytest.fixture
def run(stretto, tmp_path):
    packages = tmp_path / "packages"
    for folder in "heavy", "heavy-1.dist-info":
        (packages / folder).mkdir(parents=True)
    for number in range(400):
        (packages / f"heavy/part{number}.py").touch()
    (packages / "heavy/extra.py").touch()
    (packages / "heavy/__init__.py").write_text(LIBRARY)
    (packages / "sitecustomize.py").write_text("OWN = True")
    (tmp_path / "own.py").write_text(NOTE)
    (tmp_path / "script.py").write_text(SCRIPT)

    def run(reads, *flags, restarts=1, patience=100, more=()):
        """Returns whether the last rank 0 was warm, what else it saw, and the modules that ran."""
        (tmp_path / "runs").write_text("")
        variables = [f"-xFOLDER={tmp_path}", f"-xPYTHONPATH={packages}", f"-xREADS={reads}"]
        script = [sys.executable, tmp_path / "script.py", restarts, patience, *more]
        result = call(stretto, "run", "--max-restarts=2", *variables, *flags, "--", *script)
        assert result.returncode == 0, result.stderr
        was_warm, *state = json.loads(result.stdout.removeprefix("[rank 0] "))
        return was_warm, state, (tmp_path / "runs").read_text().split()[::2]

    return run


def test_only_libraries_are_imported_early_and_with_the_variables_of_that_time(run):
    reads = "EARLY LATE RANK"
    was_warm, state, runs = run(reads, "-n2", restarts=2)
    assert (was_warm, state[2]) == (True, {"EARLY": "0", "LATE": None, "RANK": "0"})
    assert [runs.count(each) for each in ("__main__", "own")] == [6, 6]
    assert run(reads, "-n2", "--cold-restarts", restarts=2, patience=0)[:2] == (False, state)


@pytest.mark.parametrize(
    ("reads", "is_warm", "seen"),
    [("LATE", True, None), ("WORLD_SIZE", False, "2"), ("EARLY", False, "0")],
)
def test_a_spare_serves_another_layout_unless_its_imports_may_depend_on_that(
    run, reads, is_warm, seen
):
    flags = [*HOSTS, "--min-ranks=2", "--threads=1"]
    was_warm, state, _ = run(reads, *flags, more=["lose-host"])
    assert (was_warm, state[2], state[3]["WORLD_SIZE"]) == (is_warm, {reads: seen}, "2")


def test_an_import_that_looks_for_the_rendezvous_does_not_run_early(run):
    was_warm, _, runs = run("MASTER_ADDR", patience=4)
    assert (was_warm, runs.count("heavy")) == (False, 2)


def test_a_program_that_blocks_a_module_starts_afresh(run):
    was_warm, _, runs = run("BLOCKED")
    assert (was_warm, runs.count("heavy")) == (False, 3)
