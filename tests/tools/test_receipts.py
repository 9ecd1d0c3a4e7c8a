"""A receipt stands only for the inputs that have passed."""

import subprocess

import pytest
from receipts import check, write

FILES = ["README.md", "docs/a.md", "src/a.cpp", "tests/cli/test_a.py", "tests/install/test_a.py"]


def put(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def passes(name, root):
    assert not check(name, root)
    write(name, root)


@pytest.fixture
def root(tmp_path, monkeypatch):
    for variable in ("STRETTO_CACHE", "STRETTO_BUILD_DIR", "CONDA_PREFIX"):
        monkeypatch.setenv(variable, str(tmp_path / variable))
    for variable in ("STRETTO_RUN_ALL", "GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE"):
        monkeypatch.delenv(variable, raising=False)
    root = tmp_path / "checkout"
    for file in FILES:
        put(root / file, "old")
    put(root / ".gitignore", "/build/")
    for words in (["init"], ["add", "."]):
        subprocess.run(["git", *words], cwd=root, check=True, capture_output=True)
    return root


@pytest.mark.parametrize(
    ("file", "to_run"),
    [
        ("src/a.cpp", {"packaging", "gpu-bundle"}),
        ("a new folder/untracked.cpp", {"packaging", "gpu-bundle"}),
        ("README.md", {"packaging", "gpu-bundle"}),
        ("../CONDA_PREFIX/conda-meta/ucx-2.json", {"packaging", "gpu-bundle"}),
        ("tests/install/test_a.py", {"packaging"}),
        ("tests/actors/test_rank.cpp", {"packaging"}),
        ("tests/cli/test_a.py", set()),
        ("docs/a.md", set()),
        ("build/a.o", set()),
    ],
)
def test_a_change_runs_the_checks_that_read_the_file(root, file, to_run):
    names = ["packaging", "gpu-bundle"]
    for name in names:
        passes(name, root)
    put(root / file, "new")
    assert {name for name in names if not check(name, root)} == to_run


def test_a_move_is_a_change_and_a_fresh_checkout_is_none(root):
    passes("packaging", root)
    root = root.rename(root.with_name("elsewhere"))
    assert check("packaging", root)
    (root / "src/a.cpp").rename(root / "src/b.cpp")
    assert not check("packaging", root)


def test_inputs_that_change_during_the_run_get_no_receipt(root):
    assert not check("packaging", root)
    put(root / "src/a.cpp", "new")
    write("packaging", root)
    assert not check("packaging", root)


def test_a_forced_run_that_fails_leaves_no_receipt(root, monkeypatch):
    passes("packaging", root)
    monkeypatch.setenv("STRETTO_RUN_ALL", "1")
    assert not check("packaging", root)
    monkeypatch.delenv("STRETTO_RUN_ALL")
    assert not check("packaging", root)


def test_without_git_it_always_runs(root):
    (root / ".git").rename(root / "was git")
    passes("packaging", root)
    assert not check("packaging", root)
