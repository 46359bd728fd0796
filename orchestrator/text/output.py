"""The one stage between tokens and replies: text, then stop strings, then reasoning, content and calls."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from draftwire.generation import Infill, Part
from orchestrator.text.detokenizer import Detokenizer
from orchestrator.text.infill.lines import LineLimits
from orchestrator.text.parsing.markers import Markers
from orchestrator.text.parsing.parser import Parser, Syntax
from orchestrator.text.stops import StopStrings
from orchestrator.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class OutputOptions:
    syntax: Syntax = field(default_factory=Syntax)
    skip_special_tokens: bool = True
    include_stop: bool = False
    infill: Infill | None = None


class Output:
    def __init__(self, vocabulary: Vocabulary, prompt: Sequence[int], stops: Sequence[str], options: OutputOptions):
        self.reasoning_tokens = 0
        self._options = options
        self._specials = vocabulary.specials
        parsed = self._specials.named_in(options.syntax.patterns)
        self._markers = markers = Markers(parsed | self._specials.named_in(stops))
        # Those that only a stop string needed to see.
        hidden = markers.by_token.keys() - parsed.keys() if options.skip_special_tokens else ()
        self._hidden = {ord(markers.by_token[token]): None for token in hidden}
        self._detokenizer = Detokenizer(vocabulary.tokenizer, prompt, self._specials.tokens)
        self._stops = StopStrings(list(dict.fromkeys([*stops, *map(markers.mark, stops)])), options.include_stop)
        self._parser = Parser(options.syntax, markers)
        infill = options.infill
        self._lines = infill and LineLimits(infill.min_indent, infill.max_milliseconds)

    @property
    def at_line_limit(self) -> bool:
        return bool(self._lines and self._lines.reached)

    @property
    def stop_string(self) -> str:
        """The one that has ended the output, if any."""
        return self._markers.spell(self._stops.match)

    def push(self, token: int, *, is_stop: bool, is_last: bool, may_stop: bool) -> list[Part]:
        text = self._text(token) if self._options.include_stop or not is_stop else ""
        if is_last:
            text += self._detokenizer.flush()
        if may_stop:
            text = self._stops.push(text)
        if is_last:
            text += self._stops.flush()
        if self._lines:
            text = self._lines.push(text)
            is_last = is_last or self._lines.reached
        was_thinking = self._parser.thinking
        parts = self._parser.push(text.translate(self._hidden), is_last or self._stops.found)
        self.reasoning_tokens += was_thinking or self._parser.thinking
        return parts

    def _text(self, token: int) -> str:
        text, special = self._detokenizer.push(token), self._specials.tokens.get(token)
        if token in self._markers.by_token:
            return text + self._markers.by_token[token]
        return text + special.content if special and not self._options.skip_special_tokens else text
