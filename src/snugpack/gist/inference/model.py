"""A trained checkpoint, for compressing tools and calling them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

import torch

from snugpack.errors import SnugpackError
from snugpack.files import read_json
from snugpack.gist.data.conversations import dialogue_text
from snugpack.gist.data.signature import NO_PREFERENCE, Malformed, Signature
from snugpack.gist.data.tools import definitions, read_tool
from snugpack.gist.formatter import Formatter
from snugpack.gist.inference.decoding import Decoder
from snugpack.gist.inference.fingerprint import Fingerprints
from snugpack.gist.inference.prefill import Request
from snugpack.gist.inference.store import Function, Gists
from snugpack.gist.scheme import read_scheme
from snugpack.gist.training import GistLoss, find_limit
from snugpack.models import load_for_inference, load_tokenizer
from snugpack.objective import TokenObjective
from snugpack.settings.gist import Gist
from snugpack.settings.model import Model
from snugpack.settings.packing import Packing

Dialogue = str | Sequence[dict[str, Any]]
"""What the user said, or OpenAI-style messages."""


@dataclass(frozen=True)
class Call:
    """What the model wrote. If ``text`` is no valid call, ``arguments`` is ``None`` and ``fault`` says why."""

    name: str
    arguments: dict[str, Any] | None
    missing: list[str]  # required arguments that the model did not give
    text: str
    fault: str | None = None


class GistModel:
    """A checkpoint of ``snugpack train task=gist``. Get one from ``GistModel.load``."""

    def __init__(self, model: Any, formatter: Formatter, name: str, *, _settings: Model | None = None) -> None:
        self.name = name
        self._limit = find_limit(model.config)
        self._decoder = Decoder(model.eval(), formatter, self._limit.tokens)
        self._fingerprints = Fingerprints(model, formatter.scheme, _settings)

    @classmethod
    def load(cls, name: str | PathLike[str], *, device: str | torch.device | None = None) -> Self:
        """``name`` is a folder or a hub name. The device is the GPU, if there is one."""
        settings = Model(name=str(name))
        return cls(*load_checkpoint(settings, Gist(), device), str(name), _settings=settings)

    def compress(self, tools: Any) -> Gists:
        """``tools`` is a list of OpenAI-style definitions, one definition, or the path of a JSON file with those."""
        source = f"{tools}: " if isinstance(tools, str | PathLike) else ""
        content = read_json(Path(tools).expanduser()) if source else tools
        try:
            read = [read_tool(function, name) for name, function in definitions(content).items()]
        except SnugpackError as error:
            raise SnugpackError(f"{source}{error}") from None
        if not read:
            raise SnugpackError(f"{source}there are no tools to compress.")
        prefixes = self._decoder.formatter.prefixes([tool.documentation for tool in read])
        for tool, prefix in zip(read, prefixes, strict=True):
            if len(prefix.tokens) >= self._limit.tokens:
                raise SnugpackError(
                    f"{source}the documentation of {tool.signature.name} has {len(prefix.tokens):,} tokens, "
                    f"which leaves no room within {self._limit.source}. Shorten it."
                )
        functions = {
            tool.signature.name: Function(tool.signature, compressed, prefix.text_tokens)
            for tool, prefix, compressed in zip(read, prefixes, self._decoder.compress(prefixes), strict=True)
        }
        return Gists(functions, self.name, self._fingerprints.own)

    def call(self, gists: Gists, dialogue: Dialogue, *, function: str | None = None, max_new_tokens: int = 256) -> Call:
        """The arguments of ``function``, which need not be named if the gists hold no other."""
        return self.call_batch(gists, [dialogue], function=function, max_new_tokens=max_new_tokens)[0]

    def call_batch(
        self,
        gists: Gists,
        dialogues: Sequence[Dialogue],
        *,
        function: str | Sequence[str] | None = None,
        max_new_tokens: int = 256,
        batch_size: int = 32,
    ) -> list[Call]:
        """``call`` for each dialogue, decoded in batches. ``function`` is one name, or one for each dialogue."""
        if not self._fingerprints.accepts(gists.fingerprint):
            raise SnugpackError(
                f"These gists were made by another model ({gists.model}, with the weights it had then) and mean "
                f"nothing to {self.name}. Compress the tools again."
            )
        names = [function] * len(dialogues) if function is None or isinstance(function, str) else list(function)
        if isinstance(dialogues, str) or len(names) != len(dialogues):
            raise SnugpackError("Give a list of dialogues, and one function or one for each dialogue.")
        if min(max_new_tokens, batch_size) < 1:
            raise SnugpackError("max_new_tokens and batch_size must be 1 or more.")
        chosen, formatter, model = [gists.choose(name) for name in names], self._decoder.formatter, self._decoder.model
        placed = {
            one: replace(one.compressed, states=[_placed(pair, model) for pair in one.compressed.states])
            for one in set(chosen)
        }
        texts = [dialogue_text(dialogue, number) for number, dialogue in enumerate(dialogues, 1)]
        texts = texts if formatter.scheme.cue is None else [f'"{text}"{formatter.scheme.cue}' for text in texts]
        requests = [
            Request(placed[one], tokens) for one, tokens in zip(chosen, formatter.dialogues(texts), strict=True)
        ]
        for number, request in enumerate(requests, 1):
            if (length := request.compressed.position + len(request.dialogue)) >= self._limit.tokens:
                raise SnugpackError(
                    f"Dialogue {number} and its documentation take {length:,} positions, which leaves no room for a "
                    f"call within {self._limit.source}. Leave out early turns."
                )
        answers = [
            answer
            for start in range(0, len(requests), batch_size)
            for answer in self._decoder.write(requests[start : start + batch_size], max_new_tokens)
        ]
        return [
            _call(one.signature, formatter.spelling.text(answer)) for one, answer in zip(chosen, answers, strict=True)
        ]


def load_checkpoint(settings: Model, gist: Gist, device: str | torch.device | None = None) -> tuple[Any, Formatter]:
    """The trained weights under the mask they were trained with, whatever ``settings`` said to start training from."""
    settings = replace(settings, init="pretrained", config={})
    tokenizer = load_tokenizer(settings)
    scheme = read_scheme(tokenizer, str(settings.name))
    if scheme is None:
        raise SnugpackError(
            f"{settings.name} was not trained with gists. Set model.name to what `snugpack train task=gist` saved."
        )
    scheme.check(gist, str(settings.name))
    model = load_for_inference(settings, device)
    formatter = Formatter(tokenizer, scheme)
    TokenObjective(GistLoss(formatter), Packing()).prepare(model)  # refuses attention that cannot be masked
    return model, formatter


def _placed(pair: tuple[torch.Tensor, torch.Tensor], model: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return pair[0].to(model.device, model.dtype), pair[1].to(model.device, model.dtype)


def _call(signature: Signature, text: str) -> Call:
    try:
        written = signature.read(text)
    except Malformed as error:
        return Call(signature.name, None, [], text, str(error))
    allowing = {a.name for a in signature.arguments.values() if NO_PREFERENCE in a.values.values()}
    arguments = {name: value for name, value in written.items() if value != NO_PREFERENCE or name in allowing}
    missing = [a.name for a in signature.arguments.values() if a.required and a.name not in arguments]
    return Call(signature.name, arguments, missing, text)
