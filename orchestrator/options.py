"""The orchestrator's flags."""

import ast
import json
import os
import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from draftwire.errors import ConfigError, InvalidRequestError
from draftwire.limits import MAX_TREE_NODES
from draftwire.process.commands.json_flags import require_object
from draftwire.process.flags import ENVIRONMENT_PREFIX, commas_in_environment, flag
from draftwire.process.options import ORCHESTRATOR_ADDRESS, ServerOptions

if TYPE_CHECKING:
    from draftwire.proposal import Budget


@dataclass(frozen=True)
class DefaultOptions:
    """What a request gets unless it says otherwise."""

    generation_config: str = flag(
        "auto", "The sampling defaults: auto is the model's, vllm is none, or a folder with a generation_config.json."
    )
    override_generation_config: str | None = flag(
        None, 'Changes to those, such as {"temperature": 0.6}. max_new_tokens is a limit.', callback=require_object
    )
    default_chat_template_kwargs: str | None = flag(
        None, 'Variables for the chat template, such as {"enable_thinking": false}.', callback=require_object
    )


@dataclass(frozen=True)
class RoundOptions:
    """Rounds and prompts."""

    num_speculative_tokens: int | None = flag(
        None, "Wait for a chain of this many in every round. Default: the planner decides.", min=0, max=MAX_TREE_NODES
    )
    speculative_token_tree: str | None = flag(None, "Wait for this tree of rank paths, such as [[0],[1],[0,0]].")
    draft_ahead: bool | None = flag(
        None, "Draft during verification. Default: where it pays, unless the shape is fixed."
    )
    draft_timeout: float | None = flag(None, "Seconds that a round waits for its proposal before going plain.", min=0)
    trace: str | None = flag(None, "Write a JSON line for each verified round to this file.")
    chat_template: str | None = flag(None, "A Jinja chat template, or its file, in place of the model's.")
    reasoning_parser: str | None = flag(
        None, "How the model marks its thinking, or none. Default: as its template does."
    )
    tool_call_parser: str | None = flag(None, "How the model writes a call. Default: as its template does.")
    enable_auto_tool_choice: bool = flag(False, "Accepted, as by vLLM. It is always on.")
    defaults: DefaultOptions = field(default_factory=DefaultOptions)

    def fixed_budget(self) -> "Budget | None":
        """The budget of every round, unless the planner is to decide."""
        from draftwire.proposal import Budget  # imports numpy, which --help should not wait for

        if self.speculative_token_tree is None:
            return None if self.num_speculative_tokens is None else Budget.chain(self.num_speculative_tokens)
        if self.num_speculative_tokens is not None:
            raise ConfigError("give --num-speculative-tokens or --speculative-token-tree, not both")
        try:
            paths = ast.literal_eval(self.speculative_token_tree.strip())
            if not paths or not all(type(rank) is int for path in paths for rank in path):
                raise ValueError
            budget = Budget.fixed(paths)
            budget.validate()
        except (ValueError, SyntaxError, TypeError):
            raise ConfigError(
                "--speculative-token-tree must be a list of rank paths, such as [[0],[1],[0,0]]"
            ) from None
        except InvalidRequestError as error:
            raise ConfigError(f"--speculative-token-tree: {error}") from None
        return budget


def _keep_blank_key(keys: list[str] | None) -> list[str] | None:
    """Spaces separate the keys in the environment. A variable of nothing else must be refused, not mean no key."""
    variable = os.getenv(f"{ENVIRONMENT_PREFIX}API_KEY", "")
    if not keys and variable.isspace():
        return [variable]
    return keys


def _first_key(keys: str | None) -> str | None:
    """A client may share its environment with a server that has several."""
    return next(iter((keys or "").split()), None)


