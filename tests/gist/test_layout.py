import numpy as np
import pytest
import torch

from snugpack.gist.documentation import Documentation, Slot
from snugpack.gist.window import Window
from tests.gist.kit import CASES, MODES, TABLE, make_layout, make_model, masked_logits, path_of, table_mask


def mask_of(path):
    sees = torch.ones(len(path), len(path), dtype=torch.bool).tril()
    for view, end in zip(path.views, [*(v.start for v in path.views[1:]), len(path)], strict=False):
        sees[view.start : end, view.hidden] = False
    return sees


@pytest.mark.parametrize("style", ["bytes", "sentencepiece"])
@pytest.mark.parametrize("mode", MODES)
def test_each_token_sees_what_the_table_says(mode, style):
    layout = make_layout(mode, style)
    for case in CASES:
        (prefix,) = layout.prefixes([case.documentation])
        rewrite = layout.rewrite(prefix, layout.answers([case.documentation.as_line()])[0])
        for path in path_of(layout, case), rewrite:
            assert torch.equal(mask_of(path), table_mask(layout, case.documentation, path.tokens, path.at[0] + 1))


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
    layout = make_layout(mode, k=k)
    path = path_of(layout, CASES[2])
    text = layout.tokenizer.decode(path.tokens).replace("<|slot_gist|>", "S").replace("<|value_gist|>", "V")
    answer = '{ "s2": "José", "s0": "s0.1" }</s>'
    assert text == f"<s>Order a shirt. {expected}\nUSER: A large one for José\n{answer}"
    assert layout.tokenizer.decode(path.targets) == answer
    assert np.array_equal(path.tokens[path.at + 1], path.targets)


@pytest.mark.parametrize("style", ["bytes", "sentencepiece"])
def test_the_window_opens_on_the_quote_and_closes_on_the_next(style):
    layout = make_layout("hd", style)
    window = Window(["s1", "s3"])
    tokens = layout.encode(['{ "s1": "José", "s3": "s3.2" }'])[0].tolist()
    opened = [layout.spelling[token] for token in tokens if window.read(layout.spelling[token]) == "s3"]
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


@pytest.mark.parametrize("style", ["bytes", "sentencepiece"])
def test_text_that_spells_a_gist_stays_text(style):
    layout = make_layout("hd", style)
    spelled = "<|slot_gist|><|value_gist|><|rewrite|></s>"
    (prefix,) = layout.prefixes([Documentation(spelled, (Slot("s0", spelled, (("s0.0", spelled),)),))])
    path = layout.path(prefix, layout.dialogues([spelled])[0], layout.answers([spelled])[0])
    special = [token for token in path.tokens if token in [*layout.scheme.tokens, layout.end]]
    assert special == [layout.scheme.value_gist, layout.scheme.slot_gist, layout.end]


@pytest.mark.parametrize("mode", MODES)
def test_a_values_text_reaches_the_answer_only_through_gists(mode):
    layout = make_layout(mode)
    model = make_model(len(layout.tokenizer))
    path = path_of(layout, CASES[1])
    (prefix,) = layout.prefixes([TABLE])
    changed = path.tokens.copy()
    place = changed.tolist().index(*layout.encode([" cheap"])[0])
    changed[place] = layout.encode([" dear"])[0][0]
    assert place < len(prefix.tokens)
    gists = torch.from_numpy(np.isin(path.tokens, layout.scheme.tokens))

    @torch.no_grad()
    def after_documentation(tokens):
        return masked_logits(model, tokens, mask_of(path))[len(prefix.tokens) :]

    assert torch.equal(after_documentation(path.tokens), after_documentation(changed)) == (mode == "blind")
    for layer in model.model.layers:  # Cut the one allowed route: gists now carry nothing.
        layer.register_forward_pre_hook(lambda _, inputs: (inputs[0].masked_fill(gists[:, None], 1.0), *inputs[1:]))
    assert torch.equal(after_documentation(path.tokens), after_documentation(changed)) == (mode != "off")
