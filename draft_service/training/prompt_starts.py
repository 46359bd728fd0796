"""How an invented prompt starts. Left to itself, a model makes small talk, and a head then learns only that."""

import random
import re

from tokenizers import Tokenizer

_WORD = re.compile(r" [^\W\d_]{4,}")  # a token that is a whole word, or starts one
# What assistants are commonly asked for. A word from the vocabulary fills the gap.
_TASKS = (
    *("What is", "What does {}", "Who", "When did", "Where", "Why do", "How does {}", "Which of"),
    *("Explain {}", "Describe the history of", "Compare {}", "List", "Give me advice on"),
    *("Write a Python function that", "Write a program to", "Implement", "Fix this code:\n```", "Write a SQL query"),
    *("Solve", "Calculate the", "A {} costs", "There are", "If a", "Find the number of"),
    *("Write a story about {}", "Write an email", "Write a news article about {}", "Write an essay on {}"),
    *("Summarize this text:\n\n{}", "Rewrite this paragraph:\n\n{}", "Translate", "Read this and answer:\n\nThe {}"),
)


class PromptStarts:
    def __init__(self, tokenizer: Tokenizer) -> None:
        texts = tokenizer.decode_batch([[token, token] for token in range(tokenizer.get_vocab_size())])
        # Some decoders drop the space that starts a text, which the second copy keeps.
        words = (text[len(text) // 2 :] for text in texts)
        self._words = [word.strip() for word in words if _WORD.fullmatch(word)] or ["this"]

    def choose(self, seed: int) -> str:
        """A task, any word, or nothing."""
        chance = random.Random(seed)
        word = chance.choice(self._words)
        return chance.choices([chance.choice(_TASKS).format(word), word.capitalize(), ""], [6, 3, 1])[0]
