"""What the model wrote, as calls that fit their schemas."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from os.path import commonprefix
from typing import Any

from snugpack.gist.data.documentation import NO_CALL, STRING
from snugpack.gist.data.signature import NO_PREFERENCE, Malformed, Signature, parse, read_calls
from snugpack.gist.data.validation import errors
from snugpack.gist.formatter import Formatter

_OPENING = re.compile(rf" ?(?:({STRING}): )?\{{")
_KEY = re.compile(rf",? ({STRING}): ")


@dataclass(frozen=True)
class Call:
    """A model's answer. ``calls`` lists its calls, and ``name`` and all that concerns arguments are the first's.

    If it chose no tool, ``name`` and ``arguments`` are ``None``. If ``text`` is no valid call, ``arguments`` is
    ``None`` and ``fault`` says why.
    """

    name: str | None
    arguments: dict[str, Any] | None
    missing: list[str]  # required arguments that the model did not give
    text: str
    fault: str | None = None
    cut: bool = False  # the tokens ran out, and the call was closed after its last whole argument
    left_out: list[str] = field(default_factory=list)  # arguments that were unfinished, or broke a rule of the schema
    calls: list["Call"] = field(default_factory=list, compare=False, repr=False)
    forced: list[str] = field(default_factory=list, compare=False)  # arguments in which the model was overruled


def read_answer(
    text: str,
    signatures: Sequence[Signature],
    *,
    named: bool,
    constrained: bool,
    cut: bool = False,
    overruled: Mapping[int, str] | None = None,
) -> Call:
    """Arguments are as the model gave them, ``dontcare`` included. With ``cut``, more calls might have followed.

    ``overruled`` has the character that the model wanted, at each place in ``text`` where it had to write another.
    """
    try:
        if constrained:
            calls, cut = _closed_calls(text, signatures, cut, overruled or {}, named=named)
        else:
            calls = [Call(one.name, given, [], text) for one, given in read_calls(text, signatures, named=named)]
    except Malformed as error:
        name = signatures[0].name if len(signatures) == 1 else None
        return Call(name, None, [], text, str(error), cut or constrained)  # the grammar allows no other fault
    return _joined(calls, text, cut)


def overruled_in(answer: list[int], wanted: Mapping[int, int], formatter: Formatter) -> dict[int, str]:
    """From the tokens that the model ``wanted`` to the first character in which each differs from the answer."""
    found = {}
    for place, token in wanted.items():
        given = formatter.spelling.text(answer[: place + 1])
        own = formatter.spelling.text(answer[:place] + [token] * (token != formatter.end))
        same = len(commonprefix([given, own]))  # noqa: RUF071
        found[same] = own[same : same + 1]
    return found


def checked(answer: Call, signatures: Sequence[Signature]) -> Call:
    """The answer without ``dontcare``, and with only what the tools' schemas allow."""
    if answer.fault:
        return answer
    by_name = {signature.name: signature for signature in signatures}
    return _joined([_checked(call, by_name[str(call.name)]) for call in answer.calls], answer.text, answer.cut)


def _joined(calls: list[Call], text: str, cut: bool) -> Call:
    first = calls[0] if calls else Call(None, None, [], text)
    return replace(first, text=text, cut=cut, calls=calls, fault=next((c.fault for c in calls if c.fault), None))


def _closed_calls(
    text: str, signatures: Sequence[Signature], cut: bool, overruled: Mapping[int, str], *, named: bool
) -> tuple[list[Call], bool]:
    """The text follows the grammar, but may stop anywhere."""
    if text.strip() == NO_CALL:
        return [], False
    calls, by_name = [], {signature.name: signature for signature in signatures}
    for line in text.split("\n"):
        opening = _OPENING.match(line)
        if opening:
            signature = by_name[json.loads(opening[1])] if named else signatures[0]
            calls.append(_closed_call(line, opening.end(), signature, overruled, named=named))
        cut = cut or not opening or calls[-1].cut
        overruled = {place - len(line) - 1: wanted for place, wanted in overruled.items()}
    if not calls:
        raise Malformed("the tokens ran out before a call began; raise max_new_tokens")
    return calls, cut


def _closed_call(line: str, start: int, signature: Signature, overruled: Mapping[int, str], *, named: bool) -> Call:
    arguments: dict[str, Any] = {}
    left_out, forced = [], []
    while key := _KEY.match(line, start):
        slot = json.loads(key[1])
        argument = signature.arguments[slot]
        if argument.name in arguments:
            break
        left_out.append(argument.name)
        try:
            end = json.JSONDecoder().raw_decode(line, key.end())[1]
        except (ValueError, RecursionError):
            break
        if line[end - 1].isdigit() and line[end : end + 1] not in (",", " "):  # the number might have gone on
            break
        with suppress(Malformed):
            arguments |= signature.given({slot: parse(line[key.end() : end])}, named=named)
            left_out.pop()
            stopped = line[end - 1].isdigit() and overruled.get(end, "") not in ", }\n"  # as 5 for 50
            if stopped or any(key.end() <= place < end for place in overruled):
                forced.append(argument.name)
        start = end
    return Call(signature.name, arguments, [], line.strip(), cut=line[start:] != " }", left_out=left_out, forced=forced)


def _checked(call: Call, signature: Signature) -> Call:
    own = {argument.name: argument for argument in signature.arguments.values()}
    given = {
        name: value
        for name, value in (call.arguments or {}).items()
        if value != NO_PREFERENCE or NO_PREFERENCE in own[name].values.values()
    }
    broken = [name for name, value in given.items() if any(errors(value, signature.rules_of(own[name])))]
    arguments = {name: value for name, value in given.items() if name not in broken}
    missing = [name for name, argument in own.items() if argument.required and name not in arguments]
    missing += [name for name in signature.rules.get("required", ()) if name not in own]
    broken += [name for name in call.forced if name not in given]  # only giving no value fitted
    forced = [name for name in call.forced if name in arguments]
    call = replace(call, arguments=arguments, missing=missing, left_out=call.left_out + broken, forced=forced)
    # What is left are rules between arguments, such as that one of two must be given.
    between = (error for error in errors(arguments, signature.rules) if error.validator != "required" or error.path)
    if not missing and (error := next(between, None)):
        shown = json.dumps(arguments, ensure_ascii=False)
        return replace(call, arguments=None, fault=f'{shown} breaks the "{error.validator}" of {signature.name}')
    return call
