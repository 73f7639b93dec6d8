"""Dialogues of Schema-Guided Dialogue into records: one for each user turn that has something to write."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from snugpack.errors import SnugpackError
from snugpack.gist.data.documentation import NO_CALL, Documentation, Slot, with_cue, write_answer

FORMAT = 2  # which adds "others", and the output "none". A record without those is still written as format 1
_WITHHELD = 0.1  # the share of dialogues whose own functions are not on offer, so that no call fits
_ALONE = 0.3  # the share that are offered a single function, whether or not it fits

Json = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Conversion:
    dataset_name: Literal["sgd", "sgd_x"] = "sgd"
    use_index: bool = False
    json_instruction: bool = False
    add_prompt: Literal["v1"] | None = None
    shuffle: Literal["dialogue", "sample"] = "dialogue"
    seed: int = 0
    other_functions: int = 0
    no_calls: bool = False
    meaningless_names: float = 0.0
    dialogues_per_draw: int = 1


@dataclass(frozen=True)
class Service:
    """A service under the names that dialogues use, and as it is worded for the model."""

    original: Json
    worded: Json
    seen: bool | None


@dataclass(frozen=True)
class _Function:
    slots: dict[str, tuple[str, Slot]]  # by the name that dialogues use: the name in the record, and the slot
    described: Json


@dataclass(frozen=True)
class _Offer:
    functions: dict[str, _Function]
    alone: bool  # a turn is offered only the function that fits, or else the first


def records(
    dialogue: Json, group: list[Json], split: str, services: dict[str, Service], how: Conversion
) -> Iterator[Json]:
    """``group`` holds the dialogues that share this one's draw of ids, names and other functions."""
    said = []
    offers: dict[str, _Offer] = {}
    for number, turn in enumerate(dialogue["turns"]):
        said.append(f"{turn['speaker']}: {turn['utterance']}")
        if turn["speaker"] != "USER" or not turn["frames"]:
            continue
        frame = turn["frames"][-1]
        if (intent := frame["state"]["active_intent"]) == "NONE" and not how.no_calls:
            continue
        if frame["service"] not in services:
            raise SnugpackError(f"the service {frame['service']} is missing from {split}/schema.json.")
        service = services[frame["service"]]
        uid = f"{dialogue['dialogue_id']}:{number}"
        # The key leaves out the wording, so a sample has the same ids in SGD and in all of SGD-X.
        key = f"{how.seed} {split} {uid if how.shuffle == 'sample' else group[0]['dialogue_id']} {frame['service']}"
        if key not in offers:
            offers[key] = _offer(service, _strangers(group, services) if how.other_functions else [], key, how)
        if intent != "NONE" and all(intent != known["name"] for known in service.original["intents"]):
            raise KeyError(intent)
        if call := _call(offers[key], intent, frame["state"]["slot_values"], service):
            text = " ".join(said)
            version = FORMAT if "others" in call or call["output"] == NO_CALL else 1
            where = {"dialogue_id": dialogue["dialogue_id"], "turn": number, "seen": service.seen, "format": version}
            yield {"uid": uid, "input": with_cue(text) if how.add_prompt else text, **call, **where}


def _strangers(dialogues: list[Json], services: dict[str, Service]) -> list[Service]:
    """Those of other domains than the dialogues'. Hotels_2 could do what was asked of Hotels_1."""
    frames = (frame for dialogue in dialogues for turn in dialogue["turns"] for frame in turn["frames"])
    domains = {frame["service"].partition("_")[0] for frame in frames}
    return [one for name, one in services.items() if name.partition("_")[0] not in domains and one.original["intents"]]


def _offer(service: Service, strangers: list[Service], key: str, how: Conversion) -> _Offer:
    """The service's functions by their intents, and then those of the strangers that are drawn.

    Offers where no call fits look like all others. If they were smaller, a model would learn to count the functions.
    """
    rng = random.Random(f"{key} offer")
    numbers = iter(rng.sample(range(1000), 1000)) if rng.random() < how.meaningless_names else None
    functions = _functions(service, random.Random(key), how, numbers)
    count, alone = how.other_functions, False
    if strangers and how.no_calls:
        count, alone = rng.randint(0, count), rng.random() < _ALONE
        if rng.random() < _WITHHELD:
            stand_in = rng.choice(strangers)
            own = list(_functions(stand_in, rng, how, numbers).values())
            functions = {f"stand-in {n}": one for n, one in enumerate(rng.sample(own, len(own)))}
            strangers = [other for other in strangers if other is not stand_in]
    pool = [(other, intent["name"]) for other in strangers for intent in other.original["intents"]]
    for other, intent in rng.sample(pool, min(len(pool), count)):
        function = _functions(other, rng, how, numbers)[intent]
        if all(function.described["function"] != one.described["function"] for one in functions.values()):
            functions[f"{other.original['service_name']} {intent}"] = function
    return _Offer(functions, alone=alone or not how.other_functions)


def _functions(
    service: Service, rng: random.Random, how: Conversion, numbers: Iterator[int] | None
) -> dict[str, _Function]:
    """With ``numbers``, functions are named by those and arguments by their places."""
    original, worded = service.original, service.worded
    drawn = {}
    for n, place in enumerate(rng.sample(range(len(worded["slots"])), len(worded["slots"]))):
        entry = worded["slots"][place]
        allowed = entry["possible_values"] if entry["is_categorical"] else []
        shuffled = enumerate(rng.sample(allowed, len(allowed)))
        values = tuple((f"s{n}.{m}" if how.use_index else value, value) for m, value in shuffled)
        name = entry["name"] if numbers is None else f"s{n}"
        slot = Slot(f"s{n}" if how.use_index else name, entry["description"].strip(), values)
        drawn[original["slots"][place]["name"]] = name, slot
    functions = {}
    for intent, function in zip(original["intents"], worded["intents"], strict=True):
        wanted = {*intent["required_slots"], *intent["optional_slots"]}
        slots = {name: pair for name, pair in drawn.items() if name in wanted}
        documentation = Documentation(function["description"].strip(), tuple(slot for _, slot in slots.values()))
        instruction = documentation.as_json(worded["description"]) if how.json_instruction else documentation.as_line()
        name = function["name"] if numbers is None else f"f{next(numbers)}"
        names = {slot.id: real for real, slot in slots.values()}
        functions[intent["name"]] = _Function(slots, {"instruction": instruction, "function": name, "names": names})
    return functions


def _call(offer: _Offer, intent: str, state: Json, service: Service) -> Json | None:
    function = offer.functions.get(intent) or next(iter(offer.functions.values()))
    answer, parameters = {}, {}
    for name, forms in state.items():
        if intent in offer.functions and name in function.slots:
            real, slot = function.slots[name]
            ids = {value: key for key, value in slot.values}
            answer[slot.id] = ids[forms[0]] if ids and forms[0] != "dontcare" else forms[0]
            parameters[real] = forms
    if intent in offer.functions and not answer:
        return None
    others = [one.described for one in offer.functions.values() if one is not function and not offer.alone]
    return {
        "instruction": function.described["instruction"],
        "output": write_answer(answer) if answer else NO_CALL,
        "service": service.worded["service_name"],
        "function": function.described["function"],
        "parameters": parameters,
        "names": function.described["names"],
    } | ({"others": others} if others else {})
