"""The Mapping gRPC service, through which an orchestrator tells a draft model of its target's vocabulary."""

import asyncio
from collections.abc import Callable
from typing import Protocol, runtime_checkable

from draftwire.errors import InvalidRequestError, require, require_at_most
from draftwire.limits import MAX_VOCABULARY
from draftwire.rpc.serving import Context, GrpcServer, errors_as_status
from draftwire.spelling import Overlap, Spelling
from draftwire.v1 import mapping_pb2 as pb
from draftwire.v1 import mapping_pb2_grpc


@runtime_checkable
class Mappable(Protocol):
    def overlap(self, fingerprint: str) -> Overlap | None:
        """None for a vocabulary that it does not have."""

    def add_vocabulary(self, fingerprint: str, spelling: Spelling) -> None: ...


class MappingServicer(mapping_pb2_grpc.MappingServicer):
    def __init__(self, drafter: Callable[[], object]) -> None:
        self._drafter = drafter

    def add_to(self, server: GrpcServer) -> None:
        mapping_pb2_grpc.add_MappingServicer_to_server(self, server.grpc)
        server.services.append("draftwire.v1.Mapping")

    async def MapVocabulary(self, request: pb.MapVocabularyRequest, context: Context) -> pb.MapVocabularyResponse:
        async with errors_as_status(context):
            drafter, fingerprint = self._drafter(), request.tokenizer_fingerprint
            if not isinstance(drafter, Mappable):
                raise InvalidRequestError("only a draft model has a vocabulary to map")
            require(fingerprint, "the vocabulary has no tokenizer_fingerprint")
            if request.tokens and not drafter.overlap(fingerprint):
                await asyncio.to_thread(lambda: drafter.add_vocabulary(fingerprint, _decode(request)))
            overlap = drafter.overlap(fingerprint)
            if not overlap:
                return pb.MapVocabularyResponse()
            return pb.MapVocabularyResponse(mapped=True, shared_tokens=overlap.shared, target_tokens=overlap.total)


def _decode(request: pb.MapVocabularyRequest) -> Spelling:
    size = len(request.tokens)
    require_at_most(MAX_VOCABULARY, request.tokens, "the vocabulary", "tokens")
    require_at_most(size, request.special_ids, "special_ids")
    require(max(request.special_ids, default=0) < size, f"special_ids has an id outside the vocabulary of {size}")
    return Spelling(tuple(request.tokens), frozenset(request.special_ids))
