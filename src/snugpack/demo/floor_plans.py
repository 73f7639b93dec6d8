"""Made-up floor plans: a request in words, answered by JSON of room polygons."""

import random
from typing import Any

_WORDS = ["no", "one", "two", "three", "four", "five", "six", "seven"]
_BRIEF = (
    "Draw a floor plan as JSON. List every room with its type and the corners of its polygon, in metres, going "
    "anticlockwise from the lower left. Rooms must not overlap, and together they must fill a rectangle. Every plan "
    "has a living room and a kitchen. The plan needs "
)

Box = tuple[int, int, int, int]


def floor_plans(count: int, seed: int = 0) -> list[dict[str, Any]]:
    """Rows of ``prompt`` and ``completion``. As with real homes, most are small and a few are large."""
    rng = random.Random(seed)
    return [_floor_plan(rng) for _ in range(count)]


def _floor_plan(rng: random.Random) -> dict[str, Any]:
    bedrooms = rng.choices(range(1, 8), weights=[40, 28, 14, 8, 5, 3, 2])[0]
    bathrooms = rng.randint(1, bedrooms)
    kinds = ["living room", "kitchen", *["bedroom"] * bedrooms, *["bathroom"] * bathrooms]
    boxes: list[Box] = [(0, 0, 5 + len(kinds) + rng.randint(0, 2), 5 + len(kinds) // 2 + rng.randint(0, 2))]
    while len(boxes) < len(kinds):
        boxes += _divide(boxes.pop(0), rng)
        boxes.sort(key=lambda box: (box[0] - box[2]) * (box[3] - box[1]))  # largest first
    rooms = [
        {"type": kind, "polygon": [[left, bottom], [right, bottom], [right, top], [left, top]]}
        for kind, (left, bottom, right, top) in zip(kinds, boxes, strict=True)
    ]
    request = f"{_counted(bedrooms, 'bedroom')} and {_counted(bathrooms, 'bathroom')}"
    return {"prompt": f"{_BRIEF}{request}.\n", "completion": {"rooms": rooms}}


def _divide(box: Box, rng: random.Random) -> list[Box]:
    left, bottom, right, top = box
    share = rng.uniform(0.35, 0.65)
    if right - left >= top - bottom:
        wall = left + round(share * (right - left))
        return [(left, bottom, wall, top), (wall, bottom, right, top)]
    wall = bottom + round(share * (top - bottom))
    return [(left, bottom, right, wall), (left, wall, right, top)]


def _counted(count: int, noun: str) -> str:
    return f"{_WORDS[count]} {noun}{'s' * (count != 1)}"
