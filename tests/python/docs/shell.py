"""Runs a page's blocks in one bash session, as a user who pastes them would."""

import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from docs.pages import command_in
from harness import LIMIT, ROOT, program
from harness.terminals import Terminal, free_port

LAB = "/tmp/lab"
PORTS = ["7411", "7412", "8000", "29500"]

# A bare `wait` ignores how its jobs ended, so this one waits for each by its id.
PRELUDE = r"""
set -eE -o pipefail
trap 'echo "failed: $BASH_COMMAND" >&2' ERR
declare -A started
trap '[ -z "$!" ] || started[$!]=1' DEBUG
wait() { for pid in "${!started[@]}"; do builtin wait "$pid"; done; }
"""
NEXT_BLOCK = "--- next block ---"


def run(blocks, folder, lab, skipped=(), **variables):
    """Fails unless every command succeeds, and prints what the page shows.

    ``lab`` replaces /tmp/lab, and free ports replace ``PORTS``. The working directory
    is ``folder``, with the two parts of a built checkout that the README names.
    """
    swaps = {LAB: str(lab)} | {port: str(free_port()) for port in PORTS}

    def localise(text):
        names = rf"(?:{'|'.join(swaps)})\b"
        return re.sub(names, lambda found: swaps[found[0]], text)

    (folder / ".gitignore").write_text("std*.txt\n")
    (folder / "agent").symlink_to(ROOT / "agent")
    (folder / "target").mkdir()
    (folder / "target/release").symlink_to(program().parent.resolve())
    parts = [as_shell(b.language, localise(b.code), skipped) for b in blocks]
    script = PRELUDE + f"\necho {NEXT_BLOCK}\n".join(parts) + "\nwait\n"

    printed = bash(script, folder, variables)
    for block, output in zip(blocks, printed.split(NEXT_BLOCK), strict=True):
        assert_shows(output, localise(block.output))


def as_shell(language, code, skipped):
    if language == "python":
        path = re.match(r"# (/\S+\.py)\n", code)
        if path:
            return f"cat > {path[1]} <<'END'\n{code}END"
        return f"python -c {shlex.quote(code)}"
    lines = []
    for line in code.splitlines():
        command = command_in(line)
        if command == "zwerm":
            lines.append("python -m docs.shell")
        elif command not in skipped:
            assert not re.search(r"&&|\|\|", command), f"this hides a failure: {line}"
            lines.append(line)
    return "\n".join(lines)


def bash(script, folder, variables):
    """Returns its standard output, and ends any job that it has left running."""
    environment = os.environ | variables
    for variable, first in [
        ("PATH", Path(sys.executable).parent),
        ("PYTHONPATH", ROOT / "tests/python"),
    ]:
        rest = environment.get(variable)
        environment[variable] = f"{first}:{rest}" if rest else str(first)
    # With this set, the words that two scripts print at once would be interleaved.
    environment.pop("PYTHONUNBUFFERED", None)
    # Files and not pipes, which agents that outlive the script would hold open.
    out, err = folder / "stdout.txt", folder / "stderr.txt"
    with out.open("w") as stdout, err.open("w") as stderr:
        session = subprocess.Popen(
            ["bash", "-c", script],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
    try:
        with suppress(subprocess.TimeoutExpired):
            session.wait(5 * LIMIT)
        status = session.returncode
    finally:
        with suppress(ProcessLookupError):
            os.killpg(session.pid, signal.SIGKILL)
        session.wait()
    printed, errors = out.read_text(), err.read_text(errors="replace")
    ending = "timed out" if status is None else f"ended with status {status}"
    assert status == 0, f"the commands {ending}:\n{printed}\n{errors}"
    return printed


def assert_shows(output, expected):
    """The lines come in order, among others. Spacing is free, and … is any text."""
    lines = (" ".join(line.split()) for line in output.splitlines())
    for wanted in expected.splitlines():
        pattern = ".*".join(map(re.escape, " ".join(wanted.split()).split("…")))
        found = any(re.fullmatch(pattern, line) for line in lines)
        assert found, f"the page shows {wanted!r}, but the output is:\n{output}"


def open_the_console():
    """What the pages say of a bare `zwerm`: `?` lists the keys, and `q` quits."""
    with Terminal(["zwerm"], size=(120, 40)) as terminal:
        terminal.shows("Overview", "4/4 up")
        terminal.press("?")
        terminal.shows("Keys")
        # The first may only close the list of keys.
        terminal.press("qq")
        while terminal.process.poll() is None:
            terminal.take(0.1)
        assert terminal.process.returncode == 0


if __name__ == "__main__":
    open_the_console()
