"""Every field of a request, as OpenAI's client and other servers' clients send them."""

import json
import typing

import openai
import pytest
import torch
from openai.types import completion_create_params as text_params
from openai.types.chat import ChatCompletionMessageParam
from openai.types.chat import completion_create_params as chat_params
from tokenizers import Tokenizer, decoders, models, normalizers, processors

from serving.models import Tiny, amend, build, spell, unspell

TEMPLATE = (
    "{% for m in messages %}"
    "{{ {'system': 'w1', 'user': 'w2', 'assistant': 'w3'}[m.role] }} "
    "{{ m.name or '' }} {{ m.content }} "
    "{% endfor %}{% if enable_thinking is false %}w9 {% endif %}w3"
)
# What the template makes of the one message.
MESSAGES, PROMPT = [{"role": "user", "content": "w40 w41"}], [2, 40, 41, 3]
LENGTH = 40
TOOL = {"name": "f", "parameters": {}}
CALL = {"name": "f", "arguments": "{}"}

HARMLESS = {
    "metadata": {"a": "b"},
    "parallel_tool_calls": False,
    "prediction": {"type": "content", "content": "w1"},
    "prompt_cache_key": "k",
    "prompt_cache_options": {"mode": "explicit"},
    "prompt_cache_retention": "24h",
    "safety_identifier": "ada",
    "service_tier": "flex",
    "user": "ada",
}
# A value that is refused, and one that asks for nothing.
REFUSED = {
    "audio": ({"format": "wav", "voice": "ash"}, None),
    "best_of": (2, 1),
    "echo": (True, False),
    "function_call": ({"name": "f"}, "none"),
    "functions": ([TOOL], []),
    "logit_bias": ({"1": 5}, {}),
    "modalities": (["audio"], ["text"]),
    "moderation": ({"model": "m"}, None),
    "reasoning_effort": ("low", None),
    "response_format": ({"type": "json_object"}, {"type": "text"}),
    "store": (True, False),
    "suffix": ("w1", ""),
    "tool_choice": ("required", "auto"),
    "tools": ([{"type": "function", "function": TOOL}], []),
    "verbosity": ("low", "medium"),
    "web_search_options": ({}, None),
    # Of other servers, and a misspelling.
    "guided_json": ({}, None),
    "skip_special_tokens": (False, True),
    "temprature": (0, None),
}


class Asker:
    """Asks one of the two routes for a greedy answer to ``PROMPT``."""

    def __init__(self, tiny, client, is_chat):
        self.tiny, self.client, self.is_chat = tiny, client, is_chat

    def create(self, stream=False, **fields):
        asked = {"model": self.tiny.name, "max_tokens": LENGTH, "temperature": 0}
        asked |= {"stream": stream, "extra_body": {"ignore_eos": True} | fields}
        if self.is_chat:
            return self.client.chat.completions.create(**asked, messages=MESSAGES)
        return self.client.completions.create(**asked, prompt=spell(PROMPT))

    def all(self, **fields):
        choices = self.create(**fields).choices
        return [unspell(c.message.content if self.is_chat else c.text) for c in choices]

    def __call__(self, **fields):
        return self.all(**fields)[0]

    def refusal(self, **fields):
        with pytest.raises(openai.BadRequestError) as refusal:
            self.create(**fields)
        return refusal.value.body["message"]

    def logits(self, ids):
        return self.tiny.model(torch.tensor([ids])).logits[0, -1]

    def greedy(self, prompt=PROMPT, adjust=lambda logits, answer: logits):
        answer = []
        for _ in range(LENGTH):
            answer.append(int(adjust(self.logits(prompt + answer), answer).argmax()))
        return answer

    def generate(self, **options):
        made = self.tiny.model.generate(
            torch.tensor([PROMPT]), max_new_tokens=LENGTH, **options
        )
        return made[0, len(PROMPT) :].tolist()


@pytest.fixture(scope="module")
def endpoint(shared_cluster):
    """The model's end token is the fourth of its greedy answer."""
    with Tiny(shared_cluster, "fields", build(blocks=1)) as tiny:
        tiny.plain = Asker(tiny, None, False).greedy()
        tiny.end = tiny.plain[3]
        assert tiny.plain.index(tiny.end) == 3
        (tiny.folder / "chat_template.jinja").write_text(TEMPLATE)
        amend(tiny.folder / "config.json", {"eos_token_id": tiny.end})
        tiny.start("n0")
        with tiny.client() as client:
            yield tiny, client


@pytest.fixture(params=["chat", "text"])
def ask(endpoint, request):
    return Asker(*endpoint, request.param == "chat")


