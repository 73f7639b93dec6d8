from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

from snugpack.gist.data.documentation import Documentation
from snugpack.gist.inference.decoding import Decoder, DecodingBatch
from snugpack.gist.inference.prefill import Request, prefills
from tests.gist.kit import CASES, MODES, make_formatter, make_model, masked_logits, path_of, table_mask


def requests_for(decoder, cases):
    prefixes = decoder.formatter.prefixes([case.tool.documentation for case in cases])
    distinct = list(dict.fromkeys(prefixes))
    compressed = dict(zip(distinct, decoder.compress(distinct), strict=True))
    dialogues = decoder.formatter.dialogues([case.dialogue for case in cases])
    return [Request(compressed[prefix], dialogue) for prefix, dialogue in zip(prefixes, dialogues, strict=True)]


@pytest.mark.parametrize(
    ("mode", "style", "kind", "changes", "device"),
    [
        *((mode, "bytes", "llama", {}, "cpu") for mode in MODES),
        ("hd", "sentencepiece", "llama", {}, "cpu"),
        ("hd", "bytes", "gpt2", {"head_dim": None}, "cpu"),
        ("hd", "bytes", "opt", {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.2}, "cpu"),
        ("hd", "bytes", "qwen3", {}, "cpu"),
        ("hd", "bytes", "gemma3_text", {"sliding_window": 140}, "cpu"),
        pytest.param("hd", "bytes", "llama", {}, "cuda", marks=pytest.mark.cuda),
    ],
)
def test_logits_from_the_compressed_cache_equal_the_full_masked_pass(mode, style, kind, changes, device):
    """The rows share a batch, and are fed answers in which different slots are open at the same moment."""
    formatter = make_formatter(mode, style)
    model = make_model(len(formatter.tokenizer), kind, **changes)
    paths = [path_of(formatter, case) for case in CASES]
    with torch.no_grad():
        expected = [
            masked_logits(model, p.tokens, table_mask(formatter, case.tool.documentation, p.tokens, p.at[0] + 1))[p.at]
            for p, case in zip(paths, CASES, strict=True)
        ]
    decoder = Decoder(model.to(device), formatter, 512)
    requests = [replace(one, target=p.targets) for one, p in zip(requests_for(decoder, CASES), paths, strict=True)]
    batch, rows = DecodingBatch(decoder, requests), list(range(len(CASES)))
    losses = [cross_entropy(logits, torch.tensor(p.targets)).item() for logits, p in zip(expected, paths, strict=True)]
    assert sorted(batch.losses) == pytest.approx(sorted(losses), abs=1e-4)
    for step in range(max(map(len, expected))):
        places = [place for place, row in enumerate(rows) if step < len(expected[row])]
        batch.keep(places)
        rows = [rows[place] for place in places]
        wanted = torch.stack([expected[row][step] for row in rows])
        torch.testing.assert_close(batch.logits.cpu(), wanted, atol=1e-4, rtol=1e-4)
        batch.feed([int(paths[row].targets[step]) for row in rows])


@pytest.mark.parametrize(("mode", "kept"), [("gist", 3), ("slots", 3), ("hd", 8), ("blind", 0)])
def test_only_the_gists_are_kept_and_positions_run_on(mode, kept):
    formatter = make_formatter(mode)
    (prefix,) = formatter.prefixes([CASES[0].tool.documentation])
    (compressed,) = Decoder(make_model(len(formatter.tokenizer)), formatter, 512).compress([prefix])
    held = sum(tensor.untyped_storage().nbytes() for pair in compressed.states for tensor in pair)
    assert held == compressed.nbytes == kept * 2 * 2 * 2 * 8 * 4  # layers, keys and values, heads, dim, bytes
    assert compressed.position == len(prefix.tokens) > 40


def test_batched_decoding_equals_single_decoding():
    """A random model never writes a key, so some tokens are respelled to open and close slots, and one ends answers."""
    formatter = make_formatter("hd")
    decoder = Decoder(make_model(len(formatter.tokenizer)), formatter, 512)
    for token in range(len(formatter.tokenizer)):
        formatter.spelling[token] = ['"s3": "', '"s13": "', '"s0": "', '"', "x"][token % 5]
    requests = requests_for(decoder, [*CASES, *CASES[:2]])
    formatter.end = decoder.write(requests[:1], 5)[0][-1]
    alone = [decoder.write([request], 40)[0] for request in requests]
    assert decoder.write(requests, 40) == alone
    assert min(map(len, alone)) < 5 and max(map(len, alone)) == 40
    formatter.spelling.update(dict.fromkeys(formatter.spelling, "x"))
    assert decoder.write(requests, 40) != alone


def test_decoding_stops_at_the_models_last_position():
    formatter = make_formatter("hd")
    limit = max(path_of(formatter, case).at[0] for case in CASES) + 4
    decoder = Decoder(
        make_model(len(formatter.tokenizer), "gpt2", head_dim=None, max_position_embeddings=int(limit)),
        formatter,
        limit,
    )
    requests = requests_for(decoder, CASES)
    room = [limit - request.compressed.position - len(request.dialogue) for request in requests]
    assert [len(answer) for answer in decoder.write(requests, 500)] == room


@pytest.mark.parametrize("mode", MODES)
def test_a_function_without_arguments_decodes(mode):
    formatter = make_formatter(mode)
    decoder = Decoder(make_model(len(formatter.tokenizer)), formatter, 512)
    decoder.call_size = 2
    assert decoder.compress([]) == []
    (compressed,) = decoder.compress(formatter.prefixes([Documentation("Tell the time", ())]))
    assert len(decoder.write([Request(compressed, formatter.dialogues(["USER: Now?"])[0])], 3)[0]) == 3


def test_prefills_give_each_request_its_own_tokens_and_read_shared_ones_once():
    formatter = make_formatter("hd")
    decoder = Decoder(make_model(len(formatter.tokenizer)), formatter, 512)
    documents = [request.compressed for request in requests_for(decoder, CASES[1:3])]
    rng = np.random.default_rng(0)
    for size in [1, 4, 9, 1000] * 10:
        requests = [Request(documents[rng.integers(2)], rng.integers(2, size=rng.integers(1, 7))) for _ in range(12)]
        planned = list(prefills(requests, size))
        assert sorted(row for prefill in planned for row in prefill.columns) == list(range(12))
        for prefill in planned:
            first = prefill.sees.shape[1] - len(prefill.tokens)
            for row, columns in prefill.columns.items():
                compressed, dialogue = requests[row].compressed, requests[row].dialogue
                gists, own = np.split(columns, [len(compressed.owners)])
                assert np.array_equal(prefill.tokens[own - first], dialogue)
                assert np.array_equal(prefill.positions[own - first], compressed.position + np.arange(len(own)))
                for n, column in enumerate(own):
                    assert set(np.flatnonzero(prefill.sees[column - first])) == {
                        *gists[compressed.visible(None)],
                        *own[: n + 1],
                    }
        if size == 1000:
            distinct = {(r.compressed, *r.dialogue[: n + 1]) for r in requests for n in range(len(r.dialogue))}
            assert len(planned[0].tokens) == len(distinct)
