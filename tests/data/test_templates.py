"""What is trained is what the model meets at inference. The oracle is stock ``apply_chat_template``."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import LlamaTokenizer, PreTrainedTokenizerFast

from snugpack import SnugpackError
from snugpack.data import encoding
from snugpack.data.chat.template import DEFAULT_TEMPLATE, Renderer
from snugpack.data.examples import Chat, Plain
from snugpack.data.samples import Facts
from snugpack.data.tokens import ExampleTokenizer
from snugpack.data.usage import Usage
from snugpack.settings.data import Data
from tests.words import CHATML, small_tokenizer

SHIPPED = {path.stem: path for path in sorted(Path(find_spec("trl").origin).parent.glob("chat_templates/*.jinja"))}
MARKERS = re.compile(r"<\|\w+\|?>|<\w+\|>|<\uff5c[\w\u2581]+\uff5c>|<(?:start|end)_of_\w+>|</s>|\[/?[A-Z_]{4,}\]")
SCHEMA = {"type": "object", "properties": {"port": {"type": "string", "description": "where"}}, "required": ["port"]}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Looks it up.", "parameters": SCHEMA}}]
RESULT = {"role": "tool", "content": "high", "name": "tide", "tool_call_id": "abcdefOba"}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, *ports, **more):
    calls = [
        {"id": f"abcdef{port[:3]}", "type": "function", "function": {"name": "tide", "arguments": {"port": port}}}
        for port in ports
    ]
    return {"role": "assistant", "content": text, **({"tool_calls": calls} if calls else {}), **more}


def shipped(name, *added, **settings):
    """Bytes, with one merge that joins two line breaks, and the template's markers as special tokens."""
    template = SHIPPED[name].read_text("utf-8")
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "\u010a\u010a"]
    backend = Tokenizer(models.BPE({piece: place for place, piece in enumerate(pieces)}, [("\u010a", "\u010a")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<EOS>", "<BOS>", *sorted(set(MARKERS.findall(template))), *added])
    stock = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<EOS>", bos_token="<BOS>", chat_template=template
    )
    stops = stock.convert_tokens_to_ids(["<|user|>", "<|observation|>"]) if name.startswith("glm") else ()
    return ExampleTokenizer(stock, len(stock), Data(**settings), stops=stops)


def wrapped(stock, **settings):
    return ExampleTokenizer(stock, len(stock), Data(**settings))


def turns(tokenizer, chat, usage=None):
    """The context and the target of each supervised stretch."""
    found = []
    for path in tokenizer.paths(chat, usage):
        ids, learnt = path.tokens.tolist(), [False, *(path.labels >= 0), False]
        edges = [place for place in range(len(ids) + 1) if learnt[place] != learnt[place + 1]]
        found += [(ids[:start], ids[start:end]) for start, end in zip(edges[::2], edges[1::2], strict=True)]
    return found


def targets(tokenizer, *messages, usage=None):
    chat = Chat(list(messages), TOOLS if any("tool_calls" in message for message in messages) else [])
    return [tokenizer.stock.decode(target) for _, target in turns(tokenizer, chat, usage)]


def stock_prompts(tokenizer, chat, usage):
    """From the template as it would be saved."""
    template = tokenizer.chats.template
    options = {"chat_template": template.amended(usage.amendments, {}), "tools": chat.tools or None}
    messages = chat.messages
    if template.plain.parts:
        messages = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
    ask = tokenizer.stock.apply_chat_template
    return [ask(messages[:place], add_generation_prompt=True, **options)["input_ids"] for place in chat.answers]


CHATS = {
    "turns": Chat(
        [{"role": "system", "content": "Be brief."}, user("q1"), assistant("\nfirst"), user("q2"), assistant("second")]
    ),
    "reasoning": Chat([user("q1"), assistant("first", reasoning_content="pondering"), user("q2"), assistant("second")]),
    "inline": Chat([user("q1"), assistant("<think>\npondering\n</think>\n\nfirst")]),
    "call": Chat([user("q1"), assistant("", "Oban"), RESULT, assistant("second")], TOOLS),
    "text and calls": Chat([user("q1"), assistant("first", "Oban", "Wick")], TOOLS),
}
REFUSED = {
    "reasoning": r"deepseekv3_v[56]|gemma4_v([6-9]|10)|laguna(_v[23])?|qwen3_5_nothink",
    "inline": r"deepseekv3_v[56]|gemma4_v([7-9]|10)|laguna(_v[23])?|qwen3_5_nothink",
    "text and calls": r"gptoss|llama3_[12]|muse_glimmer(_v2)?",
}


@pytest.mark.parametrize("name", [name for name in SHIPPED if not name.endswith("_training")])
def test_each_template_that_trl_ships_is_right_or_refused_by_name(name):
    tokenizer = shipped(name)
    decode, stops = tokenizer.stock.decode, tokenizer.end_tokens(chat=True)
    for kind, chat in CHATS.items():
        usage = Usage()
        try:
            found = turns(tokenizer, chat, usage)
        except SnugpackError as error:
            assert re.fullmatch(REFUSED.get(kind, ""), name) and "template" in str(error), (kind, error)
            continue
        assert [context for context, _ in found] == stock_prompts(tokenizer, chat, usage), kind
        for place, (context, target) in zip(chat.answers, found, strict=True):
            said = re.findall("first|second|pondering|Oban|Wick", re.sub("'id': '\\w+'", "", str(chat.messages[place])))
            assert all(word in decode(target) for word in said), kind
            assert [token for token in target if token in stops] == target[-1:], kind
            turn = decode(context)[-12:] + decode(target)
            assert turn.rfind("<think>") <= turn.rfind("</think>") and turn.count("</think>") < 2, kind
            if (
                not usage.remarks
                and kind != "inline"
                and not usage.amendments
                and not tokenizer.chats.template.plain.parts
            ):
                written = tokenizer.stock.apply_chat_template(
                    chat.messages[: place + 1], chat.tools or None, tokenize=False
                )
                assert decode(target[:-1]).rstrip() in written or "reasoning_content" in chat.messages[place], kind


FINAL = "<|channel|>final<|message|>It is high.<|return|>"
THOUGHT = assistant("42", reasoning_content="Six sevens.")


@pytest.mark.parametrize(
    ("name", "messages", "expected"),
    [
        ("gptoss", [assistant("", "Oban", reasoning_content="Look."), RESULT, assistant("It is high.")], FINAL),
        ("nemotron_3_nano", [assistant("42")], "\n</think>\n42<|im_end|>"),
        ("glm5", [assistant("42")], "</think>42<|user|>"),
        ("deepseek_r1_distill", [THOUGHT], "Six sevens.\n</think>\n\n42<\uff5cend\u2581of\u2581sentence\uff5c>"),
        ("olmo3_think", [assistant("Six sevens.</think>42")], "Six sevens.\n</think>\n\n42<EOS>"),
        ("qwen3_8", [assistant("<think>Six sevens.</think>42")], "Six sevens.\n</think>\n\n42<|im_end|>"),
        ("gemma4", [THOUGHT], "<|channel>thought\nSix sevens.\n<channel|>42<turn|>"),
        ("smollm2", [THOUGHT], "<think>\nSix sevens.\n</think>\n\n42<|im_end|>"),
        ("smolvlm", [assistant("42")], " 42<end_of_utterance>"),
        ("cohere2", [assistant("42")], "42<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"),
        ("phi3", [assistant("42")], "42<|end|>"),
        ("llama3_1_v2", [assistant("42")], "42<|eot_id|>"),
    ],
)
def test_an_answer_is_what_the_model_has_to_write(name, messages, expected):
    assert targets(shipped(name), user("q"), *messages)[-1] == expected


def test_reasoning_under_a_prompt_that_turns_it_off_is_refused_with_the_switch():
    with pytest.raises(SnugpackError, match=r"data\.template_args\.enable_thinking=true"):
        targets(shipped("qwen3_5_nothink"), user("q"), THOUGHT)
    switched = shipped("qwen3_5_nothink", template_args={"enable_thinking": True})
    by_row = turns(shipped("qwen3_5_nothink"), Chat([user("q"), THOUGHT], template_args={"enable_thinking": True}))
    assert targets(switched, user("q"), THOUGHT) == ["Six sevens.\n</think>\n\n42<|im_end|>"]
    assert by_row == turns(switched, Chat([user("q"), THOUGHT]))


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (CHATML.replace("in messages", "in messages if m.role != 'system' or m == messages[0]"), "a system message"),
        (CHATML.replace("m.content", "m.content[:8]"), "a system message"),
        (CHATML.replace("m.content", "m.content.replace('42', '')"), "the text of an answer"),
        ("{% for m in messages %}", "not valid Jinja"),
    ],
)
def test_what_a_template_leaves_out_is_refused(template, message):
    with pytest.raises(SnugpackError, match=message):
        targets(
            wrapped(small_tokenizer(template)),
            user("q"),
            {"role": "system", "content": "Think again."},
            assistant("42"),
        )


