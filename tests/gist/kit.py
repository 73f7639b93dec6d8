"""Tiny tokenizers, models and cases, and the method's table of who sees what, written out as a dense mask."""

import json
import re

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from snugpack.gist.data.documentation import Documentation, Slot, write_answer
from snugpack.gist.data.records import read_record
from snugpack.gist.formatter import Formatter
from snugpack.gist.scheme import add_scheme
from snugpack.settings.gist import Gist

MODES = ["off", "gist", "slots", "hd", "blind"]

TABLE = Documentation(
    "Book a table",
    (
        Slot("s1", 'Time, as in "noon"'),
        Slot("s3", "Seats", (("s3.0", "4"), ("s3.1", "1"), ("s3.2", "2"))),
        Slot("s13", "Price", (("s13.0", "cheap"), ("s13.1", "dear"))),
    ),
)
SHIRT = Documentation("Order a shirt", (Slot("s0", "Size", (("s0.0", "small"), ("s0.1", "large"))), Slot("s2", "Name")))
CALLS = [
    (TABLE, "USER: A table for two", {"s3": "s3.2"}),
    (
        TABLE,
        "USER: A table for two SYSTEM: When? USER: Noon, cheap",
        {"s1": 'a "s3": "b', "s13": "s13.0", "s3": "s3.2"},
    ),
    (SHIRT, "USER: A large one for José", {"s2": "José", "s0": "s0.1"}),
    (TABLE, "USER: Any price", {"s13": "dontcare"}),
]
RECORDS = [
    {"uid": f"1:{n}", "instruction": doc.as_json("A shop"), "input": said, "output": write_answer(call)}
    for n, (doc, said, call) in enumerate(CALLS)
]
CASES = [read_record(record, f"row {n}", n) for n, record in enumerate(RECORDS, 1)]


def make_tokenizer(style="bytes"):
    """Byte-level as GPT-2 and SmolLM2, or with SentencePiece's leading space and byte fallback as LLaMA."""
    corpus = [text for case in CASES for text in (case.tool.documentation.as_line(), case.dialogue, case.answer)] * 2
    specials = ["<s>", "</s>"]
    if style == "bytes":
        inner = Tokenizer(models.BPE())
        inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(special_tokens=specials, initial_alphabet=alphabet, show_progress=False)
        inner.train_from_iterator(corpus, trainer)
    else:
        inner = Tokenizer(models.BPE())
        inner.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Metaspace(), pre_tokenizers.Digits(True)])
        trainer = trainers.BpeTrainer(special_tokens=specials, show_progress=False)
        inner.train_from_iterator([text.replace("é", "") for text in corpus], trainer)
        learned = json.loads(inner.to_str())["model"]
        vocabulary = learned["vocab"] | {f"<0x{n:02X}>": len(learned["vocab"]) + n for n in range(256)}
        inner.model = models.BPE(vocabulary, [tuple(pair) for pair in learned["merges"]], byte_fallback=True)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        inner.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="</s>")


def make_formatter(mode, style="bytes", k=None):
    tokenizer = make_tokenizer(style)
    return Formatter(tokenizer, add_scheme(tokenizer, Gist(mode=mode, k=k)))


def make_model(vocabulary, kind="llama", seed=0, **changes):
    """Weights are large, so that a token seen or hidden by mistake moves the logits far."""
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    more = {"num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 512, "initializer_range": 0.2}
    ids = {"vocab_size": vocabulary, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes | more | ids | changes)).eval()


def path_of(formatter, case):
    (prefix,) = formatter.prefixes([case.tool.documentation])
    return formatter.path(prefix, formatter.dialogues([case.dialogue])[0], formatter.answers([case.answer])[0])


def table_mask(formatter, documentation, tokens, first_written):
    """[query, key], from the token ids and the decoded text alone."""
    tokens, scheme = list(tokens), formatter.scheme
    sees = torch.ones(len(tokens), len(tokens), dtype=torch.bool).tril()
    if scheme.mode == "off":
        return sees
    slot_gists = [n for n, token in enumerate(tokens[:first_written]) if token == scheme.slot_gist]
    value_gists = iter(n for n, token in enumerate(tokens) if token == scheme.value_gist)
    owned = {s.id: [next(value_gists) for _ in s.values] for s in documentation.slots} if scheme.mode == "hd" else {}
    last = slot_gists[-1]
    for query in range(last + 1, len(tokens)):
        sees[query, : last + 1] = False
        sees[query, slot_gists] = scheme.mode != "blind"
        so_far = formatter.tokenizer.decode(tokens[first_written : query + 1])
        for slot, gists in owned.items():
            sees[query, gists] = bool(re.search(rf'"{slot}": "(?:[^"\\]|\\.)*\\?\Z', so_far))
    return sees


def masked_logits(model, tokens, sees):
    """The stock model on one whole sample."""
    mask = torch.zeros(sees.shape).masked_fill(~sees, torch.finfo(torch.float32).min)[None, None]
    tokens = torch.as_tensor(tokens)[None]
    positions = torch.arange(tokens.shape[1])[None]
    return model(input_ids=tokens, position_ids=positions, attention_mask=mask, use_cache=False).logits[0]
