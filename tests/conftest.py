"""Fixtures for tests that run the built programs."""

import os
from pathlib import Path

import pytest

pytest_plugins = ["resume_support"]

BUILD = Path(os.environ.get("STRETTO_BUILD_DIR", Path(__file__).resolve().parents[1] / "build"))


def built(name):
    path = BUILD / name
    assert path.exists(), f"{path} is missing: run ./dev build"
    return str(path)


@pytest.fixture(scope="session")
def stretto():
    """The path of the `stretto` command."""
    return built("bin/stretto")


@pytest.fixture(scope="session")
def rank_program():
    """The path of the program made from tests/actors/test_rank.cpp."""
    return built("tests/test_rank")


@pytest.fixture(scope="session")
def counting_rank():
    """The path of the program made from tests/actors/counting_rank.cpp."""
    return built("tests/counting_rank")


@pytest.fixture(scope="session")
def other_builds():
    """The path of the library made from tests/actors/other_builds.cpp."""
    return built("tests/other_builds/libnccl.so.2")
