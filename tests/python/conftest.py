"""Real clusters for the tests, the order of the test files, and the report's end."""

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


HEAVY = {
    "averaging.test_large_runs",
    "cluster.test_crowds",
    "serving.test_published",
    "sharing.test_gossip",
    "training.test_real_models",
    "training.test_worker",
}
"""These files keep every core busy, so they form one group, which one worker runs."""

LONG = [
    "heavy",
    "attach.test_attach",
    "docs.test_docs",
    "tasks.test_trainers",
    "tasks.test_hosts",
    "console.test_diagnosis",
    "cluster.test_networks",
    "averaging.test_partitions",
    "serving.test_faults",
    "training.test_history",
    "training.test_checkpoints",
    "console.test_remedies",
    "gpu.test_gpu_training",
    "stores.test_faults",
    "stores.test_jobs",
    "averaging.test_faults",
    "training.test_catching_up",
    "data.test_crashes",
    "data.test_jobs",
    "console.test_monitoring",
    "serving.test_families",
    "serving.test_limits",
    "serving.test_placement",
    "sharing.test_faults",
    "tasks.test_supervision",
]
"""These groups start first, so that no worker is left with a long one at the end."""


def group_of(item):
    module = item.module.__name__
    return "heavy" if module in HEAVY else module


def priority(item):
    group = group_of(item)
    return LONG.index(group) if group in LONG else len(LONG)


def pytest_configure(config):
    # By default xdist would start with the groups that have the most tests.
    config.option.loadscopereorder = False


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items.sort(key=priority)
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group_of(item)))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_terminal_summary(terminalreporter):
    """Repeats the first failure at the end, since a long log is often cut to that."""
    yield
    for report in terminalreporter.stats.get("failed", [])[:1]:
        terminalreporter.section(f"the first failure: {report.nodeid}")
        terminalreporter.write_line(report.longreprtext)
        terminalreporter.write_line(report.capstderr)
