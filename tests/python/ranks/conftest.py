"""These cases run on every rank of a job at once. test_ranks.py starts the job."""

import os
from pathlib import Path

import pytest

import stretto

pytest_plugins = ["verdicts"]


@pytest.fixture
def world():
    return stretto.join()


@pytest.fixture(params=["ddp", "zero1", "zero2", "fsdp"])
def sharding(request):
    return request.param


@pytest.fixture
def folder(request):
    """The same on every rank."""
    path = Path(os.environ["STRETTO_TEST_FOLDER"], request.node.name)
    path.mkdir(exist_ok=True)
    return path
