"""Runs tests that use the pytest plug-in, each in a pytest of its own, since an import of stretto
would change this process's variables."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

CASES = Path(__file__).with_name("plug_in") / "cases.py"
EXAMPLE = Path(__file__).parents[2] / "examples/python/test_trainer.py"
NAMES = re.findall(r"^def (test\w+)", CASES.read_text(), re.M)


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    words = [sys.executable, "-m", "pytest", "-rA", "-c", "/dev/null", "-p", "no:cacheprovider"]
    words += [f"--confcutdir={CASES.parent}", f"--basetemp={tmp_path_factory.mktemp('plug-in')}"]
    result = subprocess.run([*words, CASES, EXAMPLE], capture_output=True, text=True, timeout=900)
    return result.stdout + result.stderr


@pytest.mark.parametrize(
    "name", ["test_a_kill_changes_no_weight", *(x for x in NAMES if "must_fail" not in x)]
)
def test_a_users_test_passes(output, name):
    assert re.search(rf"^PASSED \S*::{name}$", output, re.M), output


def test_a_fault_that_never_fires_fails_the_test_with_its_seed(output):
    assert re.search(r"^FAILED \S*::test_that_must_fail", output, re.M), output
    assert "the fault kill:rank=1,step=3 never fired" in output
    assert re.search(r"- stretto -+\nreplay it with STRETTO_SEED=\d+", output)
