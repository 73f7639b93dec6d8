import json
import random

import numpy as np
import pytest
import torch

from snugpack.gist.data.documentation import Documentation, Slot
from snugpack.gist.window import NamedWindow, Window
from tests.gist.kit import CASES, MODES, TABLE, make_formatter, make_model, masked_logits, path_of, table_mask


def mask_of(path):
    sees = torch.ones(len(path), len(path), dtype=torch.bool).tril()
    for view, end in zip(path.views, [*(v.start for v in path.views[1:]), len(path)], strict=False):
        sees[view.start : end, view.hidden] = False
    return sees


@pytest.mark.parametrize("style", ["bytes", "sentencepiece"])
@pytest.mark.parametrize("mode", MODES)
def test_each_token_sees_what_the_table_says(mode, style):
    formatter = make_formatter(mode, style)
    for case in CASES:
        (prefix,) = formatter.prefixes([case.tool.documentation])
        rewrite = formatter.path(prefix, *formatter.rewrites([case.tool.documentation])[0])
        for path in path_of(formatter, case), rewrite:
            assert torch.equal(
                mask_of(path), table_mask(formatter, case.tool.documentation, path.tokens, path.at[0] + 1)
            )


@pytest.mark.parametrize(
    ("mode", "k", "expected"),
    [
        ("off", None, '"s0": "Size { s0.0: small, s0.1: large }", "s2": "Name"'),
        ("gist", None, '"s0": "Size { s0.0: small, s0.1: large }", "s2": "Name"SS'),
        ("blind", 3, '"s0": "Size { s0.0: small, s0.1: large }", "s2": "Name"SSS'),
        ("slots", None, '"s0": "Size { s0.0: small, s0.1: large }"S, "s2": "Name"S'),
        ("hd", None, '"s0": "Size { s0.0: smallV, s0.1: largeV }"S, "s2": "Name"S'),
    ],
)
def test_gists_stand_where_the_mode_puts_them(mode, k, expected):
    formatter = make_formatter(mode, k=k)
    path = path_of(formatter, CASES[2])
    text = formatter.tokenizer.decode(path.tokens).replace("<|slot_gist|>", "S").replace("<|value_gist|>", "V")
    answer = '{ "s2": "José", "s0": "s0.1" }</s>'
    assert text == f"<s>Order a shirt. {expected}\nUSER: A large one for José\n{answer}"
    assert formatter.tokenizer.decode(path.targets) == answer
    assert np.array_equal(path.tokens[path.at + 1], path.targets)


@pytest.mark.parametrize("style", ["bytes", "sentencepiece"])
def test_the_window_opens_on_the_quote_and_closes_on_the_next(style):
    formatter = make_formatter("hd", style)
    window = Window(["s1", "s3"])
    tokens = formatter.encode(['{ "s1": "José", "s3": "s3.2" }'])[0].tolist()
    opened = [formatter.spelling[token] for token in tokens if window.read(formatter.spelling[token]) == "s3"]
    assert opened[0].startswith(' "')
    assert "".join(opened) == ' "s3.2'


@pytest.mark.parametrize(
    ("text", "slot"),
    [
        ('{ "s3": ', None),
        ('{ "s3": "', "s3"),
        ('{ "s13": "', "s13"),
        ('{ "s4": "', None),
        ('{ "s3": "a\\"', "s3"),
        ('{ "s3": "a\\\\"', None),
        ('{ "s3": ""', None),
        ('{ "s3": 4, "s13": "x', "s13"),
    ],
)
def test_the_window_follows_json_strings_however_the_text_is_cut(text, slot):
    for cut in range(len(text)):
        window = Window(["s3", "s13"])
        window.read(text[:cut])
        assert window.read(text[cut:]) == slot


@pytest.mark.parametrize("seed", range(5))
def test_with_names_a_slot_is_open_from_its_colon_to_the_end_of_a_value_of_any_type(seed):
    rng, names = random.Random(seed), ["f", "a", 'b"a', " a,", "{é:"]

    def value(depth):
        plain = [-1.5, 12, None, "", "\\", '", "a": "', "]}\n", [], {}]
        nested = [[value(depth - 1), value(depth - 1)], {rng.choice(names): value(depth - 1)}] if depth else []
        return rng.choice(plain + nested * 5)

    pieces = []  # each with the tool and the slot that are open after every one of its characters
    for tool in rng.choices(names, k=8):
        pieces += [(json.dumps(tool), None, None), (": {", tool, None)]
        for number, slot in enumerate(rng.sample(names, rng.randint(0, 5))):
            text = json.dumps(value(2))
            closing = text[-1] if text[-1] in '"]}' else ""
            pieces += [("," * bool(number) + f" {json.dumps(slot)}", tool, None)]
            pieces += [(": " + text.removesuffix(closing), tool, slot), (closing, tool, None)]
        pieces += [(" ", tool, next(slot for text, _, slot in reversed(pieces) if text)), ("}", tool, None)]
        pieces += [("\n", None, None)]
    window = NamedWindow(names, [None, *names])
    for text, tool, slot in pieces:
        assert [(window.read(character), window.tool) for character in text] == [(slot, tool)] * len(text)


@pytest.mark.parametrize("style", ["bytes", "sentencepiece"])
def test_text_that_spells_a_gist_stays_text(style):
    formatter = make_formatter("hd", style)
    spelled = "<|slot_gist|><|value_gist|><|rewrite|></s>"
    (prefix,) = formatter.prefixes([Documentation(spelled, (Slot("s0", spelled, (("s0.0", spelled),)),))])
    path = formatter.path(prefix, formatter.dialogues([spelled])[0], formatter.answers([spelled])[0])
    special = [token for token in path.tokens if token in [*formatter.scheme.tokens, formatter.end]]
    assert special == [formatter.scheme.value_gist, formatter.scheme.slot_gist, formatter.end]


@pytest.mark.parametrize("mode", MODES)
def test_a_values_text_reaches_the_answer_only_through_gists(mode):
    formatter = make_formatter(mode)
    model = make_model(len(formatter.tokenizer))
    path = path_of(formatter, CASES[1])
    (prefix,) = formatter.prefixes([TABLE])
    changed = path.tokens.copy()
    place = changed.tolist().index(*formatter.encode([" cheap"])[0])
    changed[place] = formatter.encode([" dear"])[0][0]
    assert place < len(prefix.tokens)
    gists = torch.from_numpy(np.isin(path.tokens, formatter.scheme.tokens))

    @torch.no_grad()
    def after_documentation(tokens):
        return masked_logits(model, tokens, mask_of(path))[len(prefix.tokens) :]

    assert torch.equal(after_documentation(path.tokens), after_documentation(changed)) == (mode == "blind")
    for layer in model.model.layers:  # Cut the one allowed route: gists now carry nothing.
        layer.register_forward_pre_hook(lambda _, inputs: (inputs[0].masked_fill(gists[:, None], 1.0), *inputs[1:]))
    assert torch.equal(after_documentation(path.tokens), after_documentation(changed)) == (mode != "off")
