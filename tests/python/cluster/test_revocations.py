"""Stored revocations and notes of invitations open whole."""

import json
import shutil
import subprocess

import pytest

from harness import Cluster, golden, until


@pytest.mark.quick
def test_a_stored_revocation_still_holds(tmp_path):
    stored, cluster = golden.FOLDER / "stored-1", Cluster(tmp_path)
    shutil.copytree(stored, tmp_path, dirs_exist_ok=True)
    shutil.copy(stored / "revoked/records.json", tmp_path / "n0")
    shutil.copy(stored / "revoked/context.invitations.jsonl", tmp_path)
    agent = [cluster.program.with_name("zwermd"), "--config", "/dev/null", "--tether"]
    place = ["--state-dir", tmp_path / "n0", "--listen", "127.0.0.1:0"]
    with subprocess.Popen([*agent, *place], stdin=subprocess.PIPE):
        [node] = until(lambda: cluster.zwerm("nodes", via=0, status=None).get("nodes"))
        listed = cluster.zwerm("--connect", node["addresses"][0], "cluster", "list")
    expected = json.loads((stored / "revoked/list.json").read_text())
    for kind in ("members", "invitations"):
        for now, then in zip(listed[kind], expected[kind], strict=True):
            assert then.items() <= now.items()
