"""Rows into examples, as a file would give them."""

from snugpack.data.causal_reading import CausalReading
from snugpack.data.tokens import ExampleTokenizer
from snugpack.settings.data import Data
from tests.words import small_tokenizer, write_rows


def reading(folder, rows, *, pairs=False, template=None, **settings):
    tokenizer = small_tokenizer() if template is None else small_tokenizer(template or None)
    data = Data(train=str(write_rows(folder / "a.jsonl", rows)), **settings)
    return CausalReading(data, ExampleTokenizer(tokenizer, len(tokenizer)), pairs=pairs)


def examples(folder, rows, **settings):
    """Each row's examples. Bad rows raise, and notices are logged, as in a run."""
    own = reading(folder, rows, **settings)
    found = [examples for _, examples in own.examples()]
    if own.findings.bad:
        raise own.findings.refusal()
    own.report()
    return found


def example(folder, row, **settings):
    ((only,),) = examples(folder, [row], **settings)
    return only


def learnt(store):
    """The supervised text of every path."""
    paths = (path for index in range(len(store)) for path in store.paths(index))
    return [small_tokenizer().decode(path.labels[path.labels >= 0]) for path in paths]


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def text(words):
    return {"type": "text", "text": words}
