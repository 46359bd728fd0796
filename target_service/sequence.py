"""What the target knows of each sequence."""

from collections.abc import Sequence

from draftwire.engine.sampling.draws import NO_TOKEN, Constraint
from draftwire.engine.sampling.penalties import Penalties
from draftwire.engine.scheduler import CachedSequence
from draftwire.errors import DraftwireError, InvalidRequestError
from draftwire.hidden_states import NO_STATES
from draftwire.logprobs import TokenLogprobs
from draftwire.verification import VerifyOpen
from target_service.caller import Caller
from target_service.image_rows import ImageRows


class TargetSequence(CachedSequence):
    """Between passes the cache holds every committed token but the last, unless it is behind with the prompt."""

    def __init__(self, caller: Caller, opened: VerifyOpen) -> None:
        self.opening = opening = opened.sequence.opening
        super().__init__(opening.salt)
        self.images, self.image_rows = opening.images, ImageRows(opening.images)
        self.awaits_image = False
        self.caller = caller
        self.id = opened.sequence.id
        self.suspect = opened.suspect
        self.tokens = list(opening.tokens)
        self.penalties = Penalties.of(opening, self.tokens)
        self.constraint: Constraint | None = None
        self.limit = 0  # it joins passes while it has at most this many tokens
        self.admitted = False  # by the quarantine
        self.busy = False  # it waits for its grammar, or for an image
        self.ended = False
        self.passes = 0  # that gave it tokens
        self.cached_tokens: int | None = None  # that the prefix cache had, once it has been asked
        self.wanted_states = NO_STATES
        self.sends_prompt_states = opened.prompt_states
        self.prompt_states_end = 0
        self.prompt_logprobs: list[TokenLogprobs] = []

    @property
    def is_due(self) -> bool:
        return len(self.tokens) <= self.limit and self.admitted and not self.busy

    @property
    def unscored(self) -> int:
        """How many of the prompt's tokens still need their log-probabilities. The first has none."""
        if self.opening.prompt_logprobs is None or self.passes:
            return 0
        return self.opening.prompt_length - 1 - len(self.prompt_logprobs)

    def is_idle(self, now: float) -> bool:
        """Or two prompts could take each other's memory for as long as each needs an image."""
        return super().is_idle(now) and not self.awaits_image

    def reusable_prefix(self) -> Sequence[int]:
        if self.unscored:  # a cached position has no logits, so scoring starts from the beginning
            self.prompt_logprobs = []
            return ()
        return self.tokens[:-1]

    def ends_at(self, token: int, length: int) -> bool:
        return token in self.opening.stop_token_ids or length >= self.opening.max_length

    def commit(self, tokens: list[int]) -> None:
        """Take a walk's tokens, of which only the last can end the sequence or be missing."""
        self.passes += 1
        if tokens[-1] == NO_TOKEN:
            if self.opening.restricted:
                raise InvalidRequestError("allowed_token_ids or bad_words leave no token that may come next")
            raise DraftwireError("the model's logits are not finite, or every token is ruled out")
        self.tokens += tokens
        if self.ends_at(tokens[-1], len(self.tokens)):
            self.ended = True
