"""Fixtures for tests that run the built programs, and how the tests are shared among workers.

resume_support takes seconds to import, so only the fixtures that need it import it.
"""

import os
import signal
from functools import cache
from pathlib import Path

import pytest

pytest.register_assert_rewrite("resume_support")

# Under nohup the launchers would inherit an ignored SIGHUP. They inherit no handler.
if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)

BUILD = Path(os.environ.get("STRETTO_BUILD_DIR", Path(__file__).resolve().parents[1] / "build"))
# `./dev sanitize` takes the rank programs from another build.
RANKS_BUILD = Path(os.environ.get("STRETTO_RANKS_BUILD_DIR", BUILD))
# A worker takes a whole file, and the next in this order when it is done. These start first, and
# the short ones fill the gaps at the end.
LONGEST_FILES = [
    "install/test_install.py",
    "trainers/test_trainers.py",
    "trainers/test_other_libraries.py",
    "cli/test_train_endings.py",
    "trainers/test_trainer_recovery.py",
    "python/test_ranks.py",
    "cluster/test_failover.py",
    "python/test_jobs.py",
    "python/test_plug_in.py",
    "backend/test_backend_calls.py",
    "backend/test_backend_failures.py",
    "python/test_spawned.py",
    "cli/test_real_models.py",
    "cluster/test_other_launchers.py",
    "cluster/test_launch.py",
    "cli/test_train_run.py",
    "examples/test_python_examples.py",
    "cli/test_train_recovery.py",
    "cluster/test_saving.py",
    "cluster/test_doctor.py",
    "cli/test_train_parity.py",
    "cli/test_train_safety.py",
    "gpu/test_train_on_gpus.py",
]


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Two more than cores, since many tests wait for a timeout. Past 8 the longest file rules."""
    if "PYTEST_XDIST_AUTO_NUM_WORKERS" in os.environ:
        return None
    return min(len(os.sched_getaffinity(0)) + 2, 8)


def pytest_collection_modifyitems(items):
    if "PYTEST_XDIST_WORKER" in os.environ:
        places = {Path(__file__).parent / name: place for place, name in enumerate(LONGEST_FILES)}
        items.sort(key=lambda item: places.get(item.path, len(places)))


def built(name, build=BUILD):
    path = build / name
    assert path.exists(), f"{path} is missing: run ./dev build"
    return str(path)


@pytest.fixture(scope="session")
def stretto():
    """The path of the `stretto` command."""
    return built("bin/stretto")


@pytest.fixture(scope="session")
def rank_program():
    """The path of the program made from tests/actors/test_rank.cpp."""
    return built("tests/test_rank", RANKS_BUILD)


@pytest.fixture(scope="session")
def counting_rank():
    """The path of the program made from tests/actors/counting_rank.cpp."""
    return built("tests/counting_rank", RANKS_BUILD)


@pytest.fixture(scope="session")
def other_builds():
    """The path of the library made from tests/actors/other_builds.cpp."""
    return built("tests/other_builds/libnccl.so.2")


@pytest.fixture(scope="session")
def setting(tmp_path_factory):
    from resume_support import make_setting

    return make_setting(tmp_path_factory.mktemp("inputs"))


@pytest.fixture(scope="session")
def unbroken(stretto, setting, tmp_path_factory):
    """Gives the finished run that has these flags."""
    from resume_support import Run

    @cache
    def finished(*flags):
        run = Run(stretto, setting, tmp_path_factory.mktemp("unbroken"))
        run.train(*flags)
        return run

    return finished


@pytest.fixture
def job(stretto, setting, tmp_path):
    from resume_support import Run

    return Run(stretto, setting, tmp_path / "a run")
