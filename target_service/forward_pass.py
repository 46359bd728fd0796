"""One of the target's passes: the rows that go in, and what each sequence takes from those that come out."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np
import torch

from draftwire.engine.backends.torch.transfer import wait_for
from draftwire.engine.runner import Output, RunnerAhead, Segment
from draftwire.engine.sampling.draws import Draws, Picks
from draftwire.engine.scheduler import DECODE_ROWS, Scheduler
from draftwire.engine.state_packing import pack_rows, pack_states
from draftwire.errors import DraftwireError
from draftwire.hidden_states import ITEM_BYTES, HiddenStates, Rows
from draftwire.info import TargetInfo
from draftwire.limits import CHUNK_BYTES
from draftwire.packed_trees import PackedTrees
from draftwire.proposal import Proposals
from draftwire.tree import ROOT
from draftwire.verification import PassResult, VerifyReply
from target_service.caller import Caller
from target_service.sequence import TargetSequence
from target_service.walk import Walk, Walker

_SCORED_ROWS = 64  # of a prompt, whose logits are held at once


class ForwardPass:
    """The sequences in `decoding` will get tokens, and come first in the batch. The others run part of a prompt."""

    _output: Output

    def __init__(
        self, scheduler: Scheduler, info: TargetInfo, sequences: Sequence[TargetSequence], trees: PackedTrees
    ) -> None:
        self._scheduler = scheduler
        self._runner = scheduler.runner
        self._dtype = info.model.dtype
        self.prefill_rows = 0
        starts = [self._runner.length(sequence.number) for sequence in sequences]
        self._starts = dict(zip(sequences, starts, strict=True))
        unfinished = self._share_rows(trees.nodes)
        self.decoding, self.trees = list(sequences), trees
        if unfinished:
            places = [place for place, each in enumerate(sequences) if each not in unfinished]
            self.decoding, starts = [sequences[place] for place in places], [starts[place] for place in places]
            self.trees = trees.take(places)
        self._keep_to_memory()
        self._branches = self.trees.unpacked()
        self._prefilling = [each for each, end in unfinished.items() if self._starts[each] < end]
        self.sequences = self.decoding + self._prefilling
        self.rounds = {each.caller: each.caller.round for each in self.decoding}  # that had come when the pass began

        self.batch = []
        for sequence, start, tree in zip(self.decoding, starts, self._branches, strict=True):
            segment = Segment(sequence.number, sequence.tokens[start:], tree, 1 + len(tree.tokens))
            segment.room = sequence.opening.max_length - len(sequence.tokens) - 1
            self.batch.append(segment)
        for sequence in self._prefilling:
            trunk = sequence.tokens[self._starts[sequence] : unfinished[sequence]]
            outputs = len(trunk) if sequence.unscored else 0
            self.batch.append(Segment(sequence.number, trunk, outputs=outputs))
        for sequence, segment in zip(self.sequences, self.batch, strict=True):
            wanted = sequence.wanted_states
            segment.taps, segment.sparse_final_norm = wanted.taps, wanted.sparse_final_norm or wanted.rows == Rows.LAST
            if sequence.image_rows.digest:
                sequence.image_rows.fill(segment, self._starts[sequence])

    def run(self) -> None:
        self._output = output = self._scheduler.run(self.batch)
        if output.drafted:
            pairs = zip(self.decoding, self._branches, strict=True)
            self._branches = [output.drafted.get(sequence.number, tree) for sequence, tree in pairs]
            self.trees = PackedTrees.of(self._branches)
        row = len(self.decoding) + self.trees.nodes
        for sequence, segment in zip(self._prefilling, self.batch[len(self.decoding) :], strict=True):
            if segment.outputs:
                self._score(sequence, output.logits[row : row + segment.outputs])
                row += segment.outputs
        for place, sequence in enumerate(self.sequences):
            if not sequence.passes:
                self._note_prompt(sequence, is_whole=place < len(self.decoding))

    def wait_for_device(self) -> None:
        wait_for(self._output.logits.device)

    def walker(self) -> Walker:
        return Walker(self._runner.sampler, self._output.logits, self.decoding, self._branches)

    def reserve_ahead(self) -> bool:
        """Whether this pass is plain decoding that the same sequences can follow with another, whatever they draw."""
        decoding = self.decoding
        if self.trees.nodes or self._prefilling:
            return False
        for each in decoding:
            if each.constraint or each.short_rope or each.wanted_states.taps:
                return False
            if len(each.tokens) >= each.limit or len(each.tokens) + 1 >= each.opening.max_length:
                return False
        granted = self._scheduler.reserve(decoding, [len(each.tokens) + 1 for each in decoding])
        # One may have lost its cache to another's reservation.
        return granted == decoding and all(self._runner.length(each.number) == len(each.tokens) for each in decoding)

    def sample_and_run(self, logits: torch.Tensor, draws: Draws) -> Picks:
        """In place of `run`: draw this pass's tokens from the last one's logits, and start before they have arrived."""
        picks, self._output = cast(RunnerAhead, self._runner).sample_and_run_ahead(logits, draws, self.batch)
        return picks

    def commit(self, walks: Mapping[int, Walk]) -> tuple[dict[Caller, VerifyReply], dict[TargetSequence, Exception]]:
        """Commit these walks, which are by place in `decoding`. Gives the callers' replies, and what has failed."""
        places: defaultdict[Caller, list[int]] = defaultdict(list)
        failures: dict[TargetSequence, Exception] = {}
        paths = {}
        for place, walk in walks.items():
            sequence = self.decoding[place]
            try:
                sequence.commit(walk.tokens)
            except DraftwireError as error:
                failures[sequence] = error
                continue
            places[sequence.caller].append(place)
            # The last token stays out of the cache. While a grammar was slow, the cache may also have been lost.
            if self._branches[place].tokens and sequence.reserved and self._runner.branch(sequence.number).tokens:
                paths[sequence.number] = walk.nodes[:-1]
        if paths:
            self._runner.commit(paths)
        return {caller: self._reply(own, walks) for caller, own in places.items()}, failures

    def _keep_to_memory(self) -> None:
        """Trees with more rows of logits than there is memory for share those out equally."""
        most, trees = self._runner.capabilities.max_outputs, self.trees
        if most and len(trees) + trees.nodes > most:
            self.trees = trees.within(np.full(len(trees), most // len(trees) - 1), max_depths=trees.counts)

    def _share_rows(self, nodes: int) -> dict[TargetSequence, int]:
        """The sequences that this pass does not bring to their last token, and how many the cache will then hold."""
        backlogs = {}
        scored = self._runner.capabilities.max_outputs or _SCORED_ROWS * len(self._starts)  # rows that are left
        for sequence, start in self._starts.items():
            if not sequence.passes and sequence.unscored:
                # A runner that verifies no proposal gives one row's logits in a pass.
                most = 1 if self._runner.capabilities.max_nodes == 0 else _SCORED_ROWS
                backlogs[sequence] = min(sequence.unscored, most, scored)
                scored -= backlogs[sequence]
            elif len(sequence.tokens) - start > DECODE_ROWS or sequence.image_rows.digest:
                backlogs[sequence] = len(sequence.tokens) - start
        if not backlogs:
            return {}
        shares = self._scheduler.share_prefill(list(backlogs.values()), len(self._starts) - len(backlogs) + nodes)
        ends = {}
        for sequence, share in zip(backlogs, shares, strict=True):
            start = self._starts[sequence]
            ends[sequence] = sequence.image_rows.end_of_pass(start, start + share)
            self.prefill_rows += ends[sequence] - start
        return {each: end for each, end in ends.items() if end < len(each.tokens)}

    def _score(self, sequence: TargetSequence, logits: torch.Tensor) -> None:
        first = self._starts[sequence] + 1
        following, alternatives = sequence.tokens[first : first + len(logits)], sequence.opening.prompt_logprobs or 0
        sequence.prompt_logprobs += self._runner.sampler.score(logits, following, alternatives)

    def _note_prompt(self, sequence: TargetSequence, is_whole: bool) -> None:
        start, root = self._starts[sequence], len(sequence.tokens) - 1
        if sequence.cached_tokens is None:
            sequence.cached_tokens = start
        if not sequence.sends_prompt_states:
            return
        taps = self._output.taps.get(sequence.number)
        if taps is not None:
            # After a pre-emption the prompt runs again, but some of its states have been sent.
            first, end = max(start, sequence.prompt_states_end), min(start + len(taps), root)
            step = max(1, CHUNK_BYTES // (taps[0].numel() * ITEM_BYTES[self._dtype]))
            for position in range(first, end, step):
                rows = taps[position - start : min(position + step, end) - start]
                sequence.caller.send_prompt_states(sequence.id, pack_states(position, rows, self._dtype))
            sequence.prompt_states_end = max(first, end)
        if is_whole:
            sequence.caller.send_prompt_states(sequence.id, None)

    def _reply(self, places: list[int], walks: Mapping[int, Walk]) -> VerifyReply:
        result = PassResult(Proposals([], [], self.trees.take(places)), [], [])
        reply, verified, taps = VerifyReply(result=result), result.verified, self._output.taps
        tapped: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)  # places, by their taps
        for place in places:
            sequence, walk = self.decoding[place], walks[place]
            verified.sequences.append(sequence.id)
            verified.bases.append(len(sequence.tokens) - len(walk.tokens))
            result.tokens.append(walk.tokens)
            result.nodes.append(walk.nodes)
            if walk.logprobs:
                result.logprobs[sequence.id] = walk.logprobs
            if sequence.number in taps:
                tapped[self.batch[place].taps].append(place)
            if sequence.passes == 1:
                result.cached_tokens[sequence.id] = sequence.cached_tokens or 0
                reply.prompt_logprobs[sequence.id], sequence.prompt_logprobs = sequence.prompt_logprobs, []
        for alike in tapped.values():
            reply.hidden_states |= self._accepted_states(alike, walks)
        return reply

    def _accepted_states(self, places: list[int], walks: Mapping[int, Walk]) -> dict[int, HiddenStates]:
        """Those of the rows whose logits gave each walk's tokens, by the sequences' ids."""
        chosen, starts = {}, []
        for place in places:
            sequence, walk, nodes = self.decoding[place], walks[place], len(self._branches[place].tokens)
            rows = [node - nodes for node in (ROOT, *walk.nodes[:-1])]
            if sequence.wanted_states.rows == Rows.LAST:
                rows = rows[-1:]
            chosen[sequence.number] = rows
            starts.append(len(sequence.tokens) - 1 - len(rows))
        packed = pack_rows(self._output.taps, chosen, starts, self._dtype)
        return {self.decoding[place].id: states for place, states in zip(places, packed, strict=True)}
