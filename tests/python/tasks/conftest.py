"""Tasks that are stopped when their test ends."""

import pytest

from tasks.launching import Task, project


@pytest.fixture
def workdir(tmp_path_factory):
    return project(tmp_path_factory.mktemp("project"))


@pytest.fixture
def task(cluster, workdir):
    """A task on the shared cluster, which is named like the test's run."""
    made = Task(cluster, cluster.run, workdir)
    yield made
    if made.parts():
        made.do("stop", "--no-checkpoint")
        made.do("remove", "--yes")


@pytest.fixture
def own_task(own_cluster, workdir):
    return Task(own_cluster, own_cluster.run, workdir)
