"""A remote drafter on the generated gRPC stubs alone: it proposes what followed the last tokens the time before.

python drafter.py [ADDRESS]
draftwire serve --target 127.0.0.1:50051 --draft 127.0.0.1:50052
"""

import sys
from concurrent.futures import ThreadPoolExecutor

import grpc

from draftwire.v1.draft_pb2 import DraftInfoResponse, ProposeResponse
from draftwire.v1.draft_pb2_grpc import DraftServicer, add_DraftServicer_to_server

LONGEST_NGRAM = 3
CHANCE = 0.6  # that a token is accepted if the one before it is; the planner cuts chains by it


def lookup(tokens, most):
    """Up to `most` tokens that followed the latest earlier occurrence of the longest ending that has one."""
    for size in range(LONGEST_NGRAM, 0, -1):
        ending = tokens[-size:]
        for end in range(len(tokens) - 1, size - 1, -1):
            if tokens[end - size : end] == ending:
                return tokens[end : end + most]
    return []


def add_chain(trees, sequence, base, chain):
    """A chain is a tree in which each node's parent is the node before it. -1 is the last committed token."""
    trees.sequences.append(sequence)
    trees.bases.append(base)
    trees.counts.append(len(chain))
    trees.tokens.extend(chain)
    trees.parents.extend(range(-1, len(chain) - 1))
    trees.chances.extend(CHANCE ** (depth + 1) for depth in range(len(chain)))


class NgramDrafter(DraftServicer):
    def Info(self, request, context):
        return DraftInfoResponse(method="ngram", model={"name": "ngram"}, protocol=2)

    def Propose(self, requests, context):
        sequences = {}  # each one's committed tokens
        for request in requests:
            for opened in request.opened:
                sequences[opened.sequence.sequence] = list(opened.sequence.opening.tokens)

            start = 0
            for sequence, count in zip(request.advanced, request.token_counts, strict=True):
                sequences[sequence] += request.tokens[start : start + count]
                start += count

            response = ProposeResponse()
            for ask in request.asks:
                most = min(ask.budget.max_nodes, ask.budget.max_depth)
                for sequence in ask.sequences:
                    tokens = sequences[sequence]
                    add_chain(response.trees, sequence, len(tokens), lookup(tokens, most))
            if request.asks:
                yield response

            for sequence in request.closed:
                sequences.pop(sequence, None)


if __name__ == "__main__":
    server = grpc.server(ThreadPoolExecutor(32))  # a stream holds a thread, and there is one for each target
    add_DraftServicer_to_server(NgramDrafter(), server)
    port = server.add_insecure_port(sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:50052")
    server.start()
    print(f"listening on port {port}", flush=True)
    server.wait_for_termination()
