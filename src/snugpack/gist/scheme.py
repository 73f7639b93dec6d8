"""What a checkpoint records of how it was trained, so that it is never run under another mask.

The record lies in ``tokenizer_config.json``, beside the gist tokens. It so reaches every place that the tokenizer
does: checkpoints, adapters, merged models and the hub.
"""

from dataclasses import asdict, dataclass
from typing import Any, get_args

from snugpack.errors import SnugpackError
from snugpack.files import check_version
from snugpack.notices import say_once
from snugpack.settings.gist import Gist, GistMode

KEY = "snugpack_gist"
VERSION = 6  # version 1 has no keep_names, and 5 no no_preference
TOKENS = ("<|slot_gist|>", "<|value_gist|>", "<|rewrite|>")


@dataclass(frozen=True, kw_only=True)
class Scheme:
    mode: GistMode
    k: int
    slot_gist: int
    value_gist: int
    separator: int
    cue: str | None = None  # what followed the quoted dialogue in training; None if it was not quoted
    keep_names: bool = False
    no_preference: bool | None = None  # whether "dontcare" stands for no value, as in SGD. None: that is not known

    @property
    def tokens(self) -> list[int]:
        return [self.slot_gist, self.value_gist, self.separator]

    def quoted(self, dialogue: str) -> str:
        return dialogue if self.cue is None else f'"{dialogue}"{self.cue}'

    def check(self, settings: Gist, model: str) -> None:
        """Refuse settings that ask for another mask."""
        asked: list[tuple[str, object, object]] = [("mode", settings.mode, self.mode)]
        asked += [("k", settings.k, self.k)] if self.mode in ("gist", "blind") else []
        asked += [("keep_names", settings.keep_names, self.keep_names)]
        for name, wanted, trained in asked:
            if wanted is not None and wanted != trained:
                wanted, trained = str(wanted).lower(), str(trained).lower()
                raise SnugpackError(
                    f"{model} was trained with gist.{name}={trained}, so it cannot run with gist.{name}={wanted}. "
                    f"Leave gist.{name} out, or train a model that way."
                )


def read_scheme(tokenizer: Any, model: str) -> Scheme | None:
    stored = tokenizer.init_kwargs.get(KEY)
    if stored is None:
        return None
    try:
        fields = dict(stored)
        check_version(fields.pop("version"), VERSION, f"The gist record of {model}")
        scheme = Scheme(**{"no_preference": True if fields.get("cue") else None, **fields})  # only SGD has a cue
    except (KeyError, TypeError):
        scheme = None
    ids = tokenizer.convert_tokens_to_ids(list(TOKENS))
    if scheme is None or scheme.mode not in get_args(GistMode) or scheme.tokens != ids:
        raise SnugpackError(f'{model}: "{KEY}" in tokenizer_config.json is damaged, or belongs to another tokenizer.')
    return scheme


def add_scheme(tokenizer: Any, settings: Gist, cue: str | None = None, no_preference: bool | None = False) -> Scheme:
    """Give the tokenizer the gist tokens and the record."""
    tokenizer.add_tokens(list(TOKENS), special_tokens=True)
    slot, value, separator = tokenizer.convert_tokens_to_ids(list(TOKENS))
    mode, keep_names = settings.mode or "hd", bool(settings.keep_names)
    k = (settings.k or 0) if mode == "gist" or (mode == "blind" and not keep_names) else 0
    if settings.k and not k:
        say_once(f"gist.k={settings.k} has no effect under gist.mode={mode}. It serves the modes gist and blind.")
    scheme = Scheme(
        mode=mode,
        k=k,
        slot_gist=slot,
        value_gist=value,
        separator=separator,
        cue=cue,
        keep_names=keep_names,
        no_preference=no_preference,
    )
    tokenizer.init_kwargs[KEY] = {"version": VERSION, **asdict(scheme)}
    return scheme