@pytest.fixture
def chat(endpoint):
    return Asker(*endpoint, True)


def check_model(ask):
    with pytest.raises(openai.NotFoundError):
        ask(model="other")


def check_prompt(ask):
    assert ask.all(prompt=[[7], "w8"]) == [ask.greedy([7]), ask.greedy([8])]


def check_messages(ask):
    roles = ["developer", "user", "assistant", "system"]
    messages = [{"role": role, "content": "w50"} for role in roles]
    assert ask(messages=messages) == ask.greedy([1, 50, 2, 50, 3, 50, 1, 50, 3])


def check_max_tokens(ask):
    assert ask(max_tokens=3) == ask.tiny.plain[:3]


def check_max_completion_tokens(ask):
    assert ask(max_completion_tokens=2) == ask.tiny.plain[:2]


def check_n(ask):
    assert ask.all(n=3) == [ask.tiny.plain] * 3


def check_seed(ask):
    assert ask(temperature=1, seed=-1) == ask(temperature=1, seed=-1)
    assert ask(temperature=1, seed=-1) != ask(temperature=1, seed=2**64 - 2)


def check_temperature(ask):
    assert ask(temperature=1e-4, seed=1) == ask.tiny.plain != ask(temperature=1, seed=1)


def first_tokens(ask, **fields):
    asked = {"temperature": 1, "max_tokens": 1, "n": 16} | fields
    return {ids[0] for k in range(4) for ids in ask.all(**asked, seed=16 * k)}


def likeliest(ask):
    """The three likeliest first tokens, and the probabilities of four."""
    chances, ids = ask.logits(PROMPT).softmax(0).topk(4)
    return set(ids[:3].tolist()), chances.tolist()


def check_top_k(ask):
    assert first_tokens(ask, top_k=3) == likeliest(ask)[0]
    assert first_tokens(ask, top_k=-1) - likeliest(ask)[0]


def check_top_p(ask):
    ids, (a, b, c, _) = likeliest(ask)
    assert first_tokens(ask, top_p=a + b + c / 2) == ids


def check_min_p(ask):
    ids, (a, _, c, d) = likeliest(ask)
    assert first_tokens(ask, min_p=(c + d) / 2 / a) == ids


def counts(logits, answer):
    return torch.tensor(answer, dtype=int).bincount(minlength=len(logits))


def check_presence_penalty(ask):
    expected = ask.greedy(adjust=lambda x, answer: x - 0.5 * counts(x, answer).sign())
    assert ask(presence_penalty=0.5) == expected != ask.tiny.plain


def check_frequency_penalty(ask):
    expected = ask.greedy(adjust=lambda x, answer: x - 0.5 * counts(x, answer))
    assert ask(frequency_penalty=0.5) == expected != ask.tiny.plain


def check_repetition_penalty(ask):
    expected = ask.generate(repetition_penalty=1.5)
    assert ask(repetition_penalty=1.5) == expected != ask.tiny.plain


def check_stop(ask):
    plain = ask.tiny.plain
    assert ask(stop=spell(plain[1:3])) == ask(stop=[spell(plain[1:3])]) == plain[:1]


def check_stop_token_ids(ask):
    assert ask(stop_token_ids=[ask.tiny.plain[2]]) == ask.tiny.plain[:2]
    assert "no token 96" in ask.refusal(stop_token_ids=[96])


def check_ignore_eos(ask):
    assert ask(ignore_eos=False) == ask.tiny.plain[:3]


def check_min_tokens(ask):
    end, plain = ask.tiny.end, ask.tiny.plain
    assert ask(ignore_eos=False, min_tokens=3) == plain[:3]
    expected = [k for k in ask.generate(eos_token_id=end, min_new_tokens=4) if k != end]
    assert ask(ignore_eos=False, min_tokens=4) == expected
    assert ask(stop=spell(plain[1:3]), min_tokens=4)[:4] == plain[:4]


def listed_logprobs(ask, top):
    """Those of the first token's likeliest alternatives, and the model's own."""
    if ask.is_chat:
        listed = ask.create(logprobs=True, top_logprobs=top).choices[0].logprobs
        found = [entry.logprob for entry in listed.content[0].top_logprobs]
    else:
        found = ask.create(logprobs=top).choices[0].logprobs.top_logprobs[0].values()
    expected = ask.logits(PROMPT).log_softmax(0).topk(top).values.tolist()
    return sorted(found, reverse=True), pytest.approx(expected, abs=1e-4)


