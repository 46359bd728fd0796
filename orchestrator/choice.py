"""The truth about one choice of one request: its tokens, and the chunks that the client gets for them."""

from collections.abc import Sequence
from dataclasses import replace

from draftwire.generation import Acceptance, Chunk, Finish, FinishReason, Usage
from draftwire.sampling import Opening
from draftwire.verdict import Logprob, TokenLogprobs, Verdict
from orchestrator.text.detokenizer import Detokenizer
from orchestrator.text.stops import StopStrings
from orchestrator.text.vocabulary import Vocabulary


class Choice:
    def __init__(self, name: str, index: int, opening: Opening, stops: Sequence[str], vocabulary: Vocabulary) -> None:
        self.name = name
        self.tokens = list(opening.tokens)
        self.max_length = opening.max_length
        self._index = index
        self._opening = opening
        self._vocabulary = vocabulary
        self._detokenizer = Detokenizer(vocabulary.tokenizer, opening.tokens)
        self._stops = StopStrings(stops)
        self._acceptance = Acceptance()
        self._cached_tokens = 0

    @property
    def generated(self) -> int:
        return len(self.tokens) - self._opening.prompt_length

    def opening(self) -> Opening:
        """What a service needs to take up the sequence from here."""
        return replace(self._opening, tokens=tuple(self.tokens))

    def commit(self, verdict: Verdict, proposed: int) -> Chunk:
        """Take a round's tokens one by one, exactly as plain decoding would, up to the first that ends the choice."""
        if not self.generated:
            self._cached_tokens = verdict.cached_tokens
        pieces: list[str] = []
        reason = None
        for token in verdict.tokens:
            text, reason = self._push(token)
            pieces.append(text)
            if reason:
                break
        drafted = min(len(verdict.accepted), len(pieces))
        self._acceptance.add_round(proposed, drafted)
        usage = Usage(self._opening.prompt_length, self.generated, self._cached_tokens)
        return Chunk(
            self._index,
            "".join(pieces),
            verdict.tokens[: len(pieces)],
            tuple(map(self._with_text, verdict.logprobs[: len(pieces)])),
            drafted,
            sum(map(len, pieces[:drafted])),
            Finish(reason, self._opening.sampling.seed, usage, self._acceptance) if reason else None,
            usage,
        )

    def _push(self, token: int) -> tuple[str, FinishReason | None]:
        self.tokens.append(token)
        is_stop = token in self._opening.stop_token_ids
        is_last = is_stop or len(self.tokens) >= self.max_length
        text = "" if is_stop else self._detokenizer.push(token)
        if is_last:
            text += self._detokenizer.flush()
        if self.generated > self._opening.sampling.min_tokens:
            text = self._stops.push(text)
        if is_last:
            text += self._stops.flush()
        return text, "stop" if is_stop or self._stops.found else "length" if is_last else None

    def _with_text(self, logprobs: TokenLogprobs) -> TokenLogprobs:
        def spelled(entry: Logprob) -> Logprob:
            return replace(entry, text=self._vocabulary.token_bytes(entry.token_id))

        return TokenLogprobs(spelled(logprobs.chosen), tuple(map(spelled, logprobs.top)))
