"""Stretto's plug-in for pytest. pytest loads it in every run, so it imports PyTorch only on use."""

from collections.abc import Callable, Generator
from functools import partial
from typing import Any

import pytest

_SEED = pytest.StashKey[int]()


@pytest.fixture
def stretto_launch(request: pytest.FixtureRequest) -> Callable[..., Any]:
    """`stretto.testing.launch`, with one seed for the test, which a failure prints."""
    from stretto import testing

    seed = request.node.stash[_SEED] = testing.choose_seed()
    return partial(testing.launch, seed=seed)


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    report = (yield).get_result()
    if report.failed and _SEED in item.stash:
        report.sections.append(("stretto", f"replay it with STRETTO_SEED={item.stash[_SEED]}"))
