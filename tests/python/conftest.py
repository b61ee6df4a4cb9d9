"""Real clusters for the tests, started with the programs in ZWERM_TEST_PROGRAMS."""

import os
from contextlib import ExitStack

import pytest

from harness import Cluster, hosts

# TRL would report each trainer that a test makes to its makers.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="session")
def shared_cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("shared")) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster, request):
    """Four agents that tests share, each test under a run name of its own."""
    shared_cluster.run = request.node.name[-100:]
    yield shared_cluster
    shared_cluster.leave()


@pytest.fixture
def own_cluster(tmp_path):
    """Four agents for a test that kills or freezes some."""
    with Cluster(tmp_path) as cluster:
        yield cluster


@pytest.fixture
def make_hosts(tmp_path):
    """Makes agents whose links can be cut and slowed."""
    with ExitStack() as stack:

        def make(kind=hosts.Hosts, **options):
            if reason := kind.why_not():
                pytest.skip(f"this network was not tested: {reason}")
            return stack.enter_context(kind(tmp_path, **options))

        yield make


# These keep every core busy, so they take turns when files run side by side.
HEAVY = {
    "averaging.test_large_runs",
    "cluster.test_crowds",
    "serving.test_published",
    "sharing.test_gossip",
    "training.test_real_models",
    "training.test_worker",
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        module = item.module.__name__
        item.add_marker(pytest.mark.xdist_group("heavy" if module in HEAVY else module))