def check_logprobs(ask):
    assert ask.create().choices[0].logprobs is None
    found, expected = listed_logprobs(ask, 2)
    assert found == expected


def check_top_logprobs(ask):
    found, expected = listed_logprobs(ask, 20)
    assert found == expected
    assert "top_logprobs needs logprobs" in ask.refusal(top_logprobs=2)


def check_stream(ask):
    choices = [chunk.choices[0] for chunk in ask.create(stream=True)]
    text = "".join(c.delta.content if ask.is_chat else c.text for c in choices)
    assert (unspell(text), choices[-1].finish_reason) == (ask.tiny.plain, "length")


def check_stream_options(ask):
    options = {"include_usage": True, "include_obfuscation": False}
    assert (
        options.keys()
        == openai.types.chat.ChatCompletionStreamOptionsParam.__annotations__.keys()
    )
    *_, last = ask.create(stream=True, stream_options=options)
    assert last.usage.total_tokens == len(PROMPT) + LENGTH
    assert "stream_options.other is not" in ask.refusal(stream_options={"other": 1})


def check_chat_template_kwargs(ask):
    found = ask(chat_template_kwargs={"enable_thinking": False})
    assert found == ask.greedy([2, 40, 41, 9, 3]) != ask.tiny.plain
    for name in ("enable_thinkin", "messages"):
        message = ask.refusal(chat_template_kwargs={name: False})
        assert f"chat_template_kwargs.{name} is no option" in message


CHECKS = {name[6:]: f for name, f in dict(globals()).items() if name[:6] == "check_"}
EXTRA = ["top_k", "min_p", "repetition_penalty", "ignore_eos", "min_tokens"]
EXTRA += ["stop_token_ids", "guided_json", "skip_special_tokens", "temprature"]
FIELDS = {
    "text": [*text_params.CompletionCreateParamsStreaming.__annotations__, *EXTRA],
    "chat": [
        *chat_params.CompletionCreateParamsStreaming.__annotations__,
        *EXTRA,
        "chat_template_kwargs",
    ],
}


@pytest.mark.quick
@pytest.mark.parametrize(
    ("ask", "field"),
    [(route, field) for route, fields in FIELDS.items() for field in fields],
    indirect=["ask"],
)
def test_each_field_is_honoured_harmless_or_refused(ask, field):
    if field in HARMLESS:
        assert ask(**{field: HARMLESS[field]}) == ask.tiny.plain
    elif field in REFUSED:
        asking, neutral = REFUSED[field]
        assert ask.refusal(**{field: asking}) == f"{field} is not supported"
        assert ask(**{field: neutral}) == ask.tiny.plain
    else:
        CHECKS[field](ask)


def test_each_field_of_a_message_is_honoured_or_refused(chat):
    refused = {
        "audio": {"id": "a"},
        "function_call": CALL,
        "refusal": "no",
        "tool_call_id": "c",
        "tool_calls": [{"id": "c", "type": "function", "function": CALL}],
    }
    kinds = typing.get_args(ChatCompletionMessageParam)
    fields = {field for kind in kinds for field in kind.__annotations__}
    assert fields == {"role", "content", "name", *refused}
    for field, value in refused.items():
        message = chat.refusal(
            messages=[*MESSAGES, {"role": "assistant", field: value}]
        )
        assert message == f"messages[1].{field} is not supported"
    for role in ("tool", "function"):
        message = chat.refusal(messages=[{"role": role, "content": "w1"}])
        assert message == f'messages[0].role "{role}" is not supported'
    image = {"type": "image_url", "image_url": {"url": "data:,"}, "text": "w1"}
    assert "image_url" in chat.refusal(messages=[{"role": "user", "content": [image]}])

    parts = [{"type": "text", "text": text} for text in ("w40", " w41")]
    named = {"role": "user", "name": "w60", "content": parts}
    assert chat(messages=[named]) == chat.greedy([2, 60, 40, 41, 3])
    # The client's own form of an answer can be sent back as it is.
    reply = chat.create(max_tokens=1).choices[0].message.model_dump()
    expected = chat.greedy([*PROMPT, chat.tiny.plain[0], 3])
    assert chat(messages=[*MESSAGES, reply]) == expected


@pytest.mark.parametrize(
    ("field", "most", "beyond"),
    [
        ("n", 16, 17),
        ("min_p", 1, 1.01),
        ("top_k", -1, -2),
        ("repetition_penalty", 100, 101),
        ("repetition_penalty", 0.01, 0),
        ("min_tokens", LENGTH, LENGTH + 1),
        ("stop_token_ids", [1] * 256, [1] * 257),
        ("stop", ["x" * 256] * 16, ["x"] * 17),
        ("chat_template_kwargs", *({"enable_thinking": "x" * k} for k in (4074, 4075))),
    ],
)
def test_a_field_is_taken_up_to_its_limit(chat, field, most, beyond):
    assert chat.create(**{field: most}).choices
    assert field in chat.refusal(**{field: beyond})


