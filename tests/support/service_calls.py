"""Playing the orchestrator on one Verify or Propose stream, over real gRPC."""

from dataclasses import dataclass, field
from queue import SimpleQueue

import grpc
import torch
from google.protobuf.message import Message

from draft_service.drafters.base.neural import NeuralDrafter
from draftwire.engine.scheduler import Scheduler
from draftwire.engine.state_packing import pack_states
from draftwire.hidden_states import Rows
from draftwire.packed_trees import PackedTrees
from draftwire.proposal import Ask, Proposals, ProposeOpen, ProposeRequest
from draftwire.sampling import OpenedSequence, Opening, SamplingParams
from draftwire.tree import TokenTree
from draftwire.v1 import draft_pb2
from draftwire.v1.draft_pb2_grpc import DraftStub
from draftwire.v1.target_pb2_grpc import TargetStub
from draftwire.verification import VerifyOpen, VerifyRequest
from draftwire.wire import draft as draft_wire
from draftwire.wire import target as target_wire
from tests.support.heads import target_states
from tests.support.models import TARGET, VOCAB

GREEDY_SAMPLING = SamplingParams(temperature=0)
SLOT_BYTES = 2048  # in the cache of the fixture target


def opening(prompt, output=(), sampling=GREEDY_SAMPLING, stop=(), max_length=999, **fields):
    fields.setdefault("prompt_length", len(prompt))
    return Opening(
        (*prompt, *output), sampling=sampling, stop_token_ids=frozenset(stop), max_length=max_length, **fields
    )


def proposals(trees, bases):
    """Both are by sequence."""
    return Proposals(list(trees), [bases[sequence] for sequence in trees], PackedTrees.of(list(trees.values())))


@dataclass(unsafe_hash=True)
class ProposedTree(TokenTree):
    chances: list[float] = field(default_factory=list, compare=False)


class _Call:
    def __init__(self, server, stub, method, wire):
        self.errors = {}  # by sequence
        self._channel = grpc.insecure_channel(server.address)
        self.stub = stub(self._channel)
        self._wire = wire
        self._requests = SimpleQueue()
        self._replies = getattr(self.stub, method)(iter(self._requests.get, None), timeout=60)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._requests.put(None)
        self._channel.close()

    def send(self, request):
        self._requests.put(request if isinstance(request, Message) else self._wire.encode_request(request))

    def receive(self):
        reply = self._wire.decode_reply(next(self._replies))
        self.errors |= reply.errors
        return reply

    def error(self, sequence):
        while sequence not in self.errors:
            self.receive()
        return self.errors[sequence]


class Verifying(_Call):
    def __init__(self, server):
        super().__init__(server, TargetStub, "Verify", target_wire)

    def tell(self, opened=None, **fields):
        """`opened` has an `Opening` or a `VerifyOpen` for each sequence."""
        opened = [
            each if isinstance(each, VerifyOpen) else VerifyOpen(OpenedSequence(sequence, each))
            for sequence, each in (opened or {}).items()
        ]
        self.send(VerifyRequest(opened, **fields))

    def result(self):
        while not (result := self.receive().result):
            pass
        return result

    def tokens(self):
        """Those of the next pass, by sequence."""
        result = self.result()
        return dict(zip(result.verified.sequences, result.tokens, strict=True))


class Proposing(_Call):
    """It gathers one message, which `ask` sends. A head gets the true states of `target`."""

    def __init__(self, server, target=TARGET):
        super().__init__(server, DraftStub, "Propose", draft_wire)
        self.info = draft_wire.decode_info(self.stub.Info(draft_pb2.DraftInfoRequest()))
        self.tokens = {}  # by sequence
        self.next = ProposeRequest()
        self._target = target
        self._states_sent = {}

    def open(self, sequence, opening):
        self.next.opened.append(ProposeOpen(OpenedSequence(sequence, opening), VOCAB))
        self.tokens[sequence], self._states_sent[sequence] = list(opening.tokens), 0

    def commit(self, sequence, tokens, spans=None):
        """`spans` are the positions whose states are sent, if not all that the drafter reads."""
        self.next.tokens.setdefault(sequence, []).extend(tokens)
        self.tokens[sequence] += tokens
        end, rows = len(self.tokens[sequence]) - 1, self.info.hidden_state_indices.rows
        if rows != Rows.NONE:
            start = end - 1 if rows == Rows.LAST else self._states_sent[sequence]
            self.next.hidden_states += [(sequence, self.states(sequence, *span)) for span in spans or [(start, end)]]
            self._states_sent[sequence] = end

    def states(self, sequence, start, end):
        states = target_states(self.tokens[sequence][:end], self._target)
        taps = self.info.hidden_state_indices.taps
        return pack_states(start, torch.stack([states[tap][start:] for tap in taps], 1), "float32")

    def flush(self):
        self.send(self.next)
        self.next = ProposeRequest()

    def ask(self, budgets, verifying=None):
        """The tree of each sequence that does not fail. `verifying` has trees for some of them."""
        groups = {}
        for sequence, budget in budgets.items():
            groups.setdefault((budget, sequence in (verifying or {})), []).append(sequence)
        bases = {sequence: len(tokens) for sequence, tokens in self.tokens.items()}
        for (budget, is_ahead), sequences in groups.items():
            running = proposals({each: verifying[each] for each in sequences}, bases) if is_ahead else None
            self.next.asks.append(Ask(sequences, budget, running))
        self.flush()

        trees = {}
        while budgets.keys() - trees.keys() - self.errors.keys():
            answer = self.receive().proposals
            assert not answer.trees.faults(VOCAB, 256)
            assert answer.bases == [bases[sequence] for sequence in answer.sequences]
            for index, tree in enumerate(answer.trees.unpacked()):
                chances = answer.trees.take([index]).chances.tolist()
                trees[answer.sequences[index]] = ProposedTree(tree.tokens, tree.parents, chances)
        return {sequence: trees[sequence] for sequence in budgets if sequence in trees}


def count_passes(monkeypatch):
    """The rows of each pass that a service of this process runs from now on."""
    passes, run = [], Scheduler.run

    def counting(self, batch):
        passes.append(sum(segment.rows for segment in batch))
        return run(self, batch)

    monkeypatch.setattr(Scheduler, "run", counting)
    return passes


def record_guesses(monkeypatch):
    """The logits from which the drafters of this process guess, by the committed tokens and the path."""
    seen, guess, grow_by_depth = {}, NeuralDrafter.guess, NeuralDrafter.grow_by_depth

    def record(growth, node, logits):
        tokens = growth.sequences[growth.nodes.owners[node]].tokens
        seen[tuple(tokens), tuple(growth.nodes.path_to(node))] = logits.float().cpu().numpy().copy()

    def recording_guess(self, growth, nodes, logits, rows=None):
        for node, row in zip(nodes, rows or range(len(nodes)), strict=True):
            record(growth, node, logits[row])
        return guess(self, growth, nodes, logits, rows)

    def recording_depths(self, growth, roots, logits):
        """A sampler on a device takes all these rows at once, and not through `guess`."""
        grow_by_depth(self, growth, roots, logits)
        by_root = dict(zip(roots.tolist(), logits.chunk(len(roots)), strict=True))
        for node in (growth.nodes.runs >= 0).nonzero()[0]:
            record(growth, node, by_root[growth.nodes.owners[node]][growth.nodes.depths[node]])

    monkeypatch.setattr(NeuralDrafter, "guess", recording_guess)
    monkeypatch.setattr(NeuralDrafter, "grow_by_depth", recording_depths)
    return seen