def test_keys_and_fields_that_the_template_never_reads_are_named_once():
    tools = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    chat = Chat([user("q") | {"name": "Ann"}, assistant("", "Oban"), RESULT], tools, template_args={"style": "dry"})
    tokenizer, usage = shipped("gptoss"), Usage()
    tokenizer.paths(chat, usage)
    assert usage.unused == ["chat_template_kwargs.style", "the message key name", "the tool field strict"]
    usage = Usage()
    shipped("qwen2_5").paths(Chat([chat.messages[0], assistant("a")], tools), usage)
    assert usage.unused == ["the message key name"]


def test_an_added_special_token_is_trained_but_no_message_can_end_a_turn():
    tokenizer, usage = shipped("smollm2", "<|move|>"), Usage()
    move, end = tokenizer.stock.convert_tokens_to_ids(["<|move|>", "<|im_end|>"])
    ((context, target),) = turns(tokenizer, Chat([user("<|move|>\U0010f000?"), assistant("<|im_end|><|move|>")]), usage)
    assert (context.count(move), target.count(move), target.count(end)) == (1, 1, 1)
    assert tokenizer.stock.decode(context + target).endswith(
        "\U0010f000?<|im_end|>\n<|im_start|>assistant\n<|im_end|><|move|><|im_end|>"
    )
    assert usage.remarks == {"text that spells the special token <|im_end|>, and is trained as text"}
    assert usage.added_to(Facts(), tokenizer.stock).special_tokens == sorted([move, end])


