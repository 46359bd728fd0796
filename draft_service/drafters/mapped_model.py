"""A draft model for a target with another tokenizer. Only its cache is in its own ids."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from draft_service.drafters.base.neural import NeuralDrafter, NeuralDrafting
from draft_service.drafters.draft_model import ModelDrafting
from draft_service.mapping.vocabulary_map import VocabularyMap
from draftwire.engine.engine import Engine
from draftwire.engine.loading import LoadedModel
from draftwire.engine.runner import Logits, Segment
from draftwire.engine.scheduler import Job, run_whole
from draftwire.errors import UnavailableError
from draftwire.hidden_states import HiddenStates
from draftwire.info import DraftInfo
from draftwire.proposal import Ahead, Budget, Proposal
from draftwire.sampling import Opening
from draftwire.spelling import Overlap, Spelling
from draftwire.tree import ROOT, Path, TokenTree

log = logging.getLogger(__name__)

T = TypeVar("T")

_MOST_VOCABULARIES = 8
_ROWS_PER_NODE = 2  # reserved; a proposed token is nearly always one of the drafter's own


class MappedDrafting(ModelDrafting):
    """The tree, the sampler and its noise, and suffix matches are all in the target's ids."""

    def __init__(self, drafter: NeuralDrafter, opening: Opening, vocab_size: int, mapping: VocabularyMap) -> None:
        super().__init__(drafter, opening, vocab_size)
        self._map = mapping
        self._own: list[int] = []  # the committed text in the drafter's tokens
        self.length = lambda: len(self._own)
        self._room = 0  # the slots that this job may fill
        self._own_rows: dict[Path, Logits] = {}  # the branch in order, by paths of the drafter's tokens

    async def advance(self, tokens: Sequence[int], states: Sequence[HiddenStates], budget: Budget) -> Proposal:
        if not self._own:
            prompt_length = self.sampler.opening.prompt_length
            self._own = await asyncio.to_thread(self._map.prompt_to_own, self.tokens[:prompt_length])
            self._own += self._to_own(self.tokens[prompt_length:])
        self._own += self._to_own(tokens)
        return await super().advance(tokens, states, budget) if self._fits else Proposal()

    async def prepare(self, ahead: Ahead) -> Mapping[Path, Proposal]:
        return await super().prepare(ahead) if self._fits else {}

    def reusable_prefix(self) -> Sequence[int]:
        return self._own[:-1]

    async def run(self, job: Job[T], slots: int) -> T:
        most = self.runner.capabilities.sequence_slots or self.runner.total_slots
        self._room = min(len(self._own) + _ROWS_PER_NODE * (slots - len(self.tokens)), most)
        return await super().run(job, self._room)

    @property
    def _fits(self) -> bool:
        return len(self._own) < self.drafter.info.model.max_model_len

    def _to_own(self, tokens: Sequence[int]) -> Path:
        return tuple(own for token in tokens for own in self._map.to_own(token))

    def _take_backlog(self) -> list[int]:
        runner, sequence = self.runner, self.sequence
        runner.commit(sequence, runner.branch(sequence).follow(self._own[runner.length(sequence) : -1]))
        self._own_rows = {}
        return self._own[runner.length(sequence) :]

    def _run(self, backlog: list[int], paths: Sequence[Path], optional: Sequence[Path] = ()) -> Job[None]:
        wanted = {path: self._to_own(path) for path in (*paths, *optional)}
        # A node takes a row for each of the drafter's tokens in it, and siblings may share the first few.
        starts = dict.fromkeys(own[:end] for own in wanted.values() for end in range(1, len(own) + 1))
        new = [own for own in starts if own not in self._own_rows]
        new = new[: max(self._room - len(self._own) - len(self._own_rows), 0)]
        if backlog or new:
            rows = {own: row for row, own in enumerate([*self._own_rows, *new])}
            branch = TokenTree(tuple(own[-1] for own in new), tuple(rows.get(own[:-1], ROOT) for own in new))
            output = yield from run_whole(Segment(self.sequence, backlog, branch, len(new) + bool(backlog)))
            logits = [self._map.to_target(row) for row in output.logits]
            if backlog:
                self._next = logits.pop(0)
            self._own_rows.update(zip(new, logits, strict=True))
        self.logits.update({path: self._own_rows[own] for path, own in wanted.items() if own in self._own_rows})
        if self._next is not None:
            self.logits[()] = self._next


class ModelDrafter(NeuralDrafter):
    """A draft model, and its maps to the vocabularies of the targets that it has been told of."""

    def __init__(self, model: LoadedModel, engine: Engine, pass_timeout: float | None = None) -> None:
        info = DraftInfo("draft_model", model.info, drafts_ahead=model.runner.capabilities.trees)
        super().__init__(info, engine, ModelDrafting, pass_timeout)
        self.expected_map: VocabularyMap | None = None  # for an opening that names no vocabulary
        self._model = model
        self._maps: dict[str, VocabularyMap] = {}

    def expect(self, fingerprint: str, tokenizer_json: str, vocab_size: int) -> None:
        """From now on it stands for a drafter with this tokenizer."""
        if fingerprint != self._model.info.tokenizer_fingerprint:
            self.expected_map = self._new_map(Spelling.read(tokenizer_json, vocab_size))
            self.info = replace(self.info, model=replace(self.info.model, tokenizer_fingerprint=fingerprint))
            name, overlap = self.info.model.name, self.expected_map.overlap
            log.warning("%s has another tokenizer than the target, so it is being mapped: %s", name, overlap)

    def overlap(self, fingerprint: str) -> Overlap | None:
        mapping = self._maps.get(fingerprint)
        return mapping.overlap if mapping else None

    def add_vocabulary(self, fingerprint: str, spelling: Spelling) -> None:
        mapping = self._new_map(spelling)
        self._maps = dict([*self._maps.items(), (fingerprint, mapping)][-_MOST_VOCABULARIES:])

    def open(self, opening: Opening, vocab_size: int) -> NeuralDrafting:
        fingerprint = opening.tokenizer_fingerprint or self.info.model.tokenizer_fingerprint
        if fingerprint == self._model.info.tokenizer_fingerprint:
            return super().open(opening, vocab_size)
        is_expected = fingerprint == self.info.model.tokenizer_fingerprint
        mapping = self.expected_map if is_expected else self._maps.get(fingerprint)
        if not mapping:  # this service has started anew, and the orchestrator has yet to notice
            raise UnavailableError("it has not been told of the target's vocabulary")
        return MappedDrafting(self, opening, vocab_size, mapping)

    def _new_map(self, target: Spelling) -> VocabularyMap:
        return VocabularyMap(self._model.tokenizer.tokenizer_json, self._model.info.vocab_size, target)
