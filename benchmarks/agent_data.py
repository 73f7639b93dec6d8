"""Agent episodes behind a 3,000-token system prompt. The prompt lists BFCL's tools, and the episodes are Glaive's."""

import json
from typing import Any

from benchmarks import harness
from benchmarks.harness import Row
from snugpack.plan.sample import TokenPath

PROMPT, LONGEST_EPISODE = 3000, 1000


class Corpus:
    """``scale`` shortens everything, for a quick check that this file runs."""

    def __init__(self, layers: int, scale: float, tokenizer: Any = None) -> None:
        self.size, self.scale = harness.vocabulary(layers), scale
        self._tokenizer = tokenizer or harness.smol_tokenizer()
        lines = harness.data_file("bfcl.jsonl").read_text("utf-8").splitlines()[:60]
        tools = "\n".join(json.dumps(tool) for line in lines for tool in json.loads(line)["tools"])
        self.prompt = self._turn("system", f"You can call these tools.\n{tools}")[: int(PROMPT * scale)]
        chats = json.loads(harness.data_file("tool-calls-sharegpt.json").read_text("utf-8"))
        turns = (
            [(turn["from"], self._turn(turn["from"], turn["value"])) for turn in c["conversations"]] for c in chats
        )
        self.episodes = [own for own in turns if sum(len(tokens) for _, tokens in own) <= LONGEST_EPISODE * scale]

    def rows(self, count: int, *, by_turn: bool) -> list[Row]:
        """Whole episodes with all the model's turns supervised, or a row for each of those turns."""
        rows = []
        for episode in self.episodes:
            tokens, labels = self.prompt, [-100] * len(self.prompt)
            for speaker, own in episode:
                speaks = speaker in ("gpt", "function_call")
                labels = ([-100] * len(tokens) if by_turn else labels) + (own if speaks else [-100] * len(own))
                tokens = tokens + own
                rows += [TokenPath.causal(tokens, labels)] * (by_turn and speaks)
            rows += [TokenPath.causal(tokens, labels)] * (not by_turn)
        return [harness.folded(path, self.size) for path in rows[:count]]

    def pairs(self, count: int, prompt: int, answer: int) -> list[list[Row]]:
        """Answers are stretches of episodes. They are equally long, so that TRL needs no padding."""
        text = [token for episode in self.episodes for _, own in episode for token in own]
        start, length = self.prompt[: int(prompt * self.scale)], int(answer * self.scale)
        answers = (text[n * length :][:length] for n in range(2 * count))
        rows = [harness.folded(TokenPath.causal(start + a, [-100] * len(start) + a), self.size) for a in answers]
        return [rows[n : n + 2] for n in range(0, len(rows), 2)]

    def _turn(self, speaker: str, text: str) -> list[int]:
        tokens = self._tokenizer(f"<|im_start|>{speaker}\n{text}<|im_end|>\n", verbose=False).input_ids
        return tokens if speaker == "system" else tokens[: max(2, int(len(tokens) * self.scale))]