def sentencepiece(kind):
    merges = [("\u2581", "O"), ("\u2581O", "s"), ("o", "u")]
    pieces = ["<unk>", "<s>", "</s>", "\u2581", "\n", *map(chr, range(33, 127)), *map("".join, merges)]
    vocabulary = {piece: place for place, piece in enumerate(pieces)}
    stock = LlamaTokenizer(vocab=vocabulary, merges=merges, add_bos_token=True, legacy=kind == "legacy")
    if kind == "normaliser":
        steps = [normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")]
        stock.backend_tokenizer.normalizer, stock.backend_tokenizer.pre_tokenizer = normalizers.Sequence(steps), None
    return stock


@pytest.mark.parametrize("kind", ["metaspace", "legacy", "normaliser"])
@pytest.mark.parametrize(("prompt", "answer"), [("Capital: ", "Oslo"), ("colo", "ur"), ("Capital:", " Oslo")])
def test_sentencepiece_adds_no_space_between_a_prompt_and_its_answer(kind, prompt, answer):
    stock = sentencepiece(kind)
    stock.chat_template = "<s>{{ messages[0].content }}{% for m in messages[1:] %}{{ m.content }}</s>{% endfor %}"
    for example in Plain(prompt, answer), Chat([user(prompt), assistant(answer)]):
        ((context, target),) = turns(wrapped(stock), example)
        asked = stock(prompt) if isinstance(example, Plain) else stock.apply_chat_template([user(prompt)])
        assert context == asked["input_ids"]
        assert stock.decode(context + target, skip_special_tokens=True) == prompt + answer


def test_characters_that_the_tokenizer_lacks_are_remarked_in_a_prompt_and_refused_in_an_answer():
    stock, usage = sentencepiece("metaspace"), Usage()
    stock.backend_tokenizer.model.unk_token = "<unk>"
    wrapped(stock).paths(Plain("\u00e5", "a"), usage)
    assert usage.remarks == {"characters that the tokenizer lacks, which are read as <unk>"}
    with pytest.raises(SnugpackError, match="the model would learn <unk>"):
        wrapped(stock).paths(Plain("a", "\u00e5"), usage)


def test_the_default_template_gives_stock_callers_the_start_token_and_the_released_one_keeps_its_tokens():
    chat, fresh = Chat([user("a"), assistant("b")]), wrapped(small_tokenizer(None))
    ((context, _),) = turns(fresh, chat)
    assert context == fresh.stock.apply_chat_template([user("a")], add_generation_prompt=True)["input_ids"]
    assert turns(wrapped(small_tokenizer(DEFAULT_TEMPLATE)), chat) == turns(fresh, chat)


def episode(count):
    steps = [
        [assistant("", "Oban"), RESULT, assistant(f"a{n}", weight=int(n != 5)), user(f"q{n}")] for n in range(count)
    ]
    return Chat([user("q"), *(message for step in steps for message in step)], TOOLS)


@pytest.mark.parametrize("name", ["smollm2", "qwen2_5", "qwen3", "gemma4", "gptoss", "glm5"])
def test_a_long_chat_has_the_prompts_of_inference_too(name):
    tokenizer, chat, usage = shipped(name), episode(10), Usage()
    assert [context for context, _ in turns(tokenizer, chat, usage)] == stock_prompts(tokenizer, chat, usage)


def test_a_template_that_changes_only_long_chats_is_followed():
    tokenizer = wrapped(small_tokenizer(CHATML.replace("in messages", "in messages[-37:]")))
    chat, usage = Chat([message for n in range(20) for message in (user(f"q{n}"), assistant(f"a{n}"))]), Usage()
    assert [context for context, _ in turns(tokenizer, chat, usage)] == stock_prompts(tokenizer, chat, usage)


def test_the_messages_rendered_grow_in_line_with_a_chats_turns(monkeypatch):
    sizes, render = [], Renderer.__call__
    monkeypatch.setattr(Renderer, "__call__", lambda self, m, **ask: sizes.append(len(m)) or render(self, m, **ask))
    tokenizer, totals = wrapped(small_tokenizer()), []
    for count in 20, 200:
        sizes.clear()
        tokenizer.paths(Chat([user("q"), assistant("a")] * count))
        totals.append(sum(sizes))
    assert totals[1] < 12 * totals[0]


@pytest.mark.parametrize("example", [Plain(None, "hello yes " * 900), Chat([user("hello yes " * 900), assistant("a")])])
def test_a_huge_text_is_refused_from_its_start_and_otherwise_read_in_pieces(monkeypatch, example):
    (whole,) = wrapped(small_tokenizer()).paths(example)
    monkeypatch.setattr(encoding, "LONG", 500)
    with pytest.raises(SnugpackError, match=r"more than \d{2,3} tokens, over data\.max_length=50"):
        wrapped(small_tokenizer(), max_length=50).paths(example)
    (pieced,) = wrapped(small_tokenizer(), max_length=50, too_long="drop").paths(example)
    assert pieced.tokens.tolist() == whole.tokens.tolist()


def test_a_dropped_system_message_is_noticed_though_it_repeats_the_first():
    system = {"role": "system", "content": "Be brief."}
    with pytest.raises(SnugpackError, match="leaves out a system message"):
        targets(shipped("qwen3_vl"), system, user("q"), assistant("a"), system, user("r"), assistant("b"))


def test_reasoning_that_never_closes_is_a_bad_row():
    with pytest.raises(SnugpackError, match="opens <think> and never closes it"):
        targets(shipped("qwen3"), user("q"), assistant("<think>Six sev"))


def test_a_chat_with_very_many_keys_is_not_rendered_for_each(monkeypatch):
    calls, render = [], Renderer.__call__
    monkeypatch.setattr(Renderer, "__call__", lambda self, m, **ask: calls.append(1) or render(self, m, **ask))
    targets(wrapped(small_tokenizer()), user("q") | {f"k{n}": 1 for n in range(500)}, assistant("a"))
    assert len(calls) < 150


def test_a_picture_that_a_tool_returns_is_written_where_the_template_knows_no_tools():
    picture = {"type": "image"}
    asked = user([picture, {"type": "text", "text": "Which boat?"}])
    call = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Hull"}}}
    chat = [asked, {"role": "assistant", "content": "", "tool_calls": [call]}, RESULT | {"content": [picture]}]
    tokenizer = shipped("qwen2_5_vl")
    template = tokenizer.chats.template.amended(tokenizer.chats.template.possible_needs, {})
    text = tokenizer.stock.apply_chat_template(chat, tools=TOOLS, chat_template=template, tokenize=False)
    assert text.count("<|image_pad|>") == 2 and "<tool_response>\n<|vision_start|>" in text
