"""The requests that tools are learnt on: the user's own, and prompts on which the model writes more."""

import json
import random
from collections.abc import Iterator

from snugpack.data.examples import Chat, Example, Message, Plain
from snugpack.data.files.find import source_of
from snugpack.data.formats import column_names, recognise_samples, with_answer, with_formats
from snugpack.data.reading import findings_for
from snugpack.errors import SnugpackError
from snugpack.gist.data.schemas import Json
from snugpack.gist.data.signature import Argument
from snugpack.gist.learnt.definitions import Definition
from snugpack.gist.learnt.prompts import Prompts
from snugpack.settings.data import Data

_MOST_OWN = 100_000  # requests in a user's files
_STYLES = ("a short command", "a polite question", "a casual message", "a full sentence that says why it is needed")
OPENINGS = ("I'd like to", "I need to", "Help me", "I want to", "Can you help me", "Let's")
"""A request is begun for the model, since a small one would otherwise speak as the assistant."""
_TOPICS = (
    *("greeting someone", "thanking someone", "saying goodbye", "history", "an animal", "a feeling", "a poem"),
    *("friendship", "what a word means", "a famous book", "how the body works", "asking for a joke"),
)
_EXAMPLES = (
    (
        "rent_bicycle: Rents a bicycle from a station.\n- station: Where to pick it up\n- hours = 3: For how long",
        "I'd like to rent a bike at Harbour Square for 3 hours.",
    ),
    (
        "ship_parcel: Sends a parcel.\n- kg = 12.5: Its weight\n- speed = express: How fast\n- recipient: Who gets it",
        "Help me send a parcel of 12.5 kg to Maria Lopez, by express.",
    ),
)


def own_requests(data: Data, prompts: Prompts) -> list[list[Message]]:
    """Return each chat up to each turn that an assistant answers. Its answers are the model's to give."""
    if not data.train:
        return []
    source = source_of(data, "train")
    findings, requests = findings_for(source, data), dict[str, list[Message]]()
    rows = map(with_answer, source.rows(column_names(data), data.sample_by, findings))
    for row, layout in with_formats(rows, data, recognise_samples):
        with row:
            for messages in _asked(layout.read(row)[0]):
                prompts.tokens(messages, [0])  # which refuses what the template does
                requests[json.dumps(messages)] = messages
        if len(requests) > _MOST_OWN:
            raise SnugpackError(f"{source.name} has over {_MOST_OWN:,} requests. A few dozen for each tool are plenty.")
    if findings.bad and not findings.skip:
        raise findings.refusal()
    if not requests:
        raise SnugpackError(f"{source.name} has no request.")
    return list(requests.values())


def asking_for_request(definition: Definition, rng: random.Random) -> list[Message]:
    """Return a chat whose next turn is a request for this tool, with its required arguments and some others."""
    function, arguments = definition.offered["function"], definition.signature.arguments.values()
    properties = function["parameters"].get("properties") or {}
    lines = [f"{definition.name}: {function['description']}"]
    for argument in arguments:
        if argument.required or rng.random() < 0.5:
            schema = properties.get(argument.name)
            schema = schema if isinstance(schema, dict) else {}
            value = _value_for(argument, schema, rng)
            hint = "" if value is None else f" = {value}"
            lines.append(f"- {argument.name}{hint}: {schema.get('description', '')}".rstrip())
    turns: list[Message] = []
    for tool, request in _EXAMPLES:
        turns += [_asking(tool, _STYLES[1]), {"role": "assistant", "content": request}]
    return [*turns, _asking("\n".join(lines), rng.choice(_STYLES))]


def asking_for_small_talk() -> list[list[Message]]:
    """Return chats whose next turn is a message that needs no tool."""
    ask = "Write one short message that a user might send to a chatbot, on this theme: {}. Write only the message."
    example = [
        {"role": "user", "content": ask.format("the sea")},
        {"role": "assistant", "content": "Why is the sea salty?"},
    ]
    return [[*example, {"role": "user", "content": ask.format(topic)}] for topic in _TOPICS * 2]


def _value_for(argument: Argument, schema: Json, rng: random.Random) -> object:
    """Draw a listed value or a number, which a small model would leave out. Any other value is left to it."""
    if argument.values and argument.types != ["boolean"]:
        return rng.choice(list(argument.values))
    if not {"integer", "number"} & set(argument.types):
        return None
    bounds = [bound for bound in map(schema.get, ("minimum", "maximum")) if isinstance(bound, int | float)]
    value = rng.uniform(*bounds) if len(bounds) == 2 else rng.uniform(1, rng.choice([10, 100, 500]))
    return round(value) if "integer" in argument.types or value > 10 else round(value, 1)


def _asking(tool: str, style: str) -> Message:
    task = f"Write what a user who needs this tool would say, as {style}."
    return {"role": "user", "content": f"{tool}\n\n{task} Say every value, and make up those that are missing."}


def _asked(example: Example) -> Iterator[list[Message]]:
    if isinstance(example, Plain):
        text = example.completion if example.prompt is None else example.prompt
        if text.strip():
            yield [{"role": "user", "content": text}]
        return
    if not isinstance(example, Chat) or example.pictures:
        raise SnugpackError("tools are learnt on requests and chats in text.")
    roles = [*(message["role"] for message in example.messages), "assistant"]
    for end in range(1, len(roles)):
        if roles[end] == "assistant" and roles[end - 1] in ("user", "tool"):
            yield example.messages[:end]
