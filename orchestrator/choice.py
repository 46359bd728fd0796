"""The truth about one choice of one request: its tokens, and the chunks that the client gets for them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from draftwire.generation import Acceptance, Chunk, Echo, Finish, FinishReason, Part, Usage, text_of
from draftwire.logprobs import Logprob, TokenLogprobs
from draftwire.prediction import Follower, Prediction
from draftwire.sampling import Opening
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
    metadata: Mapping[str, str] = field(default_factory=dict)  # for the services' logs and spans
    image_files: Mapping[bytes, bytes] = field(default_factory=dict, repr=False)  # by digest


@dataclass(slots=True)
class Round:
    """What one of the target's passes gave one sequence."""

    tokens: Sequence[int]
    drafted: int  # of the tokens, from the first
    proposed: int  # nodes that were verified
    logprobs: Sequence[TokenLogprobs] = ()
    cached_tokens: int = 0  # this and the next come with the first round on a target
    prompt_logprobs: Sequence[TokenLogprobs] = ()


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

    def commit(self, rounds: Sequence[Round]) -> tuple[Chunk, list[Round]]:
        """Take the rounds' tokens one by one, exactly as plain decoding would, up to the first that ends the choice.

        Gives their chunk, and the rounds as far as they were used.
        """
        echo, start = None, len(self.tokens)
        if not self.generated:
            self._cached_tokens, echo = rounds[0].cached_tokens, self._echo(rounds[0])
        reason: FinishReason | None = "length" if self.options.prompt_only else None
        parts: list[Part] = []
        used: list[Round] = []
        drafted_parts = 0
        for round in rounds:
            count = 0
            while count < len(round.tokens) and not reason:
                piece, reason = self._push(round.tokens[count])
                parts += piece
                count += 1
                if not used and count <= round.drafted:
                    drafted_parts = len(parts)
            if count < len(round.tokens):
                round = Round(round.tokens[:count], min(round.drafted, count), round.proposed, round.logprobs[:count])
            used.append(round)
            self._acceptance.add_round(round.proposed, round.drafted)
            if reason:
                break
        tokens = tuple(self.tokens[start:])
        if self._follower:
            self._follower.extend(tokens)
        usage = self._usage()
        chunk = Chunk(
            index=self._index,
            text=text_of(parts, "content"),
            token_ids=tokens,
            logprobs=tuple([self._with_text(entry) for round in used for entry in round.logprobs]),
            drafted_tokens=used[0].drafted,
            drafted_characters=len(text_of(parts[:drafted_parts], "content")),
            finish=self._finish(reason, usage) if reason else None,
            usage=usage,
            parts=tuple(joined(parts) if len(tokens) > 1 else parts),
            echo=echo,
        )
        return chunk, used

    def _push(self, token: int) -> tuple[list[Part], FinishReason | None]:
        self.tokens.append(token)
        self.generated += 1
        is_stop = token in self._opening.stop_token_ids
        is_last = is_stop or len(self.tokens) >= self.max_length
        may_stop = self.generated > self._opening.sampling.min_tokens
        parts = self._output.push(token, is_stop=is_stop, is_last=is_last, may_stop=may_stop)
        if self._output.at_line_limit:
            return parts, "length"
        return parts, "stop" if is_stop or self._output.stop_string else "length" if is_last else None

    def _finish(self, reason: FinishReason, usage: Usage) -> Finish:
        return Finish(
            reason=reason,
            seed=self._opening.sampling.seed,
            usage=usage,
            acceptance=self._acceptance,
            stop_string=self._output.stop_string,
            context_full=reason == "length" and self.options.fills_context and not self._output.at_line_limit,
        )

    def _usage(self) -> Usage:
        predicted = (self._follower.accepted, self._follower.rejected) if self._follower else ()
        counts = self._opening.prompt_length, self.generated, self._cached_tokens, self._output.reasoning_tokens
        return Usage(*counts, *predicted)

    def _echo(self, round: Round) -> Echo | None:
        prompt = self._opening.tokens
        if self.options.echo is None:
            return None
        if self._opening.prompt_logprobs is None:
            return Echo(prompt, self.options.echo)
        scores = TokenLogprobs(Logprob(prompt[0], math.nan)), *round.prompt_logprobs
        return Echo(prompt, self.options.echo, tuple(map(self._with_text, scores)))

    def _with_text(self, logprobs: TokenLogprobs) -> TokenLogprobs:
        def spelled(entry: Logprob) -> Logprob:
            return Logprob(entry.token_id, entry.logprob, self._vocabulary.token_bytes(entry.token_id))

        return TokenLogprobs(spelled(logprobs.chosen), tuple(map(spelled, logprobs.top)))
