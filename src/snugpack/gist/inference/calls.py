"""What the model wrote, as calls that fit their schemas."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from os.path import commonprefix
from typing import Any

from snugpack.gist.data.documentation import NO_CALL, STRING
from snugpack.gist.data.signature import NO_PREFERENCE, Argument, Malformed, Signature, parse, read_calls
from snugpack.gist.data.validation import errors
from snugpack.gist.formatter import Formatter
from snugpack.gist.inference import backslashes

_OPENING = re.compile(rf" ?(?:({STRING}): )?\{{")
_ESCAPE = re.compile(r"\\.")
_KEY = re.compile(rf",? ({STRING}): ")

_CUT = "the tokens ran out; raise max_new_tokens"


@dataclass(frozen=True)
class Call:
    """A model's answer. ``calls`` lists its calls, and ``name`` and all that concerns arguments are the first's.

    If it chose no tool, ``name`` and ``arguments`` are ``None``. If a call is not valid, not whole or not what the
    model meant, ``arguments`` is ``None`` and ``fault`` says why.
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
    partial: dict[str, Any] | None = field(default=None, compare=False)  # under a fault, the arguments that are sound


def read_answer(
    text: str,
    signatures: Sequence[Signature],
    *,
    named: bool,
    constrained: bool,
    cut: bool = False,
    overruled: Mapping[int, str] | None = None,
    said: str = "",
    chooses: bool = True,
) -> Call:
    """Arguments are as the model gave them, ``dontcare`` included. With ``cut``, more calls might have followed.

    ``overruled`` has the character that the model wanted, at each place in ``text`` where it had to write another.
    ``said`` is what the user said, whose backslashes stay backslashes. Unless the model ``chooses``, its caller
    has named the tool, so that it does not matter which one it wanted.
    """
    own = backslashes.marked(text, said)
    try:
        if constrained:
            calls, cut = _closed_calls(own, signatures, cut, overruled or {}, named=named, chooses=chooses)
        else:
            read = read_calls(backslashes.as_json(own), signatures, named=named)
            calls = [Call(one.name, given, [], text) for one, given in read]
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


def checked(answer: Call, signatures: Sequence[Signature], *, no_preference: bool | None = False) -> Call:
    """Return the answer with only what the tools' schemas allow. ``no_preference`` is that of the model's scheme."""
    if answer.fault:
        return answer
    by_name = {signature.name: signature for signature in signatures}
    calls = [_checked(call, by_name[str(call.name)], no_preference) for call in answer.calls]
    return _joined(calls, answer.text, answer.cut)


def safe(answer: Call) -> Call:
    """Return the checked answer with a fault, and no arguments, wherever a program must not run it."""
    if answer.fault and not answer.calls:
        return answer
    joined = _joined(list(map(_with_fault, answer.calls)), answer.text, answer.cut)
    fault = joined.fault or (_CUT if joined.cut else None)
    return replace(joined, arguments=None, fault=fault) if fault else joined


def _with_fault(call: Call) -> Call:
    flaws = {
        "the model wanted another value than is allowed for": call.forced,
        "no whole value that fits the schema was written for": call.left_out,
        "it lacks the required": [name for name in call.missing if name not in call.left_out],
    }
    faults = [f"{flaw} {', '.join(names)}" for flaw, names in flaws.items() if names]
    fault = _CUT if call.cut else "; ".join(faults) or call.fault
    if not fault:
        return call
    sound = {name: value for name, value in (call.arguments or {}).items() if name not in call.forced}
    return replace(call, arguments=None, fault=fault, partial=sound)


def _joined(calls: list[Call], text: str, cut: bool) -> Call:
    first = calls[0] if calls else Call(None, None, [], text)
    return replace(first, text=text, cut=cut, calls=calls, fault=next((c.fault for c in calls if c.fault), None))


def _closed_calls(
    text: str, signatures: Sequence[Signature], cut: bool, overruled: Mapping[int, str], *, named: bool, chooses: bool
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
            if named and chooses and any(opening.start(1) < place < opening.end(1) for place in overruled):
                calls[-1] = replace(calls[-1], fault="the model wanted a tool that is not on offer")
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
            end = json.JSONDecoder().raw_decode(_ESCAPE.sub("..", line), key.end())[1]  # a wrong one ends no value
        except (ValueError, RecursionError):
            break
        if line[end - 1].isdigit() and line[end : end + 1] not in (",", " "):  # the number might have gone on
            break
        with suppress(Malformed):
            arguments |= signature.given({slot: parse(backslashes.as_json(line[key.end() : end]))}, named=named)
            left_out.pop()
            stopped = line[end - 1].isdigit() and overruled.get(end, "") not in ", }\n"  # as 5 for 50
            if stopped or any(key.end() <= place < end for place in overruled):
                forced.append(argument.name)
        start = end
    text = backslashes.as_written(line.strip())
    return Call(signature.name, arguments, [], text, cut=line[start:] != " }", left_out=left_out, forced=forced)


def _checked(call: Call, signature: Signature, no_preference: bool | None) -> Call:
    own, written = {argument.name: argument for argument in signature.arguments.values()}, call.arguments or {}
    broken = [name for name, value in written.items() if any(errors(value, signature.rules_of(own[name])))]
    marks = [name for name, value in written.items() if _is_mark(value, own[name])]
    if no_preference is False:
        unsaid = []
        broken += [name for name in marks if own[name].values and name not in broken]
    else:  # if nobody knows whether the model has learnt that mark, it is in doubt wherever it would fit as text
        unsaid = [name for name in marks if no_preference or name in broken or own[name].values]
        broken = [name for name in dict.fromkeys([*broken, *marks]) if name not in unsaid]
    arguments = {name: value for name, value in written.items() if name not in (*broken, *unsaid)}
    missing = [name for name, argument in own.items() if argument.required and name not in arguments]
    missing += [name for name in signature.rules.get("required", ()) if name not in own]
    broken += [name for name in call.forced if name not in (*arguments, *broken)]  # only giving no value fitted
    forced = [name for name in call.forced if name in arguments]
    call = replace(call, arguments=arguments, missing=missing, left_out=call.left_out + broken, forced=forced)
    # What is left are rules between arguments, such as that one of two must be given.
    between = (error for error in errors(arguments, signature.rules) if error.validator != "required" or error.path)
    if not missing and (error := next(between, None)):
        shown = json.dumps(arguments, ensure_ascii=False)
        return replace(call, arguments=None, fault=f'{shown} breaks the "{error.validator}" of {signature.name}')
    return call


def _is_mark(value: Any, argument: Argument) -> bool:
    """Whether this is SGD's word for no preference, and not one of the argument's listed values."""
    return value == NO_PREFERENCE and NO_PREFERENCE not in argument.values.values()
