import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from snugpack.cli import app
from tests.gist.kit import make_model, make_tokenizer

EXAMPLES = Path(__file__).parents[2] / "examples"


class Cli:
    def __call__(self, *words):
        result = CliRunner().invoke(app, [*map(str, words), "--json"], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        self.notices = result.stderr
        return json.loads(result.stdout)

    def refusal(self, *words):
        result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
        assert result.exit_code == 1 and result.stderr.count("Error: ") == 1, result.output
        return result.stderr


@pytest.fixture(scope="session")
def cli():
    return Cli()


@pytest.fixture(scope="session")
def bases(tmp_path_factory):
    """Folders of tiny pretrained models that know nothing of gists."""
    folders = {}
    for name, kind, style, changes in [
        ("untied", "llama", "sentencepiece", {}),
        ("tied", "llama", "bytes", {"tie_word_embeddings": True}),
        ("mamba", "mamba", "bytes", {}),
    ]:
        folders[name], tokenizer = tmp_path_factory.mktemp(name), make_tokenizer(style)
        make_model(len(tokenizer), kind, max_position_embeddings=1024, **changes).save_pretrained(folders[name])
        tokenizer.save_pretrained(folders[name])
    return folders


@pytest.fixture(scope="session")
def sgd(cli, tmp_path_factory):
    out = tmp_path_factory.mktemp("d3st")
    cli("gist", "convert", EXAMPLES / "sgd", "--out", out, "--use_index", "--json_instruction", "--add_prompt=v1")
    return out


@pytest.fixture(scope="session")
def train(cli, bases, sgd, tmp_path_factory):
    def run(*words, base="tied"):
        out = tmp_path_factory.mktemp("run")
        start = ["task=gist", f"model.name={bases[base]}", f"data.train={sgd}/train.json", f"training.output_dir={out}"]
        cli("train", *start, "training.max_steps=2", "training.learning_rate=1e-2", "packing.budget=1024", *words)
        return out

    return run


@pytest.fixture(scope="session")
def checkpoint(train):
    return train("training.save_steps=1")
