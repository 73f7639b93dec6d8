"""The gist file: compressed tools in safetensors, tied to the model that made them. It holds no descriptions."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from snugpack.errors import SnugpackError, nearest
from snugpack.files import check_version, replacing
from snugpack.gist.data.schemas import rules, subschemas
from snugpack.gist.data.signature import TYPES, Argument, Signature
from snugpack.gist.inference.cache import Compressed

FORMAT = "snugpack-gists"
VERSION = 2  # which adds each tool's rules, and whether its names are kept


@dataclass(frozen=True, eq=False)
class Function:
    signature: Signature
    compressed: Compressed
    text_tokens: int


@dataclass(frozen=True, eq=False)
class Gists:
    """Compressed tools, by name. ``GistModel.compress`` makes them and ``GistModel.call`` reads them."""

    functions: dict[str, Function]
    model: str
    fingerprint: str

    def __repr__(self) -> str:
        return f"<Gists of {', '.join(self.functions)}, made by {self.model}>"

    def choose(self, name: str | None) -> Function:
        known = ", ".join(self.functions)
        if name is None and len(self.functions) > 1:
            raise SnugpackError(
                f"The gists hold several tools ({known}). Name one with function=NAME: "
                "only a model trained with gist.keep_names=true can choose."
            )
        if name is not None and name not in self.functions:
            raise SnugpackError(f"No tool {name} is on offer, only {known}.{nearest(name, self.functions)}")
        return self.functions[name or next(iter(self.functions))]

    def offer(self, names: str | Iterable[str]) -> Self:
        """Only these tools. Nothing is compressed again."""
        functions = {name: self.choose(name) for name in ([names] if isinstance(names, str) else names)}
        if not functions:
            raise SnugpackError("Offer one tool or more.")
        return replace(self, functions=functions)

    @property
    def keep_names(self) -> bool:
        return any(function.compressed.tools for function in self.functions.values())

    def save(self, path: str | PathLike[str]) -> None:
        tensors, described = {}, []
        for n, function in enumerate(self.functions.values()):
            compressed = function.compressed
            for layer, (keys, values) in enumerate(compressed.states):
                tensors[f"{n}.keys.{layer}"] = keys.cpu().contiguous()
                tensors[f"{n}.values.{layer}"] = values.cpu().contiguous()
            sizes = {"position": compressed.position, "layers": len(compressed.states), "tokens": function.text_tokens}
            described.append(
                asdict(function.signature) | sizes | {"owners": compressed.owners, "tools": compressed.tools}
            )
        metadata = {"format": FORMAT, "version": str(VERSION), "model": self.model, "fingerprint": self.fingerprint}
        with replacing(Path(path)) as draft:
            draft.write_bytes(save(tensors, metadata | {"functions": json.dumps(described)}))

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        if not Path(path).is_file():
            raise SnugpackError(f"There is no gist file {path}. Make one with `snugpack gist compress`.")
        try:
            with safe_open(path, framework="pt") as file:
                metadata = file.metadata() or {}
                if metadata.get("format") != FORMAT:
                    raise SnugpackError(f"{path} is not a gist file. Make one with `snugpack gist compress`.")
                check_version(metadata["version"], VERSION, path)
                functions = [_function(file, n, entry) for n, entry in enumerate(json.loads(metadata["functions"]))]
                if not functions:
                    raise ValueError("no tools")
                return cls({f.signature.name: f for f in functions}, metadata["model"], metadata["fingerprint"])
        except SnugpackError:
            raise
        except (SafetensorError, OSError, LookupError, TypeError, AttributeError, ValueError) as error:
            raise SnugpackError(f"{path} is not a gist file, or is damaged ({error}). Compress again.") from None


def _function(file: Any, n: int, entry: dict[str, Any]) -> Function:
    arguments = {slot: Argument(**argument) for slot, argument in entry["arguments"].items()}
    states = [(file.get_tensor(f"{n}.keys.{i}"), file.get_tensor(f"{n}.values.{i}")) for i in range(entry["layers"])]
    if any(tensor.ndim != 3 or tensor.shape[1] != len(entry["owners"]) for pair in states for tensor in pair):
        raise ValueError("its tensors do not match its description")
    if any(kind not in TYPES for argument in arguments.values() for kind in argument.types):
        raise ValueError("an unknown type")
    owners, tools = tuple(entry["owners"]), tuple(entry.get("tools", ()))
    if tools and len(tools) != len(owners):
        raise ValueError("its tensors do not match its description")
    compressed = Compressed(states, owners, tuple(arguments), int(entry["position"]), tools)
    kept = rules(entry.get("rules", {}), set())
    if any(not schema.get("$ref", "#").startswith("#") for schema in subschemas(kept)):
        raise ValueError("a schema refers to another file")
    return Function(Signature(entry["name"], arguments, kept), compressed, entry["tokens"])
