"""Having a draft model with another tokenizer map the target's vocabulary onto its own."""

import asyncio
import logging

import grpc

from draftwire.info import DraftInfo
from draftwire.spelling import Overlap, Spelling
from draftwire.v1 import mapping_pb2 as pb
from draftwire.v1 import mapping_pb2_grpc
from orchestrator.replicas.identities import ServedModel
from orchestrator.replicas.pool import INFO_TIMEOUT, Replica

log = logging.getLogger(__name__)

_MAPPING_TIMEOUT = 120.0


async def map_vocabulary(served: ServedModel, replica: Replica[DraftInfo], info: DraftInfo) -> bool:
    """Whether the drafter can now use the target's tokenizer. One that has restarted is told again."""
    target = served.target.model
    stub = mapping_pb2_grpc.MappingStub(replica.channel)
    request = pb.MapVocabularyRequest(tokenizer_fingerprint=target.tokenizer_fingerprint)
    try:
        reply = await stub.MapVocabulary(request, timeout=INFO_TIMEOUT)
    except grpc.RpcError as error:
        if error.code() == grpc.StatusCode.UNIMPLEMENTED:  # the service is optional
            return False
        raise
    is_news = not reply.mapped or target.tokenizer_fingerprint not in replica.vocabularies
    if not reply.mapped:
        spelling = await asyncio.to_thread(Spelling.read, served.vocabulary.bundle.tokenizer_json, target.vocab_size)
        request.tokens.extend(spelling.tokens)
        request.special_ids.extend(spelling.special_ids)
        reply = await stub.MapVocabulary(request, timeout=_MAPPING_TIMEOUT)
    if is_news:
        overlap = Overlap(reply.shared_tokens, reply.target_tokens)
        log.warning(
            "%s has another tokenizer than %s, so it is being mapped: %s", info.model.name, target.name, overlap
        )
    return True
