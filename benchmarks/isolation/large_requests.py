"""Single requests that are past a limit, too complex, or just very large."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import grpc

from benchmarks.isolation.bystander import SECONDS
from benchmarks.isolation.case import Case, Servers
from draftwire.v1 import draft_pb2, target_pb2
from tests.support.hostile import PAST_A_LIMIT, TOO_COMPLEX, with_chat, with_prompt, with_schema


def record(fields: int) -> dict[str, Any]:
    properties = {f"field_{index}": {"type": "string", "description": "What it holds."} for index in range(fields)}
    return {"type": "object", "properties": properties, "required": list(properties)}


# Ten times what a busy client sends.
TEN_TIMES = {
    "a prompt of 7,000 tokens": lambda: with_prompt("word " * 7000),
    "500 messages": lambda: with_chat(messages=[{"role": "user", "content": "Go on."}] * 500),
    "300 tools": lambda: with_chat(
        tools=[{"type": "function", "function": {"name": f"f{i}", "parameters": record(5)}} for i in range(300)],
        tool_choice="required",
    ),
    "a schema of 300 fields": lambda: with_schema(record(300)),
    "3,000 biases": lambda: with_prompt("Hi", logit_bias=dict.fromkeys(map(str, range(3000)), 1)),
    "40 stop strings": lambda: with_prompt("Hi", stop=[f"stop {index}" for index in range(40)]),
    "80 prompts with 20 log-probabilities": lambda: with_prompt(["Hi"] * 80, logprobs=20),
}


def cases(servers: Servers) -> Iterator[Case]:
    def post(name: str, route: str, body: dict[str, Any], expected: str) -> Case:
        content = json.dumps(body, separators=(",", ":")).encode()
        return Case(name, partial(servers.post, route, content), expected)

    yield post("the first schema, which starts the grammars' worker", *with_schema(record(1)), expected="200")
    for name, make in (PAST_A_LIMIT | TOO_COMPLEX).items():
        route, body, _ = make()
        yield post(name, route, body, expected="400")
    for name, make in TEN_TIMES.items():
        yield post(name, *make(), expected="200")

    # A prompt's log-probabilities have each token's text, so the prompt is detokenized as an output is.
    no_text = with_prompt([servers.special_token] * 4000, echo=True, logprobs=1)
    yield post("4,000 special tokens, echoed", *no_text, expected="200")
    forced = {"logit_bias": {str(servers.special_token): 100}, "ignore_eos": True, "num_speculative_tokens": 16}
    yield post("4,000 tokens that have no text", *with_prompt("Hi", max_tokens=4000, **forced), expected="200")

    verify = partial(opening, servers.target, "Target/Verify", target_pb2.VerifyRequest, target_pb2.VerifyResponse)
    propose = partial(opening, servers.drafter, "Draft/Propose", draft_pb2.ProposeRequest, draft_pb2.ProposeResponse)
    yield Case("60 million tokens on Verify", verify(60_000_000), "RESOURCE_EXHAUSTED")
    yield Case("8 million tokens on Verify", verify(8_000_000), "INVALID_ARGUMENT")
    yield Case("10 million tokens on Propose", propose(10_000_000), "INVALID_ARGUMENT")


def opening(address: str, method: str, kind: Any, reply_kind: Any, tokens: int) -> Callable[[], str]:
    fields = {"tokens": [1] * tokens, "prompt_length": 1, "max_length": tokens + 1}
    message = kind(opened=[{"sequence": {"sequence": 1, "opening": fields}}]).SerializeToString()

    def send() -> str:
        with grpc.insecure_channel(address) as channel:
            call = channel.stream_stream(f"/draftwire.v1.{method}", response_deserializer=reply_kind.FromString)
            try:
                replies = list(call(iter([message]), timeout=SECONDS))
            except grpc.RpcError as error:
                return str(error.code().name)
        return next((error.status for reply in replies for error in reply.errors), "OK")

    return send
