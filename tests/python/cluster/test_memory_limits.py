"""Under a control group's limit, what would not fit is refused, and nothing killed."""

import os
import re
from pathlib import Path

import pytest

from harness import LIMIT, Cluster, until
from serving.models import Tiny, build
from training.toy import Background, ToyTrainer, adam, model
from zwerm import _host_memory

MB = 10**6
JOINER = """
from training import toy
net = toy.model(1, 25_000_000)
inner = toy.adam(net)
print(flush=True)
input()
try:
    zwerm.Optimizer(inner, RUN, min_members=1)
    print("joined")
except zwerm.Error as error:
    print(error)
"""


class Group:
    """A control group inside this process's own."""

    def __init__(self):
        lines = Path("/proc/self/cgroup").read_text().splitlines()
        paths = dict(line.split(":", 2)[1:] for line in lines)
        name = "memory" if "memory" in paths else ""
        self._files = _host_memory._CONTROLLERS[name]
        own = Path("/", self._files.mount, paths[name].lstrip("/"))
        self.folder = own / f"zwerm-test-{os.getpid()}"
        self.enter = ["sh", "-c", 'echo $$ > "$0" && exec "$@"']
        self.enter.append(self.folder / "cgroup.procs")

    def leave_free(self, size):
        """Beyond what its processes have taken."""
        stat = _host_memory._read_table(self.folder / "memory.stat")
        cached = sum(stat[key] for key in self._files.reclaimable)
        used = int((self.folder / self._files.usage).read_text()) - cached
        (self.folder / self._files.limit).write_text(str(used + size))

    def kills(self):
        files = [self.folder / "memory.oom_control", self.folder / "memory.events"]
        text = "".join(file.read_text() for file in files if file.exists())
        return int(re.search(r"^oom_kill (\d+)", text, re.MULTILINE)[1])


@pytest.fixture
def group():
    made = Group()
    try:
        made.folder.mkdir()
    except OSError as error:
        pytest.skip(f"limits were not tested: no control group can be made: {error}")
    try:
        if not (made.folder / "memory.stat").exists():
            pytest.skip("limits were not tested: this control group cannot have one")
        yield made
        assert made.kills() == 0
    finally:
        until(lambda: not (made.folder / "cgroup.procs").read_text(), "its processes")
        made.folder.rmdir()


@pytest.fixture
def limited(group, tmp_path):
    """Two agents, of which n1 is in the group."""
    with Cluster(tmp_path, 2) as cluster:
        (group.folder / "cgroup.procs").write_text(str(cluster.pid(1)))
        yield cluster


def test_a_model_that_would_not_fit_is_refused(group, limited):
    # Each block has 75 MB.
    large = build(blocks=6, hidden_size=96, intermediate_size=65_536)
    with Tiny(limited, model=large) as tiny:
        group.leave_free(750 * MB)
        assert "6 blocks and the cache need" in tiny.refusal("--blocks", 6)
        assert "does not fit" in tiny.refusal("--blocks", 6, "--memory", "10GB")
        tiny.start("n1")
        ((start, end),) = tiny.spans()
        assert 0 < end - start < 5


@pytest.mark.parametrize(
    ("free", "words"),
    [
        (150 * MB, "mode 'gradients' with these parameters needs 200 MB"),
        (270 * MB, "it needs 300 MB of memory"),
        (950 * MB, "taking on the run's state needs"),
        (1300 * MB, "joined"),
    ],
)
def test_a_join_that_would_not_fit_is_refused(group, limited, free, words):
    donor = ToyTrainer(limited, 0, adam, model(0, 25_000_000), min_members=1)
    with Background([donor], pause=0.3) as training:
        training.round_of([donor])
        joiner = limited.script(1, JOINER, enter=group.enter)
        joiner.stdout.readline()
        group.leave_free(free)
        assert words in joiner.communicate("\n", LIMIT)[0]


def test_the_limit_of_a_parent_counts_and_its_page_cache_is_free(tmp_path):
    for name, text in {
        "proc/meminfo": "MemAvailable:  8 kB\n",
        "proc/self/cgroup": "0::/job/step\n",
        "sys/fs/cgroup/job/step/memory.max": "max\n",
        "sys/fs/cgroup/job/memory.max": "1000\n",
        "sys/fs/cgroup/job/memory.current": "900\n",
        "sys/fs/cgroup/job/memory.stat": "shmem 100\nactive_file 200\n",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert _host_memory.available(tmp_path) == 300
    (tmp_path / "sys/fs/cgroup/job/memory.max").write_text("max\n")
    assert _host_memory.available(tmp_path) == 8192
