"""What the commands that change things print with --json, against the golden copies."""

import os

import numpy as np

from averaging.steps import start
from data.blocks import save, texts
from harness import golden, until
from serving.models import Tiny
from stores.clients import Store


def test_documents_keep_their_fields(own_cluster):
    cluster, data = own_cluster, own_cluster.folder / "data"
    Tiny(cluster).start("n0,n1")
    Store(cluster)
    save(data / "in.jsonl", texts(50))
    start(cluster.attach([[np.zeros(1)]]))
    [step] = until(cluster.steps)
    invitation = cluster.zwerm("cluster", "invite", "--role", "viewer")
    job = cluster.zwerm("data", "convert", "in.jsonl", "b", "--node", "n0", "--detach")
    os.mkfifo(data / "pipe")
    waiting = cluster.zwerm("data", "convert", "pipe", "c", "--node", "n1", "--detach")
    names = {"step": step["id"], "token": invitation["token"], "folder": cluster.folder}
    names |= {"job": job["job"], "long": waiting["job"]}

    def run(*words):
        words = [word.format(**names) for word in words]
        if words[:2] == ["train", "list"]:
            until(lambda: cluster.zwerm(*words)["runs"])
        if words[:2] == ["node", "forget"]:
            cluster.kill(3)
            until(lambda: cluster.findings("node_down"))
        return cluster.zwerm(*words)

    golden.check_documents("operation-documents.jsonl", run)
