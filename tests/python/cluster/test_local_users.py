"""A port with no key is for those who may use the agent, unless it is opened to all."""

import grp
import os
import pwd
import socket
import struct
from urllib.parse import urlsplit

import pytest

from harness import LIMIT, Cluster, until
from serving.models import Tiny
from stores.clients import GREETING, Store, frame, receive

pytestmark = pytest.mark.skipif(
    os.geteuid() != 0, reason="other users were not tested: that takes root"
)
STRANGER = 54321
PING = GREETING + b"\x0d" + struct.pack("<I", 7)


@pytest.fixture(scope="module")
def member():
    """A user of the database, whose own group is the agent's ``socket.group``."""
    return pwd.getpwnam("nobody")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, member):
    settings = [f"socket.group={grp.getgrgid(member.pw_gid).gr_name}"]
    with Cluster(tmp_path_factory.mktemp("users"), 1, settings) as cluster:
        yield cluster


def exchange(port, sent, uid, gid=STRANGER):
    """What a process of that user is answered."""
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.setgroups([])
            os.setgid(gid)
            os.setuid(uid)
            bare = socket.socket()
            bare.settimeout(LIMIT)
            bare.connect(("127.0.0.1", port))
            bare.sendall(sent)
            os.write(writer, receive(bare, 4 if sent == PING else 2048))
        finally:
            os._exit(0)
    os.close(writer)
    with os.fdopen(reader, "rb") as answer:
        os.waitpid(child, 0)
        return answer.read()


def test_a_store_admits_the_agents_user_and_group_alone(cluster, member):
    with Store(cluster) as store:
        port, pong = store.ports[0], struct.pack("<I", 7)
        assert exchange(port, PING, 0) == pong
        assert exchange(port, PING, member.pw_uid) == pong
        assert exchange(port, PING, STRANGER, member.pw_gid) == pong
        assert exchange(port, PING, STRANGER) == b""
        assert b"socket.group" in exchange(port, frame(3), STRANGER)
        (finding,) = until(lambda: cluster.findings("store_refused"))
        assert f"user {STRANGER}" in finding["text"]
    with Store(cluster, "--all-users") as store:
        assert exchange(store.ports[0], PING, STRANGER) == pong


def test_a_model_with_no_key_does_too(cluster, member, tmp_path):
    def status(uid, *options, key=""):
        url = tiny.do("http", "--node", "n0", "--listen", address, *options)["url"]
        head = f"Host: localhost\r\nConnection: close\r\nAuthorization: Bearer {key}"
        asked = f"GET /v1/models HTTP/1.1\r\n{head}\r\n\r\n".encode()
        return int(exchange(urlsplit(url).port, asked, uid).split()[1])

    with Tiny(cluster) as tiny:
        tiny.start("n0")
        url = tiny.do("http", "--node", "n0", "--listen", "127.0.0.1:0")["url"]
        address = urlsplit(url).netloc
        assert [status(uid) for uid in (0, member.pw_uid, STRANGER)] == [200, 200, 403]
        assert status(STRANGER, "--all-users") == 200
        (tmp_path / "key").write_text("secret")
        assert status(STRANGER, "--api-key-file", tmp_path / "key", key="secret") == 200
        assert status(STRANGER) == 403
