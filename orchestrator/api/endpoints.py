"""The routes that generate: how each reads its body and writes its reply. The HTTP server and `batch` share them."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from draftwire.generation import Request
from orchestrator.api.anthropic.messages_reply import MessagesReply
from orchestrator.api.anthropic.messages_request import MessagesBody
from orchestrator.api.bodies import Body, parse_body
from orchestrator.api.dialects import Reply
from orchestrator.api.llama_cpp.infill_reply import InfillReply
from orchestrator.api.llama_cpp.infill_request import InfillBody
from orchestrator.api.openai.messages import chat_request
from orchestrator.api.openai.replies import ChatReply, CompletionReply
from orchestrator.api.openai.responses_reply import ResponsesReply
from orchestrator.api.openai.responses_request import ResponsesBody
from orchestrator.api.openai.schemas import ChatBody, CompletionBody


@dataclass(frozen=True)
class Exchange:
    body: Body
    requests: list[Request]
    reply: Reply


@dataclass(frozen=True)
class Endpoint:
    summary: str
    id_prefix: str
    body: type[Body]
    requests: Callable[[Any], list[Request]]
    reply: Callable[[Any, str], Reply]  # from the body and the reply's id

    def reply_id(self, request_id: str) -> str:
        """It ends in the client's own id for the request, if there is one."""
        return self.id_prefix + (request_id or secrets.token_hex(12))

    def read(self, data: bytes, reply_id: str) -> Exchange:
        """The reply is yet to be told the model's name."""
        body = parse_body(self.body, data)
        return Exchange(body, self.requests(body), self.reply(body, reply_id))


ENDPOINTS = {
    "/v1/completions": Endpoint(
        "OpenAI's completions", "cmpl-", CompletionBody, CompletionBody.requests, CompletionReply
    ),
    "/v1/chat/completions": Endpoint(
        "OpenAI's chat completions", "chatcmpl-", ChatBody, lambda body: [chat_request(body)], ChatReply
    ),
    "/v1/responses": Endpoint(
        "OpenAI's responses, stateless", "resp_", ResponsesBody, lambda body: [body.as_request()], ResponsesReply
    ),
    "/v1/messages": Endpoint(
        "Anthropic's messages", "msg_", MessagesBody, lambda body: [body.as_request()], MessagesReply
    ),
    "/infill": Endpoint("llama.cpp's code completion", "infill-", InfillBody, InfillBody.requests, InfillReply),
}
