"""From a sequence's opening to what its sampler must obey: a grammar, a thinking budget, or both."""

from functools import cached_property

from draftwire.engine.sampling.draws import Constraint
from draftwire.engine.sampling.isolated_grammar import IsolatedGrammars
from draftwire.engine.sampling.thinking import ThinkingLimit
from draftwire.info import TokenizerBundle
from draftwire.sampling import Opening
from draftwire.spelling import Spelling


class Constraints:
    def __init__(self, tokenizer: TokenizerBundle, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._grammars = IsolatedGrammars(tokenizer, vocab_size)

    def build(self, opening: Opening) -> Constraint:
        """For an opening that is `constrained`, as at the end of its prompt. It blocks, so call it on a thread."""
        if not opening.thinking_budget:
            return self._grammars.build(opening.sampling, opening.frame)
        grammar = self._grammars.build(opening.sampling, opening.frame) if opening.has_grammar else None
        return ThinkingLimit(opening.thinking_budget, self._spelling, grammar)

    def close(self) -> None:
        self._grammars.close()

    @cached_property
    def _spelling(self) -> Spelling:
        return Spelling.read(self._tokenizer.tokenizer_json, self._vocab_size)
