"""A small generated task, for the debug recipe. It can be solved only by reading the documentation."""

import random
from typing import Any

from snugpack.gist.data.documentation import Documentation, Slot, write_answer

_CHOICES = {"Colour": ["red", "green", "blue", "black"], "Size": ["small", "medium", "large"]}


def toy_records(count: int, key: str) -> list[dict[str, Any]]:
    """Orders of a shirt, in dialogues of two turns whose ids are shuffled anew each time."""
    rng = random.Random(key)
    records: list[dict[str, Any]] = []
    for dialogue in range((count + 1) // 2):
        slots = [
            Slot(f"s{n}", name, tuple((f"s{n}.{m}", value) for m, value in enumerate(rng.sample(values, len(values)))))
            for n, (name, values) in enumerate(rng.sample(list(_CHOICES.items()), len(_CHOICES)))
        ]
        instruction = Documentation("Order a shirt", tuple(slots)).as_json("A shop")
        said, state = "USER:", {}
        for turn, slot in enumerate(rng.sample(slots, len(slots))):
            state[slot.id], value = rng.choice(slot.values)
            said += f" SYSTEM: And? USER: {value}" if turn else f" {value}"
            record: dict[str, Any] = {"uid": f"{key}_{dialogue}:{2 * turn}", "function": "order_shirt", "seen": True}
            record["names"] = {slot.id: slot.description.lower() for slot in slots}
            records.append(record | {"instruction": instruction, "input": said, "output": write_answer(state)})
    return records[:count]
