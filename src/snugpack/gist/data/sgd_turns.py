"""Dialogues of Schema-Guided Dialogue into records: one for each user turn that has something to write."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from snugpack.errors import SnugpackError
from snugpack.gist.data.documentation import NO_CALL, Documentation, Slot, with_cue, write_answer
from snugpack.gist.data.schemas import Json
from snugpack.gist.data.sgd_draws import Service, draw_groups, on_offer

FORMAT = 2  # format 1 has neither "others" nor the output "none"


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
class _Function:
    slots: dict[str, tuple[str, Slot]]  # by the name that dialogues use: the name in the record, and the slot
    described: Json


@dataclass(frozen=True)
class _Offer:
    functions: dict[str, _Function]
    alone: bool


def records(
    dialogue: Json, draw: int | None, split: str, services: dict[str, Service], how: Conversion
) -> Iterator[Json]:
    """Dialogues of one ``draw`` share their ids, names and other functions. Without one, each has its own."""
    said = []
    met: set[Service] = set()
    offers: dict[tuple[str, Service, int], _Offer] = {}
    for number, turn in enumerate(dialogue["turns"]):
        said.append(f"{turn['speaker']}: {turn['utterance']}")
        if turn["speaker"] != "USER" or not turn["frames"]:
            continue
        frame = turn["frames"][-1]
        met |= {services[one["service"]] for one in turn["frames"] if one["service"] in services}
        intent = frame["state"]["active_intent"]
        if intent == "NONE" and not how.no_calls:
            continue
        if frame["service"] not in services:
            raise SnugpackError(f"the service {frame['service']} is missing from {split}/schema.json.")
        service = services[frame["service"]]
        uid = f"{dialogue['dialogue_id']}:{number}"
        # The key leaves out the wording, so a sample has the same ids in SGD and in all of SGD-X.
        own = uid if how.shuffle == "sample" else dialogue["dialogue_id"]
        key = f"{how.seed} {split} {own if draw is None else draw}"
        known = (key, service, len(met))
        if known not in offers:
            groups = draw_groups(list(services.values()), key, how.other_functions, vary=how.no_calls)
            lot = random.Random(f"{key} {own} {service.name}") if how.other_functions and how.no_calls else None
            offers[known] = _Offer(_offered(on_offer(groups, service, met, lot), service, key, how), groups.alone)
        if intent != "NONE" and intent not in service.intents:
            raise KeyError(intent)
        call = _call(offers[known], intent, frame["state"]["slot_values"], service)
        if call:
            text = " ".join(said)
            where = {"dialogue_id": dialogue["dialogue_id"], "turn": number, "seen": service.seen, "format": FORMAT}
            where |= {} if draw is None else {"draw": draw}
            yield {"uid": uid, "input": with_cue(text) if how.add_prompt else text, **call, **where}


def _offered(group: list[Service], own: Service, key: str, how: Conversion) -> dict[str, _Function]:
    """The functions of ``own`` by their intents, and then those of the group's other services."""
    rng = random.Random(f"{key} {group[0].name} offer")
    numbers = iter(rng.sample(range(1000), 1000)) if rng.random() < how.meaningless_names else None
    made = {one: _functions(one, random.Random(f"{key} {one.name}"), how, numbers) for one in group}
    functions = made.pop(own, {})
    others = [(f"{one.name} {intent}", function) for one, some in made.items() for intent, function in some.items()]
    for label, function in rng.sample(others, len(others)):
        if all(function.described["function"] != one.described["function"] for one in functions.values()):
            functions[label] = function
    return functions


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
