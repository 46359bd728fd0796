"""Which of Spec-Bench's questions each benchmark uses."""

import json
from collections.abc import Iterable
from pathlib import Path

from draftwire.process.prompt_file import FilePrompt

# One for each task. The planner's constants were chosen on these.
TUNING = (122, 162, 261, 322, 402, 509)
_TASKS = range(121, 131), range(161, 241), range(241, 321), range(321, 401), range(401, 481), range(481, 561)
# Four of each of the same tasks, evenly spaced. Each six in a row have one of every task.
HELD_OUT = tuple(task[(len(task) - 1) * third // 3] for third in (0, 3, 1, 2) for task in _TASKS)
# Those of them that have a short prompt: all but the summaries and RAG.
HELD_OUT_SHORT = tuple(number for number in HELD_OUT if number not in (*_TASKS[2], *_TASKS[5]))
# News articles that are in neither set, to join into long texts.
ARTICLES, TUNING_ARTICLES = range(294, 320), range(268, 293)
SHORT = range(331, 363)


class SpecBench:
    def __init__(self, path: Path) -> None:
        questions = map(json.loads, path.read_text(encoding="utf-8-sig").splitlines())
        self._prompts = {each["question_id"]: FilePrompt(each["category"], each["turns"][0]) for each in questions}

    def take(self, ids: Iterable[int]) -> list[FilePrompt]:
        try:
            return [self._prompts[number] for number in ids]
        except KeyError as error:
            raise SystemExit(f"--prompts has no question {error}: it must be Spec-Bench's question.jsonl") from None

    def articles(self, ids: Iterable[int]) -> str:
        return "\n\n".join(prompt.text.removeprefix("Summarize: ") for prompt in self.take(ids))
