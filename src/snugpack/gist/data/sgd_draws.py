"""Which dialogues of Schema-Guided Dialogue share their documentation, and which services are on offer together.

A draw divides all services into groups. A dialogue is offered its service's group, so that a function which one
dialogue calls is a wrong choice in another, and is computed once for both.
"""

import random
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from snugpack.gist.data.schemas import Json

_WITHHELD = 0.1  # the share of dialogues that are offered another group, so that no call fits
_ALONE = 0.3  # the share of draws that offer a single function, whether or not it fits


@dataclass(frozen=True, eq=False)
class Service:
    """A service under the names that dialogues use, and as it is worded for the model."""

    original: Json
    worded: Json
    seen: bool | None

    @cached_property
    def name(self) -> str:
        return str(self.original["service_name"])

    @cached_property
    def intents(self) -> set[str]:
        return {intent["name"] for intent in self.original["intents"]}

    def is_like(self, other: "Service") -> bool:
        """Hotels_2 could do what was asked of Hotels_1, and Media_1 has a FindMovies as Movies_1 does."""
        return self.name.partition("_")[0] == other.name.partition("_")[0] or bool(self.intents & other.intents)


@dataclass(frozen=True)
class Draw:
    groups: list[list[Service]]
    alone: bool  # a turn is offered only the function that fits, or else the first


def number_draws(openers: Mapping[str, str], size: int, seed: int) -> dict[str, int]:
    """Each dialogue's draw, from its id and first service. A draw has ``size`` dialogues of each that has some left."""
    by_service = defaultdict(list)
    for dialogue, service in openers.items():
        by_service[service].append(dialogue)
    return {
        dialogue: place // size
        for dialogues in by_service.values()
        for place, dialogue in enumerate(random.Random(seed).sample(dialogues, len(dialogues)))
    }


def draw_groups(services: list[Service], key: str, others: int, *, vary: bool) -> Draw:
    """Beside its own functions, no service is offered with more than ``others``."""
    if not others:
        return Draw([[service] for service in services], alone=True)
    rng = random.Random(f"{key} groups")
    alone = vary and rng.random() < _ALONE
    others = 0 if alone else rng.randint(0, others) if vary else others

    def fits(service: Service, group: list[Service]) -> bool:
        sizes = [len(one.original["intents"]) for one in (service, *group)]
        return sum(sizes) - min(sizes) <= others and not any(map(service.is_like, group))

    groups: list[list[Service]] = []
    for service in rng.sample(services, len(services)):
        if others and (group := next((group for group in groups if fits(service, group)), None)):
            group.append(service)
        else:
            groups.append([service])
    return Draw(groups, alone)


def on_offer(draw: Draw, own: Service, met: set[Service], lot: random.Random | None) -> list[Service]:
    """No stranger is like a service that the dialogue has ``met``. With a ``lot``, ``own`` may be withheld.

    Offers where no call fits look like all others. If they were smaller, a model would learn to count the functions.
    """
    group = next(group for group in draw.groups if own in group)
    if lot and lot.random() < _WITHHELD:
        unlike = [some for some in draw.groups if not any(one.is_like(other) for one in some for other in met)]
        weighted = [some for some in unlike for one in some if one.intents]
        if weighted:
            return lot.choice(weighted)
    return [one for one in group if one is own or not any(map(one.is_like, met))]
