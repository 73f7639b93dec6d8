"""Records of the D3ST format, ours or another converter's, into cases."""

import json
from functools import lru_cache
from typing import Any

from snugpack.errors import SnugpackError
from snugpack.files import check_version
from snugpack.gist.data.case import Case
from snugpack.gist.data.documentation import Documentation, read_instruction, write_answer
from snugpack.gist.data.sgd import FORMAT
from snugpack.gist.data.signature import Argument, Malformed, Signature

_NEEDED = ("instruction", "input", "output")


def read_record(row: dict[str, Any], where: str, number: int) -> Case:
    if isinstance(version := row.get("format"), int):
        check_version(version, FORMAT, "the record")
    instruction, dialogue, output = (_text(row, key) for key in _NEEDED)
    names = _mapping(row.get("names"))
    documentation, signature = _function(instruction, str(row.get("function") or ""), json.dumps(names))
    try:
        arguments = signature.read(output)
    except Malformed as error:
        raise SnugpackError(f"the output does not fit the instruction: {error}.") from None
    # Without `names`, a slot's other surface forms are those listed with its target.
    listed = {name: forms for name, forms in _mapping(row.get("parameters")).items() if isinstance(forms, list)}
    forms = {}
    for name, value in arguments.items():
        matching = [listed[name]] if name in listed else [some for some in listed.values() if some[:1] == [value]]
        forms[name] = matching[0] if matching and value in matching[0] else [value]
    return Case(
        uid=str(row.get("uid") or number),
        where=where,
        documentation=documentation,
        signature=signature,
        dialogue=dialogue,
        answer=write_answer(json.loads(output)),
        forms=forms,
        service=str(row["service"]) if row.get("service") else None,
        seen=row["seen"] if isinstance(row.get("seen"), bool) else None,
    )


def _text(row: dict[str, Any], key: str) -> str:
    value = row.get(key)
    if isinstance(value, dict) and key != "input":
        return json.dumps(value)
    if not isinstance(value, str) or not value.strip():
        raise SnugpackError(f'"{key}" is missing, empty or not text. A record needs {", ".join(_NEEDED)}.')
    return value


def _mapping(value: Any) -> dict[str, Any]:
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            return {}
    return {key: entry for key, entry in value.items() if entry is not None} if isinstance(value, dict) else {}


@lru_cache(maxsize=256)
def _function(instruction: str, name: str, names: str) -> tuple[Documentation, Signature]:
    """Turns of one dialogue repeat their instruction, and then share these objects."""
    documentation, real = read_instruction(instruction), json.loads(names)
    arguments = {s.id: Argument(str(real.get(s.id, s.id)), values=dict(s.values)) for s in documentation.slots}
    return documentation, Signature(name, arguments)