@dataclass(frozen=True)
class FrontOptions:
    """What clients see."""

    listen: str = flag(ORCHESTRATOR_ADDRESS, "The gRPC address.")
    http: str | None = flag(None, "An address for OpenAI's and Anthropic's APIs, /health and /metrics.")
    served_model_name: list[str] | None = flag(
        None,
        "Names for the targets that have none of their own, as one model; replies give the first.",
        metavar="NAME...",
        callback=commas_in_environment,
    )
    api_key: list[str] | None = flag(
        None, "Refuse clients that do not present one of these keys.", metavar="KEY...", callback=_keep_blank_key
    )
    max_num_queued: int = flag(
        1024, "The most choices that wait for their turn at each model; more are refused.", min=0
    )
    allowed_origins: str | None = flag(
        None, 'The origins whose pages may call the HTTP API, such as ["*"]. Default: none.'
    )
    allowed_hosts: str | None = flag(
        None, "Without a key, the names by which the HTTP API may be called, besides local ones; or *."
    )
    allowed_media_domains: list[str] | None = flag(
        None,
        "The hosts from which a request's images may be fetched. Default: none.",
        metavar="HOST...",
        callback=commas_in_environment,
    )
    cache_scope: Literal["user", "client", "server"] = flag(
        "user", "Who shares caches: one user of one client, all the users of a client, or everyone."
    )
    seed: int | None = flag(None, "Decides the seeds of requests that have none, in the order in which they come.")
    any_port_if_taken: bool = flag(False, "If another program has --listen's port, take a free one.", hidden=True)

    def api_keys(self) -> list[str]:
        keys = _as_list(self.api_key)
        if not all(re.fullmatch(r"[!-~]+", key) for key in keys):
            # Most often a newline from a file. No header could carry it, so every client would be refused.
            raise ConfigError("--api-key must be printable ASCII, with no space or newline")
        return keys

    def model_names(self) -> list[str]:
        return _as_list(self.served_model_name)

    def origins(self) -> list[str]:
        return _read_list(self.allowed_origins, "--allowed-origins", example="https://example.com")

    def media_hosts(self) -> list[str]:
        hosts = [host.lower() for host in _as_list(self.allowed_media_domains)]
        for host in hosts:
            if not re.fullmatch(r"[\w.-]+|[\da-f]*:[\da-f]*:[\da-f:.]+", host):  # the second is for IPv6
                raise ConfigError(f"--allowed-media-domains takes whole host names such as example.com, not {host}")
        return hosts

    def hosts(self) -> list[str]:
        return [host.lower() for host in _read_list(self.allowed_hosts, "--allowed-hosts", example="example.com")]


def _as_list(values: list[str] | str | None) -> list[str]:
    """A program that builds the options may give one value as it is."""
    if isinstance(values, str):
        values = [values]
    return [value for value in values or () if value]


def _read_list(text: str | None, flag_name: str, example: str) -> list[str]:
    """From a JSON list, as vLLM takes it, or from names with commas between them."""
    text = (text or "").strip()
    try:
        items = json.loads(text) if text.startswith("[") else text.replace(",", " ").split()
    except ValueError:
        items = [None]
    if not all(isinstance(item, str) for item in items):
        raise ConfigError(f'{flag_name} must be a list such as ["{example}"] or ["*"]')
    return items


@dataclass(frozen=True)
class ServiceOptions:
    """How the two services are reached."""

    target: list[str] | None = flag(None, "Target addresses. A DNS name stands for all its records.", metavar="ADDR...")
    draft: list[str] | None = flag(None, "Draft addresses, likewise. Default: none.", metavar="ADDR...")
    max_num_seqs: int = flag(64, "The most choices of each model that run at once, over all its targets.", min=1)
    target_grace: float = flag(30.0, "Seconds that a stream waits for a target after losing one.", min=0)
    startup_timeout: float = flag(30.0, "Seconds after which it is ready with only some services.", min=0)
    service_ca_certs: str | None = flag(None, "Reach the services over TLS, trusting these authorities.")
    service_certfile: str | None = flag(None, "The certificate to present to the services.")
    service_keyfile: str | None = flag(None, "Its private key.")


@dataclass(frozen=True)
class OrchestratorOptions:
    services: ServiceOptions = field(default_factory=ServiceOptions)
    front: FrontOptions = field(default_factory=FrontOptions)
    rounds: RoundOptions = field(default_factory=RoundOptions)
    server: ServerOptions = field(default_factory=ServerOptions)


@dataclass(frozen=True)
class ServerChoice:
    """A server that is already running."""

    server: str | None = flag(None, "The gRPC address of a running orchestrator.")
    api_key: str | None = flag(None, "Its API key.", callback=_first_key)
    tls: bool = flag(False, "Reach it over TLS.")
    tls_ca_certs: str | None = flag(None, "Reach it over TLS, trusting these authorities.")
    tls_certfile: str | None = flag(None, "The certificate to present to it.")
    tls_keyfile: str | None = flag(None, "That certificate's private key.")
    model_name: str | None = flag(None, "Which of its models to use, if it has several.")
