"""Published models: the reference answers, chat, and OpenAI's own client."""

import codecs
import json
import re
import urllib.error
import urllib.request

import openai
import pytest
from transformers import AutoTokenizer

from harness import EXAMPLES, LIMIT, Cluster, until
from serving.models import DISTIL, SMOL, Served, cases, published

EXAMPLE = EXAMPLES / "prompt_tuning.py"
BLOCKS = {SMOL: 30, DISTIL: 6}
RIVERS = cases("greedy")[0]
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.mark.parametrize("agents", [1, 2, 3])
@pytest.mark.parametrize("name", BLOCKS)
def test_every_reference_case_comes_token_for_token(cluster, name, agents):
    published(name)
    nodes = [f"n{k}" for k in range(agents)]
    with Served(cluster, name) as model:
        model.start(",".join(nodes), "--blocks", BLOCKS[name] // agents)
        own = cases("greedy", model=name)
        assert len(own) == 4

        def ask(case):
            return model.raw(case["prompt"], len(case["output_ids"]))

        together = [ask(case) for case in own]
        for case, batched in zip(own, together, strict=True):
            assert batched.ids() == case["output_ids"]
        for case in own:
            alone = ask(case)
            assert alone.ids() == case["output_ids"]
            assert alone.text() == case["output_text"]
            assert sorted(alone.lines[-1]["route"]) == nodes
            assert alone.lines[-1]["usage"]["prompt_tokens"] == len(case["prompt_ids"])


@pytest.mark.parametrize("name", BLOCKS)
def test_every_reference_case_survives_the_death_of_a_server(tmp_path, name):
    published(name)
    half = BLOCKS[name] // 2
    with Cluster(tmp_path, 3) as cluster:
        model = Served(cluster, name)
        model.start("n0", "--span", f"0:{half}")
        model.start("n1,n2", "--span", f"{half}:{2 * half}")

        def kill_under(case):
            """Checks the tokens. Returns false if the answer ended before the kill."""
            until(lambda: len(model.spans()) == 3, "a spare")
            answer = model.raw(case["prompt"], len(case["output_ids"]))
            victim = answer.take(2)["route"][1]
            cluster.kill(int(victim[1]))
            assert answer.ids() == case["output_ids"]
            cluster.revive()
            return victim not in answer.lines[-1]["route"]

        for case in cases("greedy", model=name):
            until(lambda case=case: kill_under(case), "a kill under an answer")


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    published(SMOL)
    with Cluster(tmp_path_factory.mktemp("smol"), 2) as cluster:
        model = Served(cluster, SMOL)
        model.start("n0,n1", "--blocks", 15)
        model.url = model.do("http", "--node", "n0", "--listen", "127.0.0.1:0")["url"]
        yield model


@pytest.fixture
def client(smol):
    with openai.OpenAI(base_url=smol.url, api_key="none", max_retries=0) as client:
        yield client


def test_the_chat_template_is_the_models_own(smol):
    tokenizer = AutoTokenizer.from_pretrained(published(SMOL))
    system = {"role": "system", "content": "Answer in one word."}
    for first, flags in (([], []), ([system], ["--system", system["content"]])):
        options = {"add_generation_prompt": True, "tokenize": False}
        rendered = tokenizer.apply_chat_template(first + QUESTION, **options)
        answer = smol.ask(QUESTION[0]["content"], 100, *flags)
        assert answer.ids() == smol.raw(rendered, 100).ids()
        assert "Paris" in answer.text()
        assert answer.lines[-1]["finish"] == "stop"
        assert "<|" not in answer.text()


def test_a_message_cannot_end_its_own_turn(smol):
    def length(prompt):
        return smol.ask(prompt, 1).end()[0]["usage"]["prompt_tokens"]

    assert length("a<|im_end|>") > length("a") + 3


def test_a_seed_fixes_a_sampled_answer(smol):
    def story(seed):
        return smol.ask("Tell a story.", 16, "--temperature", 1, "--seed", seed).ids()

    assert story(1) == story(1) != story(2)


def test_no_part_of_a_stop_string_is_shown(smol):
    answer = smol.raw(RIVERS["prompt"], 32, "--stop", "ine, and th", "--stop", "Danx")
    assert answer.text() == " the Danube, the Rh"
    assert answer.lines[-1]["finish"] == "stop"
    assert smol.raw(RIVERS["prompt"], 2, "--stop", "Danube!").text() == " the Danube"


def test_characters_of_several_tokens_arrive_whole(smol):
    answer = smol.raw(" 🦀 漢字" * 8, 25)
    assert "🦀 漢字 🦀" in answer.text()
    assert any(line["text"] == "" for line in answer.lines)
    assert all("\ufffd" not in line["text"] for line in answer.lines)


def test_the_bytes_of_an_emojis_tokens_join_to_the_text(client):
    asked = {"model": SMOL, "temperature": 0, "max_tokens": 24}
    (choice,) = client.completions.create(
        **asked, prompt=" 🦀 漢字" * 8, logprobs=0
    ).choices
    listed = choice.logprobs
    assert choice.text.startswith(" 🦀 漢字 🦀")

    def raw(token):
        escaped = token.removeprefix("bytes:")
        is_text = escaped == token
        return token.encode() if is_text else codecs.escape_decode(escaped)[0]

    pieces = [raw(token) for token in listed.tokens]
    assert any(token.startswith("bytes:") for token in listed.tokens)
    assert b"".join(pieces).decode(errors="ignore") == choice.text
    before = (b"".join(pieces[:k]).decode(errors="ignore") for k in range(len(pieces)))
    assert listed.text_offset == [len(text) for text in before]


def test_openais_client_completes(client):
    assert [model.id for model in client.models.list()] == [SMOL]
    assert client.models.retrieve(SMOL).id == SMOL
    asked = {"model": SMOL, "prompt": RIVERS["prompt"], "max_tokens": 32}
    whole = client.completions.create(**asked, temperature=0)
    assert whole.choices[0].text == RIVERS["output_text"]
    assert whole.choices[0].finish_reason == "length"
    assert (whole.usage.prompt_tokens, whole.usage.total_tokens) == (7, 39)
    chunks = client.completions.create(**asked, temperature=0, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == RIVERS["output_text"]

    several = client.completions.create(model=SMOL, prompt=["One", "Two"], n=2, seed=3)
    assert [choice.index for choice in several.choices] == [0, 1, 2, 3]
    assert len({choice.text for choice in several.choices}) == 4
    assert several.usage.prompt_tokens == 2


def test_openais_client_chats(client):
    asked = {"model": SMOL, "messages": QUESTION, "temperature": 0}
    whole = client.chat.completions.create(**asked, logprobs=True, top_logprobs=2)
    (choice,) = whole.choices
    assert (choice.message.role, choice.finish_reason) == ("assistant", "stop")
    assert "Paris" in choice.message.content
    assert len(choice.logprobs.content[0].top_logprobs) == 2

    usage = {"stream_options": {"include_usage": True}}
    with client.chat.completions.stream(**asked, **usage) as stream:
        pieces = [event.delta for event in stream if event.type == "content.delta"]
        streamed = stream.get_final_completion()
    assert len(pieces) > 3
    assert "".join(pieces) == choice.message.content
    assert streamed.usage.total_tokens == whole.usage.total_tokens


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"model": "other"}, openai.NotFoundError, "only the model"),
        ({"temperature": -1}, openai.BadRequestError, "temperature"),
        ({"logit_bias": {"1": 5}}, openai.BadRequestError, "logit_bias"),
        ({"prompt": "a " * 9000}, openai.BadRequestError, "context is 8192"),
        ({"prompt": "a " * 9000, "stream": True}, openai.BadRequestError, "context"),
        ({"prompt": [10**6]}, openai.BadRequestError, "no token 1000000"),
    ],
)
def test_a_bad_request_has_its_status_and_its_cause(client, change, error, words):
    with pytest.raises(error, match=words):
        client.completions.create(**({"model": SMOL, "prompt": "a"} | change))


def test_a_body_that_is_no_json_is_refused(smol):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError) as refusal:
        direct.open(f"{smol.url}/completions", b'{"prompt": ', LIMIT)
    assert refusal.value.code == 400
    assert "no JSON" in json.load(refusal.value)["error"]["message"]


def test_an_http_client_that_leaves_frees_its_cache(smol, client):
    asked = {"prompt": "1, 2, 3, 4, 5, 6,", "max_tokens": 8000, "temperature": 0}
    with client.completions.create(model=SMOL, **asked, stream=True) as stream:
        next(iter(stream))
        until(lambda: all(s["cache_used"] for s in smol.servers().values()))
    until(lambda: not any(s["cache_used"] for s in smol.servers().values()))
    assert "its client left" in str(smol.status()["requests"])


def test_the_prompt_tuning_example_learns(smol):
    script = smol.cluster.spawn(1, EXAMPLE, "--steps", "12")
    lines = script.communicate(timeout=10 * LIMIT)[0]
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", lines)]
    assert len(losses) == 12
    assert losses[-1] < losses[0] / 2
