"""A trained checkpoint, for compressing tools and calling them."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self

import torch

from snugpack.errors import SnugpackError
from snugpack.files import read_json
from snugpack.gist.data.conversations import dialogue_text
from snugpack.gist.data.signature import Signature
from snugpack.gist.data.tools import listed, read_tools, refuse_or_skip
from snugpack.gist.formatter import Formatter
from snugpack.gist.inference.cache import Compressed, offered
from snugpack.gist.inference.calls import Call, checked, overruled_in, read_answer, safe
from snugpack.gist.inference.decoding import Decoder
from snugpack.gist.inference.fingerprint import Fingerprints
from snugpack.gist.inference.prefill import Request
from snugpack.gist.inference.store import Function, Gists
from snugpack.gist.scheme import Scheme, read_scheme
from snugpack.gist.training import GistLoss, find_limit
from snugpack.models import load_for_inference, load_tokenizer
from snugpack.runner import TokenPlanner
from snugpack.settings.gist import Gist
from snugpack.settings.model import Model
from snugpack.settings.packing import Packing

Dialogue = str | Sequence[dict[str, Any]]
"""What the user said, or OpenAI-style messages."""

_SPARE = 512  # tokens for values and further calls, beside those that may be copied from the dialogue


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

    def compress(self, tools: Any, *, bad_tools: Literal["error", "skip"] = "error") -> Gists:
        """``tools`` is a list of definitions, one definition, an MCP server's reply, or a JSON file's path."""
        if bad_tools not in ("error", "skip"):
            raise SnugpackError(f'bad_tools must be "error" or "skip", not {bad_tools!r}.')
        source, formatter = f"{tools}: " if isinstance(tools, str | PathLike) else "", self._decoder.formatter
        content = read_json(Path(tools).expanduser(), unique_keys=True) if source else tools
        try:
            read, faults = read_tools(listed(content), str, keep_names=formatter.scheme.keep_names)
        except SnugpackError as error:
            raise SnugpackError(f"{source}{error}") from None
        prefixes = dict(zip(read, formatter.prefixes([tool.documentation for tool in read.values()]), strict=True))
        for name in read:
            length = len(prefixes[name].tokens)
            if length >= self._limit.tokens:
                faults.append(
                    f"the documentation of {name} has {length:,} tokens, "
                    f"which leaves no room within {self._limit.source}. Shorten it."
                )
                del prefixes[name]
            elif (word := formatter.unwritable(read[name].signature.words())) is not None:
                faults.append(f"the tool {name} has the word {word!r}, which this model cannot write. Rename it.")
                del prefixes[name]
        refuse_or_skip(faults, skip=bad_tools == "skip", source=source)
        if not prefixes:
            raise SnugpackError(f"{source}there are no tools to compress.")
        functions = {
            name: Function(read[name].signature, compressed, prefixes[name].text_tokens)
            for name, compressed in zip(prefixes, self._decoder.compress(list(prefixes.values())), strict=True)
        }
        return Gists(functions, self.name, self._fingerprints.own)

    def call(
        self,
        gists: Gists,
        dialogue: Dialogue,
        *,
        function: str | None = None,
        max_new_tokens: int | None = None,
        constrain: bool = True,
    ) -> Call:
        """The call of ``function``. Without one, a model that keeps names makes one call, several or none."""
        return self.call_batch(
            gists, [dialogue], function=function, max_new_tokens=max_new_tokens, constrain=constrain
        )[0]

    def call_batch(
        self,
        gists: Gists,
        dialogues: Sequence[Dialogue],
        *,
        function: str | Sequence[str | None] | None = None,
        max_new_tokens: int | None = None,
        batch_size: int = 32,
        constrain: bool = True,
    ) -> list[Call]:
        """``call`` for each dialogue, decoded in batches. ``function`` is one name, or one for each dialogue."""
        if not isinstance(gists, Gists):
            raise SnugpackError(f"gists must come from compress or Gists.load(path), not be a {type(gists).__name__}.")
        if not self._fingerprints.accepts(gists.fingerprint):
            raise SnugpackError(
                f"These gists were made by another model ({gists.model}, with the weights it had then) and mean "
                f"nothing to {self.name}. Compress the tools again."
            )
        names = [function] * len(dialogues) if function is None or isinstance(function, str) else list(function)
        if isinstance(dialogues, str) or len(names) != len(dialogues):
            raise SnugpackError("Give a list of dialogues, and one function or one for each dialogue.")
        if batch_size < 1 or (max_new_tokens is not None and max_new_tokens < 1):
            raise SnugpackError("max_new_tokens and batch_size must be 1 or more.")
        decoder, formatter = self._decoder, self._decoder.formatter
        named, all_tools = formatter.scheme.keep_names, [one for _, one in sorted(gists.functions.items())]
        offers = {name: all_tools if named and name is None else [gists.choose(name)] for name in dict.fromkeys(names)}
        placed = {name: self._placed(offered([one.compressed for one in some])) for name, some in offers.items()}
        signatures = {name: [one.signature for one in some] for name, some in offers.items()}
        texts = [formatter.scheme.quoted(dialogue_text(one, number)) for number, one in enumerate(dialogues, 1)]
        requests = [Request(placed[name], ids) for name, ids in zip(names, formatter.dialogues(texts), strict=True)]
        skeletons = {name: self._longest_skeleton(some) for name, some in signatures.items()}
        rooms = [
            self._room(request, number, max_new_tokens or skeletons[name] + 2 * len(request.dialogue) + _SPARE)
            for number, (name, request) in enumerate(zip(names, requests, strict=True), 1)
        ]
        fresh = {
            name: decoder.grammars.constraints(some, names.count(name), choose=named and name is None)
            for name, some in signatures.items()
            if constrain
        }
        constraints = [fresh[name].pop() for name in names if constrain]
        batches = [slice(start, start + batch_size) for start in range(0, len(requests), batch_size)]
        answers = [one for some in batches for one in decoder.write(requests[some], rooms[some], constraints[some])]
        calls = []
        for n, (name, answer, room) in enumerate(zip(names, answers, rooms, strict=True)):
            text, cut = formatter.spelling.text(answer), named and name is None and len(answer) >= room
            places = overruled_in(answer, constraints[n].overruled, formatter) if constrain else None
            written = read_answer(
                text,
                signatures[name],
                named=named,
                constrained=constrain,
                cut=cut,
                overruled=places,
                said=_said(dialogues[n]),
                chooses=name is None,
            )
            calls.append(safe(checked(written, signatures[name], no_preference=formatter.scheme.no_preference)))
        return calls

    def _longest_skeleton(self, signatures: Sequence[Signature]) -> int:
        """Return the most tokens in a call that has every argument, and for each its longest listed value."""
        formatter = self._decoder.formatter
        fullest = [
            one.write(
                {slot: max(argument.values, key=len, default="") for slot, argument in one.arguments.items()},
                named=formatter.scheme.keep_names,
            )
            for one in signatures
        ]
        return max(map(len, formatter.answers(fullest)))

    def _room(self, request: Request, number: int, max_new_tokens: int) -> int:
        length = request.compressed.position + len(request.dialogue)
        if length >= self._limit.tokens:
            raise SnugpackError(
                f"Dialogue {number} and its documentation take {length:,} positions, which leaves no room for a "
                f"call within {self._limit.source}. Leave out early turns."
            )
        return min(max_new_tokens, self._limit.tokens - length)

    def _placed(self, compressed: Compressed) -> Compressed:
        to = self._decoder.model.device, self._decoder.model.dtype
        return replace(compressed, states=[(keys.to(*to), values.to(*to)) for keys, values in compressed.states])


def _said(dialogue: Dialogue) -> str:
    """Return the user's words. Calls and their results are JSON, whose backslashes are escapes."""
    if isinstance(dialogue, str):
        return dialogue
    return "\n".join(dialogue_text([turn], 1) for turn in dialogue if turn.get("role") == "user")


def trained_scheme(settings: Model, gist: Gist) -> tuple[Any, Scheme]:
    """A checkpoint's tokenizer, and how it was trained."""
    tokenizer = load_tokenizer(settings)
    scheme = read_scheme(tokenizer, str(settings.name))
    if scheme is None:
        raise SnugpackError(
            f"{settings.name} was not trained with gists. Set model.name to what `snugpack train task=gist` saved."
        )
    scheme.check(gist, str(settings.name))
    return tokenizer, scheme


def load_checkpoint(settings: Model, gist: Gist, device: str | torch.device | None = None) -> tuple[Any, Formatter]:
    """The trained weights under the mask they were trained with, whatever ``settings`` said to start training from."""
    settings = replace(settings, init="pretrained", config={})
    tokenizer, scheme = trained_scheme(settings, gist)
    model = load_for_inference(settings, device)
    formatter = Formatter(tokenizer, scheme)
    TokenPlanner(GistLoss(formatter), Packing()).fit(model)  # refuses attention that cannot be masked
    return model, formatter
