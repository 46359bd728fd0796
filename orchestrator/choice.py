"""The truth about one choice of one request: its tokens, and the chunks that the client gets for them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from draftwire.generation import Acceptance, Chunk, Echo, Finish, FinishReason, Part, Usage, text_of
from draftwire.prediction import Follower, Prediction
from draftwire.sampling import Opening
from draftwire.verdict import Logprob, TokenLogprobs, Verdict
from orchestrator.text.output import Output, OutputOptions
from orchestrator.text.parsing.parser import joined
from orchestrator.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class ChoiceOptions:
    output: OutputOptions = field(default_factory=OutputOptions)
    echo: str | None = None  # the prompt's text, if the prompt is to be sent back
    prediction: Prediction | None = None
    fills_context: bool = False  # the context is what limits its length, and not `max_tokens`
    prompt_only: bool = False  # the round that runs the prompt gives a token, which is then dropped
    speculative_tokens: int | None = None  # the length of every round's chain, if the request fixes it
    metadata: tuple[tuple[str, str], ...] = ()  # for the choice's streams to the services


class Choice:
    def __init__(
        self,
        name: str,
        index: int,
        opening: Opening,
        stops: Sequence[str],
        vocabulary: Vocabulary,
        options: ChoiceOptions | None = None,
    ) -> None:
        self.name = name
        self.tokens = list(opening.tokens)
        self.max_length = opening.max_length
        self._index = index
        self._opening = opening
        self._vocabulary = vocabulary
        self.options = options = options or ChoiceOptions()
        self._output = Output(vocabulary, opening.tokens, stops, options.output)
        self._follower = Follower(options.prediction) if options.prediction else None
        self._acceptance = Acceptance()
        self._cached_tokens = 0
        self.generated = len(opening.tokens) - opening.prompt_length

    def opening(self) -> Opening:
        """What a service needs to take up the sequence from here."""
        unscored = None if self.generated else self._opening.prompt_logprobs
        return replace(self._opening, tokens=tuple(self.tokens), prompt_logprobs=unscored)

    def commit(self, verdict: Verdict, proposed: int) -> Chunk:
        """Take a round's tokens one by one, exactly as plain decoding would, up to the first that ends the choice."""
        echo = None
        if not self.generated:
            self._cached_tokens, echo = verdict.cached_tokens, self._echo(verdict)
        reason: FinishReason | None = "length" if self.options.prompt_only else None
        parts: list[Part] = []
        count = drafted_characters = 0
        for token in verdict.tokens:
            if reason:
                break
            piece, reason = self._push(token)
            parts += piece
            count += 1
            if count <= len(verdict.accepted):
                drafted_characters += len(text_of(piece, "content"))
        tokens, drafted = verdict.tokens[:count], min(len(verdict.accepted), count)
        self._acceptance.add_round(proposed, drafted)
        if self._follower:
            self._follower.extend(tokens)
        usage = self._usage()
        return Chunk(
            self._index,
            text_of(parts, "content"),
            tokens,
            tuple(map(self._with_text, verdict.logprobs[:count])) if verdict.logprobs else (),
            drafted,
            drafted_characters,
            self._finish(reason, usage) if reason else None,
            usage,
            tuple(joined(parts) if count > 1 else parts),
            echo,
        )

    def _push(self, token: int) -> tuple[list[Part], FinishReason | None]:
        self.tokens.append(token)
        self.generated += 1
        is_stop = token in self._opening.stop_token_ids
        is_last = is_stop or len(self.tokens) >= self.max_length
        may_stop = self.generated > self._opening.sampling.min_tokens
        parts = self._output.push(token, is_stop=is_stop, is_last=is_last, may_stop=may_stop)
        return parts, "stop" if is_stop or self._output.stop_string else "length" if is_last else None

    def _finish(self, reason: FinishReason, usage: Usage) -> Finish:
        return Finish(
            reason=reason,
            seed=self._opening.sampling.seed,
            usage=usage,
            acceptance=self._acceptance,
            stop_string=self._output.stop_string,
            context_full=reason == "length" and self.options.fills_context,
        )

    def _usage(self) -> Usage:
        predicted = (self._follower.accepted, self._follower.rejected) if self._follower else ()
        counts = self._opening.prompt_length, self.generated, self._cached_tokens, self._output.reasoning_tokens
        return Usage(*counts, *predicted)

    def _echo(self, verdict: Verdict) -> Echo | None:
        prompt = self._opening.tokens
        if self.options.echo is None:
            return None
        if self._opening.prompt_logprobs is None:
            return Echo(prompt, self.options.echo)
        scores = TokenLogprobs(Logprob(prompt[0], math.nan)), *verdict.prompt_logprobs
        return Echo(prompt, self.options.echo, tuple(map(self._with_text, scores)))

    def _with_text(self, logprobs: TokenLogprobs) -> TokenLogprobs:
        def spelled(entry: Logprob) -> Logprob:
            return Logprob(entry.token_id, entry.logprob, self._vocabulary.token_bytes(entry.token_id))

        return TokenLogprobs(spelled(logprobs.chosen), tuple(map(spelled, logprobs.top)))
