"""Jobs that are killed, run out of space, or meet one another."""

import os
import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from signal import SIGCONT, SIGSTOP, SIGTERM

import pytest

from data.blocks import (
    checksums,
    contents,
    data,
    index,
    launch,
    payloads,
    refusal,
    save,
    texts,
    write,
)
from harness import LIMIT, until
from harness.mounts import Mount
from harness.waiting import await_random_moment

KILLS = 50
FIXED = ["--seed", 1, "--memory", "32MiB"]
CONVERT = [
    "convert",
    "LINES",
    "TARGET",
    "--serializer",
    "json",
    "--block-size",
    "64KiB",
    *FIXED,
]
# What the target is beforehand, and the command.
JOBS = {
    "convert": (None, CONVERT),
    "append": ("dataset", [*CONVERT, "--append"]),
    "shuffle": ("dataset", ["shuffle", "BLOCKS", "TARGET", "--replace", *FIXED]),
    "shuffle lines": ("file", ["shuffle", "LINES", "TARGET", "--replace", *FIXED]),
    "merge": ("dataset", ["merge", "TARGET", "BLOCKS"]),
    "mask": ("dataset", ["mask", "TARGET", "data"]),
    "compact": ("gap", ["compact", "TARGET"]),
    "checksum": ("dataset", ["checksum", "TARGET"]),
}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder, lines = tmp_path_factory.mktemp("sources"), texts(12_000, 800)
    save(folder / "LINES", lines)
    write(folder / "BLOCKS", lines[:6000], 1 << 16)
    write(folder / "BLOCKS", lines[6000:], 1 << 16, "more")
    before = contents(folder)
    yield folder
    assert contents(folder) == before


class Job:
    """``seen`` is where the test finds the folder that the job knows as ``folder``."""

    def __init__(self, name, sources, folder, seen=None, enter=()):
        self.kind, words = JOBS[name]
        paths = {
            "TARGET": folder / "target",
            "LINES": sources / "LINES",
            "BLOCKS": sources / "BLOCKS",
        }
        self.words = [paths.get(word, word) for word in words]
        self.folder, self.enter = seen or folder, enter
        self.target = self.folder / "target"
        self.reset()
        self.before, began = self.state(), time.monotonic()
        self.run()
        self.seconds = time.monotonic() - began
        self.after = self.state()
        assert self.after != self.before

    def reset(self):
        for path in self.folder.iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        if self.kind == "file":
            self.target.write_text("old")
        elif self.kind:
            write(self.target, ["old"])
            write(self.target, ["older"], name="more")
        if self.kind == "gap":
            (self.target / "data").unlink()

    def state(self):
        """What a reader would find."""
        if not self.target.is_dir():
            return self.target.exists() and self.target.read_bytes()
        entries, sums = index(self.target), checksums(self.target)
        names = [entry.pop("file_name") for entry in entries]
        return entries, [(contents(self.target / n), sums.get(n)) for n in names]

    def run(self):
        data(*self.words, enter=self.enter)

    def launch(self):
        return launch(*self.words, enter=self.enter)

    def check_and_finish(self):
        """Says whether the target was as before."""
        state = self.state()
        assert state in (self.before, self.after)
        if state == self.before or self.kind is not None:
            self.run()
            assert self.state() == self.after
            assert os.listdir(self.folder) == ["target"]
            if self.target.is_dir():
                listed = [entry["file_name"] for entry in index(self.target)]
                assert {*os.listdir(self.target), "meta.crc"} == {
                    *listed,
                    "meta.bin",
                    "meta.crc",
                }
        return state == self.before


@pytest.mark.parametrize("name", JOBS)
def test_a_killed_job_leaves_its_target_as_it_was_or_complete(name, sources, tmp_path):
    job, rng, kills, reach = Job(name, sources, tmp_path), random.Random(name), 0, 1.0
    while kills < KILLS:
        job.reset()
        process = job.launch()
        await_random_moment(rng, within=reach * job.seconds)
        process.kill()
        process.communicate(timeout=LIMIT)
        job.check_and_finish()
        # Only a kill of a running job counts. The moments keep to the job's pace.
        kills += process.returncode < 0
        reach *= 1.02 if process.returncode < 0 else 0.9


@pytest.mark.parametrize("name", JOBS)
def test_a_full_disk_leaves_the_target_as_it_was(name, sources, tmp_path):
    with Mount("tmpfs", tmp_path / "disk", "size=64m") as disk:
        job = Job(name, sources, tmp_path / "disk", disk.inside, disk.enter)
        job.reset()
        filler = disk.fill()
        assert "space" in refusal(*job.words, enter=disk.enter)
        filler.unlink()
        assert job.check_and_finish()
        met = name in ("mask", "compact", "checksum")
        for _ in range(0 if met else KILLS):
            job.reset()
            process = job.launch()
            while process.poll() is None and not any(disk.inside.rglob(".*.part")):
                pass
            process.send_signal(SIGSTOP)
            filler = disk.fill()
            process.send_signal(SIGCONT)
            said = process.communicate(timeout=LIMIT)[1]
            filler.unlink()
            assert job.check_and_finish() == (process.returncode == 1)
            if met := b"No space left" in said:
                break
        assert met


def test_space_is_checked_before_the_work(sources, tmp_path):
    with Mount("tmpfs", tmp_path / "disk", "size=4m") as disk:
        for dry in ([], ["--dry-run"]):
            words = ["shuffle", sources / "BLOCKS", tmp_path / "disk/out", *dry]
            assert "free" in refusal(*words, enter=disk.enter)
        assert os.listdir(disk.inside) == []


def test_a_signal_leaves_nothing_behind(tmp_path):
    process = launch("convert", "-", tmp_path / "out")
    until(lambda: os.listdir(tmp_path))
    process.send_signal(SIGTERM)
    with pytest.raises(BrokenPipeError):
        while True:
            os.write(process.stdin.fileno(), b"1\n" * 4096)
    assert b"cancelled" in process.communicate(timeout=LIMIT)[1]
    assert os.listdir(tmp_path) == []


def test_eight_writers_at_once_lose_no_entry(tmp_path):
    target, each = tmp_path / "set", 25

    def add(writer):
        for number in range(writer * each, (writer + 1) * each):
            if number % 5 == 4:
                data("merge", target, write(tmp_path / str(number), [number]))
                continue
            options = ["--append", "--serializer", "json", "--block-size", 64]
            file = data("convert", "-", target, *options, given=b"%d" % number)["file"]
            if number % 5 == 3:
                data("mask", target, file)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add, range(8)))
    assert (
        len(index(target))
        == 8 * each
        == len(os.listdir(target)) - 2
        == len(checksums(target))
    )
    assert sorted(map(int, payloads(target))) == [
        n for n in range(8 * each) if n % 5 != 3
    ]
