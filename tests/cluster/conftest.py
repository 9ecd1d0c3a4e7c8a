"""Hosts for the tests in this folder."""

import os

import pytest
from namespaces import Cluster, why_no_hosts


@pytest.fixture
def cluster(tmp_path_factory):
    """Three fresh hosts, as in `a, b, c = cluster`."""
    if reason := why_no_hosts():
        (pytest.fail if os.environ.get("STRETTO_REQUIRE_HOSTS") else pytest.skip)(reason)
    with Cluster(tmp_path_factory.mktemp("cluster")) as made:
        yield made


@pytest.fixture
def run(cluster, stretto):
    """Runs `stretto run` on host a, to its end."""
    return lambda *words, **options: cluster.hosts[0].run(stretto, "run", *words, **options)
