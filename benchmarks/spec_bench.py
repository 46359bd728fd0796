"""Which of Spec-Bench's questions each benchmark uses."""

import json
from collections.abc import Iterable
from pathlib import Path

from orchestrator.bench.prompts import BenchPrompt

# One for each task. The planner's constants were chosen on these.
TUNING = (122, 162, 261, 322, 402, 509)
# The first and the last of the same tasks.
HELD_OUT = (121, 130, 161, 240, 241, 320, 321, 400, 401, 480, 481, 560)
SUMMARIZATION = range(241, 321, 8)
SHORT = range(331, 363)


class SpecBench:
    def __init__(self, path: Path) -> None:
        questions = map(json.loads, path.read_text(encoding="utf-8-sig").splitlines())
        self._prompts = {each["question_id"]: BenchPrompt(each["category"], each["turns"][0]) for each in questions}

    def take(self, ids: Iterable[int]) -> list[BenchPrompt]:
        try:
            return [self._prompts[number] for number in ids]
        except KeyError as error:
            raise SystemExit(f"--prompts has no question {error}: it must be Spec-Bench's question.jsonl") from None
