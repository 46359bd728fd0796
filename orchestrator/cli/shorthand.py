"""What MODEL, --host and --port stand for, so that `up` starts as other servers do."""

import re
from dataclasses import replace
from pathlib import Path

from draftwire.errors import ConfigError
from draftwire.process.flags import typed_flags
from draftwire.process.options import ORCHESTRATOR_ADDRESS
from draftwire.rpc.address import Address
from orchestrator.cli.options import HttpFlags, StackOptions
from orchestrator.options import FrontOptions

_HTTP_ADDRESS = "127.0.0.1:8000"
_HUB_NAME = re.compile(r"[\w.-]+/[\w.:-]+")


def with_model(stack: StackOptions, model: str | None) -> StackOptions:
    if model is None:
        return stack
    if not model:
        raise ConfigError("MODEL is empty")
    if spelling := typed_flags(StackOptions).get("--target-model"):
        raise ConfigError(f"give MODEL or {spelling}, not both")
    return replace(stack, target_model=model)


def with_http(front: FrontOptions, flags: HttpFlags) -> FrontOptions:
    """--host and --port each replace their part of --http."""
    if flags == HttpFlags():
        return front
    address = Address.parse(front.http or _HTTP_ADDRESS)
    if flags.host:
        address = replace(address, host=flags.host.strip("[]"))
    if flags.port is not None:
        address = replace(address, port=flags.port)
    return replace(front, http=str(address))


def front_of_up(
    front: FrontOptions, flags: HttpFlags, stack: StackOptions, model: str | None, *, supervised: bool
) -> FrontOptions:
    """Whoever names the model as vLLM or llama.cpp do expects HTTP, and does not know of the gRPC port."""
    if not stack.target_model:
        _refuse_model_among_keys(front.api_keys())
    spelling = typed_flags(StackOptions).get("--target-model", "--target-model")
    expects_http = bool(model or not spelling.startswith("--target")) and not supervised
    if expects_http:
        front = replace(front, http=front.http or _HTTP_ADDRESS)
    # So two servers can share a host by their --port alone.
    is_default = front.listen == ORCHESTRATOR_ADDRESS and "--listen" not in typed_flags(FrontOptions)
    if is_default and (expects_http or flags.port is not None):
        front = replace(front, any_port_if_taken=True)
    return with_http(front, flags)


def _refuse_model_among_keys(keys: list[str]) -> None:
    """--api-key takes every word that follows it, and a model's name is no secret."""
    if len(keys) > 1 and "--api-key" in typed_flags(FrontOptions):
        last = keys[-1]
        if _HUB_NAME.fullmatch(last) or last.endswith(".gguf") or Path(last[:255], "config.json").is_file():
            raise ConfigError("the last of --api-key's keys looks like a model; put MODEL before the flags")