def test_openais_stream_helper_takes_several_choices(chat):
    asked = {"model": chat.tiny.name, "messages": MESSAGES, "n": 3, "max_tokens": 5}
    for seed in range(20):
        with chat.client.chat.completions.stream(**asked, seed=seed) as stream:
            streamed = stream.until_done().current_completion_snapshot.choices
        whole = chat.client.chat.completions.create(**asked, seed=seed).choices
        assert [(c.index, c.message.role, c.message.content) for c in streamed] == [
            (c.index, "assistant", c.message.content) for c in whole
        ]


def test_generate_says_when_an_answer_is_cut_off(shared_cluster):
    with Tiny(shared_cluster, "endless", build(blocks=1)) as tiny:
        tiny.start("n0")
        printed = shared_cluster.text("generate", tiny.name, "--prompt", "w1")
        assert "cut off after 1024 tokens" in printed

        def ids(*flags):
            return tiny.raw(spell(PROMPT), LENGTH, *flags).ids()

        own = Asker(tiny, None, False)
        assert ids("--repetition-penalty", 1.5) == own.generate(repetition_penalty=1.5)
        assert ids("--temperature", 1, "--min-p", 1) == own.greedy()


CRAB = [f"<0x{byte:02X}>" for byte in "🦀".encode()]
PIECES = ["<unk>", "<s>", "</s>", "▁", "a", "▁Hello", "▁world", *CRAB, "▁ok"]


@pytest.fixture(scope="module")
def sentencepiece(shared_cluster):
    """After ``a``, the model says the pieces that follow it in ``PIECES``, and ends."""
    model = build(blocks=1, vocab_size=len(PIECES), eos_token_id=2)
    block, embeddings = model.model.layers[0], model.model.embed_tokens.weight
    block.self_attn.o_proj.weight.zero_()
    block.mlp.down_proj.weight.zero_()
    model.lm_head.weight.zero_()
    model.lm_head.weight[[*range(5, len(PIECES)), 2]] = embeddings[4:]

    vocabulary = {piece: k for k, piece in enumerate(PIECES)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.add_special_tokens(PIECES[:3])
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", None, [("<s>", 1)]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    with Tiny(shared_cluster, "pieces", model) as tiny:
        tokenizer.save(str(tiny.folder / "tokenizer.json"))
        (tiny.folder / "chat_template.jinja").write_text("{{ bos_token }}a")
        (tiny.folder / "special_tokens_map.json").write_text(
            json.dumps({"bos_token": "<s>"})
        )
        tiny.start("n0")
        with tiny.client() as client:
            yield client


def test_a_prompt_has_one_bos_token(sentencepiece):
    def length(prompt):
        made = sentencepiece.completions.create(model="pieces", prompt=prompt)
        return made.usage.prompt_tokens

    assert [length(p) for p in ("a", "<s>a", "<s><s>a", "a<s>")] == [2, 2, 3, 3]
    made = sentencepiece.chat.completions.create(model="pieces", messages=MESSAGES)
    assert made.usage.prompt_tokens == 2


def test_the_bytes_of_sentencepiece_tokens_join_to_the_text(sentencepiece):
    asked = {"model": "pieces", "temperature": 0}
    (choice,) = sentencepiece.chat.completions.create(
        **asked, messages=MESSAGES, logprobs=True
    ).choices
    listed = [bytes(entry.bytes) for entry in choice.logprobs.content]
    assert choice.message.content == "Hello world🦀 ok"
    assert listed == [
        b"Hello",
        b" world",
        b"\xf0",
        b"\x9f",
        b"\xa6",
        b"\x80",
        b" ok",
        b"",
    ]

    asked |= {"prompt": "a", "logprobs": 1}
    (choice,) = sentencepiece.completions.create(**asked).choices
    assert choice.text == " Hello world🦀 ok"
    assert choice.logprobs.tokens[:3] == [" Hello", " world", "bytes:\\xf0"]
    assert choice.logprobs.text_offset == [0, 6, 12, 12, 12, 12, 13, 16]
    chunks = sentencepiece.completions.create(**asked, stream=True)
    streamed = [chunk.choices[0].logprobs.text_offset[0] for chunk in chunks]
    assert streamed == choice.logprobs.text_offset
