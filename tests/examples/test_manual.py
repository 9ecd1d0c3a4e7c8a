import re
import subprocess

import pytest
from conftest import built
from example_support import run
from excerpts import stray_blocks


def test_the_manuals_code_runs():
    result = subprocess.run([built("examples/manual")], capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"\[  PASSED  \] [1-9]", result.stdout)


def test_the_first_trainer_learns_alike_on_any_ranks():
    one, three = (
        [float(loss) for loss in re.findall(r"loss (\S+)", run("first_trainer", ranks))]
        for ranks in (1, 3)
    )
    assert len(one) == 4
    assert one[-1] < 0.02
    assert three == pytest.approx(one, abs=1e-4)


@pytest.mark.parametrize(
    ("block", "is_stray"),
    [
        ("if (a) {\n  b();\n}\n", False),
        ("b();\n// ...\nc();\n", False),
        ("if (a) {\n  b(1);\n}\n", True),
        ("b();\nc();\n", True),
        ("c();\n// ...\nb();\n", True),
    ],
)
def test_the_linter_finds_code_that_has_drifted(tmp_path, block, is_stray):
    (tmp_path / "examples").mkdir()
    (tmp_path / "examples/a.cpp").write_text("void f() {\n  if (a) {\n    b();\n  }\n  c();\n}\n")
    (tmp_path / "README.md").write_text(f"# Title\n\n```cpp\n{block}```\n")
    assert ["README.md:3: " in fault for fault in stray_blocks(tmp_path)] == [True] * is_stray
