"""The manual's commands run, and its links lead somewhere.

CONTRIBUTING.md says how a page's blocks are read.
"""

import importlib.metadata
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from docs import pages, shell
from docs.pages import Block
from harness import LIMIT, ROOT, Cluster, program
from harness.ssh_hosts import SshHosts
from serving.models import DISTIL, SMOL, published

README = ROOT / "README.md"
CONTRIBUTING = ROOT / "CONTRIBUTING.md"
WITHOUT_A_TASK = {"architecture.md", "glossary.md"}
HOSTS = ROOT / "docs/hosts.md"
"""Its task needs ssh hosts, and not the local cluster."""
PAGES = [
    p
    for p in sorted(ROOT.glob("docs/*.md"))
    if p.name not in WITHOUT_A_TASK and p != HOSTS
]
MARKDOWN = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])

NOT_RUN = {
    "make build": "a release build takes too long; the tests' programs stand in",
    "make demo": "it needs a release build; tests/e2e/demo.rs runs the demo",
    "make test": "this test is part of it",
    "make test-quick": "its tests are part of `make test`",
    "make lint": "CI runs it beside the tests",
    "make install": "it writes outside the checkout; make dist shares its recipe",
    "make bench": "it takes 30 minutes",
    "make gpu-check": "it needs a release build; test_gpu_check.py packs the check",
    "pip install ./agent/python": "it would change the tests' environment",
    "pip install ./agent/python torch transformers peft accelerate openai": (
        "it would change the tests' environment"
    ),
    "make dist": "it takes 15 minutes; make check-install runs it",
    "pip install target/dist/zwerm-*.whl": "make check-install runs it",
    "zwerm up gpu1 gpu2 gpu3": "here it has no hosts; the test of hosts.md runs it",
    "zwerm launch --name gpt -- python train.py": (
        "here it has no hosts; tasks/test_hosts.py trains this way"
    ),
    "scp target/gpu-check.tar.gz gpu1:": "it needs a second host",
    "ssh gpu1 'mkdir check && cd check && tar -xzf ../gpu-check.tar.gz && ./run'": (
        "it needs a second host, with a GPU"
    ),
}


def name(page):
    return page.name


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """The README's local cluster, which all other pages share."""
    cluster = Cluster(tmp_path_factory.mktemp("lab"))
    # Tasks get the PATH of the shell that has started the cluster.
    cluster.enter = ["env", f"PATH={Path(sys.executable).parent}:{os.environ['PATH']}"]
    with cluster:
        yield cluster


def test_the_readme(tmp_path):
    published(DISTIL)
    published(SMOL)
    own = Cluster(tmp_path / "lab")
    try:
        shell.run(pages.task(README), tmp_path, own.folder, NOT_RUN)
    finally:
        own.zwerm("local", "down", "--dir", own.folder, status=None)


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_the_first_task(page, lab, tmp_path):
    blocks = pages.task(page)
    assert set(pages.commands(page)) - set(NOT_RUN), "the page has no task that runs"
    if any(SMOL in block.code for block in blocks):
        published(SMOL)
    # A page that failed may have left an agent dead.
    lab.revive()
    # The variables that the README's quick start exports.
    variables = {
        "PATH": f"{program().parent.resolve()}:{os.environ['PATH']}",
        "ZWERM_CONTEXT": str(lab.folder / "context.toml"),
        "OMP_NUM_THREADS": "1",
    }
    shell.run(blocks, tmp_path, lab.folder, NOT_RUN, **variables)


def test_the_first_task_on_ssh_hosts(make_hosts, tmp_path_factory):
    hosts = make_hosts(SshHosts, nodes=4)
    wrappers = tmp_path_factory.mktemp("bin")
    commands = {
        "zwerm": [*hosts.enter, program()],
        "ssh": [shutil.which("ssh"), "-F", hosts.config],
    }
    for wrapper, words in commands.items():
        line = shlex.join(map(str, words))
        (wrappers / wrapper).write_text(f'#!/bin/sh\nexec {line} "$@"\n')
        (wrappers / wrapper).chmod(0o755)
    variables = {
        "PATH": f"{wrappers}:{os.environ['PATH']}",
        "ZWERM_CONTEXT": str(hosts.folder / "context.toml"),
    }
    folder = tmp_path_factory.mktemp("project")
    shell.run(pages.task(HOSTS), folder, hosts.folder, **variables)
    assert "gpu3 | ready" in (folder / "stdout.txt").read_text()


@pytest.mark.quick
def test_no_command_of_contributing_goes_unchecked():
    assert set(pages.commands(CONTRIBUTING)) <= set(NOT_RUN)


@pytest.mark.parametrize("command", NOT_RUN)
def test_a_command_that_is_not_run(command):
    """Checks it as far as it can be, and then has it listed as skipped."""
    everywhere = [README, CONTRIBUTING, *PAGES]
    assert any(command in pages.commands(page) for page in everywhere), "it is unused"
    match shlex.split(command):
        case ["make", target]:
            dry_run = ["make", "--dry-run", target]
            subprocess.run(dry_run, cwd=ROOT, check=True, timeout=LIMIT)
        case ["pip", "install", "target/dist/zwerm-*.whl"]:
            assert "/dist/zwerm-*.whl" in (ROOT / "Makefile").read_text()
        case ["zwerm", *arguments]:
            # Only a command line that parses gets as far as being denied.
            line = [program(), "--read-only", "--agent", "/nonexistent", *arguments]
            assert subprocess.run(line, timeout=LIMIT, check=False).returncode in (4, 6)
        case ["pip", "install", folder, *packages]:
            assert (ROOT / folder / "pyproject.toml").exists()
            assert all(map(importlib.metadata.version, packages))
        case ["scp", archive, _]:
            assert f"-czf {archive} " in (ROOT / "Makefile").read_text()
        case ["ssh", _, remote]:
            subprocess.run(["sh", "-n", "-c", remote], check=True, timeout=LIMIT)
        case _:
            pytest.fail("give this kind of command a check")
    pytest.skip(f"`{command}` was checked but not run: {NOT_RUN[command]}")


@pytest.mark.quick
@pytest.mark.parametrize("page", MARKDOWN, ids=name)
def test_links_and_anchors(page):
    assert pages.broken_links(page) == []


@pytest.mark.parametrize(
    "block",
    [
        Block("sh", "false\ntrue\n"),
        Block("sh", "false | cat\n"),
        Block("sh", "false && true\n"),
        Block("sh", "for job in true false true; do\n$job &\ndone\nwait\n"),
        Block("sh", "false &\n"),
        Block("python", "raise SystemExit(1)\n"),
        Block("sh", "echo one\necho two\n", output="two\none\n"),
    ],
    ids=["command", "pipe", "list", "loop", "job", "python", "output"],
)
def test_a_broken_task_fails(block, tmp_path):
    with pytest.raises(AssertionError):
        shell.run([block], tmp_path, tmp_path)


def test_a_broken_link_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `b`\n[x](#a-b) [x](page.md#a-b) [x](#c) ![x](gone.png)\n")
    assert pages.broken_links(page) == ["#c", "gone.png"]
