"""A draft model that also drafts for targets with another tokenizer. Only its cache is in its own ids.

The tree, the sampler and its noise, and suffix matches are all in the target's.
"""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from draft_service.drafters.draft_model import ModelDrafter, ModelSequence
from draft_service.mapping.vocabulary_map import VocabularyMap
from draft_service.tree.growth import TreeBuilder
from draftwire.engine.loading import LoadedModel
from draftwire.engine.runner import Segment
from draftwire.engine.sampling.host_sampler import HostSampler, Row
from draftwire.engine.scheduler import Scheduler
from draftwire.errors import UnavailableError
from draftwire.images.spans import text_around
from draftwire.info import DraftInfo
from draftwire.packed_trees import Ints, ints
from draftwire.sampling import Opening
from draftwire.spelling import Overlap, Spelling
from draftwire.tree import ROOT, TokenTree

log = logging.getLogger(__name__)

_MOST_VOCABULARIES = 8

OwnPath = tuple[int, ...]  # the model's own tokens, from the root of a tree


class MappedSequence(ModelSequence):
    def __init__(self, opening: Opening, vocab_size: int, mapping: VocabularyMap) -> None:
        prompt, output = opening.tokens[: opening.prompt_length], opening.tokens[opening.prompt_length :]
        own = mapping.prompt_to_own(text_around(prompt, opening.images)) + mapping.each_to_own(output)
        super().__init__(opening, vocab_size, own, mapping.each_to_own)
        self.mapping = mapping


class MappedBranch:
    """One sequence's branch in the model's ids, while its tree grows in the target's.

    A node takes a row for each of the model's tokens in it, and siblings may share the first few.
    """

    def __init__(self, sequence: ModelSequence, backlog: list[int]) -> None:
        self._sequence = sequence
        self._backlog = backlog
        self._rows: dict[OwnPath, int] = {}
        self._logits: dict[OwnPath, Row] = {}  # of the token after each path
        self._running: list[OwnPath] = []  # the paths whose logits the next pass gives

    def extend(self, paths: Iterable[Sequence[int]], max_outputs: int | None = None) -> Segment:
        """The rows that these paths of the target's tokens still need, as far as there is room."""
        room = self._sequence.reserved - len(self._sequence.own)
        if max_outputs:
            room = min(room, len(self._rows) + max_outputs - bool(self._backlog))
        new: list[OwnPath] = []
        for path in map(self._to_own, paths):
            for end in range(1, len(path) + 1):
                if path[:end] not in self._rows and len(self._rows) < room:
                    self._rows[path[:end]] = len(self._rows)
                    new.append(path[:end])
        tokens = tuple(path[-1] for path in new)
        parents = tuple(self._rows.get(path[:-1], ROOT) for path in new)
        backlog, self._backlog = self._backlog, []
        self._running = [(), *new] if backlog else new
        return Segment(self._sequence.number, backlog, TokenTree(tokens, parents), outputs=len(self._running))

    def take_logits(self, rows: Iterator[Row]) -> None:
        """As many of a pass's as the last `extend` asked for."""
        for path in self._running:
            self._logits[path] = next(rows)

    def logits_after(self, path: Sequence[int]) -> Row | None:
        """Over the target's vocabulary. None if there was no room for the path."""
        logits = self._logits.get(self._to_own(path))
        if logits is not None and isinstance(self._sequence, MappedSequence):
            return self._sequence.mapping.to_target(logits)
        return logits

    def _to_own(self, path: Sequence[int]) -> OwnPath:
        return tuple(self._sequence.to_own(path))


class MappingDrafter(ModelDrafter):
    """A draft model, and its maps to the vocabularies of the targets that it has been told of."""

    def __init__(self, model: LoadedModel, scheduler: Scheduler) -> None:
        super().__init__(DraftInfo("draft_model", model.info, drafts_ahead=model.runner.capabilities.trees), scheduler)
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

    def open(self, opening: Opening, vocab_size: int) -> ModelSequence:
        fingerprint = opening.tokenizer_fingerprint or self.info.model.tokenizer_fingerprint
        if fingerprint == self._model.info.tokenizer_fingerprint:
            return super().open(opening, vocab_size)
        is_expected = fingerprint == self.info.model.tokenizer_fingerprint
        mapping = self.expected_map if is_expected else self._maps.get(fingerprint)
        if not mapping:  # this service has started anew, and the orchestrator has yet to notice
            raise UnavailableError("it has not been told of the target's vocabulary")
        return MappedSequence(opening, vocab_size, mapping)

    def grow_from(self, builder: TreeBuilder, roots: Ints, sequences: list[ModelSequence]) -> None:
        if not any(isinstance(sequence, MappedSequence) for sequence in sequences):
            super().grow_from(builder, roots, sequences)
            return
        branches = {}
        for root, sequence in zip(roots.tolist(), sequences, strict=True):
            branches[root] = MappedBranch(sequence, backlog=sequence.own[self.runner.length(sequence.number) :])
        for nodes in self.steps(builder, roots):
            paths: dict[MappedBranch, dict[int, list[int]]] = defaultdict(dict)  # and then by node
            for node, owner in zip(nodes.tolist(), builder.nodes.owners[nodes].tolist(), strict=True):
                paths[branches[owner]][node] = builder.nodes.path_to(node)
            self._run(paths)
            for branch, own in paths.items():
                _add_guesses(builder, branch, own)

    def _run(self, paths: Mapping[MappedBranch, Mapping[int, Sequence[int]]]) -> None:
        most = self.runner.capabilities.max_outputs
        share = most // len(paths) if most else None
        segments = [branch.extend(own.values(), share) for branch, own in paths.items()]
        if batch := [segment for segment in segments if segment.rows]:
            rows = iter(self.scheduler.run(batch).logits.float().cpu().numpy())
            for branch in paths:
                branch.take_logits(rows)

    def _new_map(self, target: Spelling) -> VocabularyMap:
        return VocabularyMap(self._model.tokenizer.tokenizer_json, self._model.info.vocab_size, target)


def _add_guesses(builder: TreeBuilder, branch: MappedBranch, paths: Mapping[int, Sequence[int]]) -> None:
    """For one sequence at a time, since the targets' vocabularies differ in size."""
    nodes, rows = [], []
    for node, path in paths.items():
        if (row := branch.logits_after(path)) is not None:
            nodes.append(node)
            rows.append(row)
    if nodes:
        logits = torch.from_numpy(np.stack(rows))
        builder.add(ints(nodes), HostSampler().guess(logits, builder.draws(ints(nodes)), builder.children))
