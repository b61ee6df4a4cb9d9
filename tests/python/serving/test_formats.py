"""What serving prints and stores, against the golden copies."""

import shutil

import openai
import pytest
import torch

from harness import Cluster, golden, until
from serving.models import Tiny, build

# Servers of two releases must find the same digest for the same weights.
DIGEST = "236cb8021f1ac007b4dbd3cb726b3ecc"


@pytest.mark.quick
def test_stored_servers_resume_and_documents_keep_their_fields(tmp_path):
    with Cluster(tmp_path, 1) as cluster:
        tiny = Tiny(cluster)
        cluster.kill(0)
        shutil.copy(golden.FOLDER / "stored-1/serving.json", tmp_path / "n0")
        cluster.revive()
        tiny.await_spans((0, 6))
        assert tiny.servers()["n0"]["cache_total"] == 8 << 20
        (endpoint,) = until(lambda: tiny.status()["endpoints"])
        client = openai.OpenAI(base_url=endpoint["url"], api_key="sesame")
        assert [model.id for model in client.models.list()] == ["tiny"]
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="other").models.list()
        tiny.do("http", "--node", "n0", "--close")
        golden.check_documents("serving-documents.jsonl", cluster.zwerm)


def test_a_shards_digest_is_as_it_was(tmp_path):
    model = build(blocks=1)
    for weight in model.parameters():
        weight.copy_(torch.arange(weight.numel()).view_as(weight) % 7)
    with Cluster(tmp_path, 1) as cluster:
        Tiny(cluster, model=model).start("n0")
    assert [file.read_text() for file in tmp_path.glob("n0/digests/*")] == [DIGEST]
