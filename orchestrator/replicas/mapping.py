"""Having a draft model with another tokenizer map the target's vocabulary onto its own."""

import asyncio
import logging
from dataclasses import replace

import grpc

from draftwire.info import DraftInfo
from draftwire.spelling import Overlap, Spelling
from draftwire.v1 import mapping_pb2 as pb
from draftwire.v1 import mapping_pb2_grpc
from orchestrator.replicas.identities import ServedModel
from orchestrator.replicas.pool import INFO_TIMEOUT, Replica

log = logging.getLogger(__name__)

_MAPPING_TIMEOUT = 120.0


async def mapped_onto(served: ServedModel, replica: Replica[DraftInfo], info: DraftInfo) -> DraftInfo:
    """The drafter as one with the target's tokenizer, if it can be that. One that has restarted is told again."""
    target = served.target.model
    if info.model.tokenizer_fingerprint in ("", target.tokenizer_fingerprint):
        return info
    stub = mapping_pb2_grpc.MappingStub(replica.channel)
    request = pb.MapVocabularyRequest(tokenizer_fingerprint=target.tokenizer_fingerprint)
    try:
        reply = await stub.MapVocabulary(request, timeout=INFO_TIMEOUT)
    except grpc.RpcError as error:
        if error.code() == grpc.StatusCode.UNIMPLEMENTED:  # an earlier release
            return info
        raise
    is_news = not reply.mapped or not replica.info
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
    return replace(info, model=replace(info.model, tokenizer_fingerprint=target.tokenizer_fingerprint))
