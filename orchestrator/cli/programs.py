"""Shares out the flags of `up` among the three programs."""

import sys
from dataclasses import replace

from draftwire.errors import ConfigError
from draftwire.process.flags import to_arguments, variable_for
from draftwire.process.options import DEFAULT_TARGET, ServerOptions
from orchestrator.cli.options import StackOptions
from orchestrator.options import FrontOptions, ServiceOptions

ANY_PORT = "--listen=127.0.0.1:0"

_MODULES = {"orchestrator": "orchestrator", "target": "target_service", "draft": "draft_service"}


class Programs:
    """Each one's command line, which leaves out defaults. The caller says where the two services listen."""

    def __init__(self, options: StackOptions, front: FrontOptions, server: ServerOptions) -> None:
        self.options = apply_fusion(options)
        self._front = front
        self._server = server
        self._target = replace(
            options.target,
            revision=options.target.revision or options.revision,
            lora=options.target.lora or options.lora,
            hf_overrides=options.target.hf_overrides or options.hf_overrides,
        )
        if self._target.kv_cache_dtype == "auto":
            self._target = replace(self._target, kv_cache_dtype=options.kv_cache_dtype)
        self._service = ServerOptions(log_level=server.log_level, otlp_traces_endpoint=server.otlp_traces_endpoint)

    @property
    def has_drafter(self) -> bool:
        return self.options.draft_model != "none"

    @property
    def drafter_names_target(self) -> bool:
        """Whether the target is left to the drafter, which names one if it is a head."""
        return not self.options.target_model and self.options.draft_model not in (None, "none", "suffix", "auto")

    def draft(self) -> list[str]:
        options = self.options
        model, target = options.draft_model, options.target_model
        if target:
            model = model or "auto"  # the service's own default suits only the default target
        elif model == "auto":
            target = DEFAULT_TARGET
        named = _given(
            model=model,
            target_model=target,
            target_revision=self._target.revision,
            target_hf_overrides=self._target.hf_overrides,
        )
        groups = options.draft, options.capacity, options.drafter, self._service
        return serve_command("draft", *named, *to_arguments(*groups))

    def target(self, model: str | None) -> list[str]:
        groups = self._target, self.options.capacity, self.options.verify, self.options.images, self._service
        return serve_command("target", *_given(model=model), *to_arguments(*groups))

    def orchestrator(self, services: ServiceOptions) -> list[str]:
        services = replace(services, max_num_seqs=self.options.capacity.max_num_seqs)
        groups = services, replace(self._front, api_key=None), self.options.rounds, self._server
        return serve_command("orchestrator", *to_arguments(*groups))

    def service_variables(self) -> dict[str, str]:
        folder = self.options.download_dir
        return {"HF_HUB_CACHE": folder} if folder else {}

    def orchestrator_variables(self) -> dict[str, str]:
        """The keys go by environment, which other users cannot read as they can a command line."""
        return {variable_for("api-key"): " ".join(self._front.api_keys())}


def serve_command(role: str, *arguments: str) -> list[str]:
    return [sys.executable, "-P", "-m", _MODULES[role], "serve", *arguments]


def _given(**flags: str | None) -> list[str]:
    return [f"--{name.replace('_', '-')}={value}" for name, value in flags.items() if value]


def apply_fusion(options: StackOptions) -> StackOptions:
    """With --fused-draft-model there is no draft service, and a chain's length is compiled into the target."""
    verify, rounds = options.verify, options.rounds
    if not verify.fused_draft_model:
        return options
    if options.draft_model not in (None, "none"):
        raise ConfigError("give --draft-model or --fused-draft-model, not both")
    if rounds.speculative_token_tree:
        raise ConfigError("a fused head drafts a chain; for --speculative-token-tree, give the head as --draft-model")
    lengths = {verify.max_speculative_tokens, rounds.num_speculative_tokens} - {None}
    if len(lengths) > 1:
        raise ConfigError("for a fused head, --num-speculative-tokens and --max-speculative-tokens mean the same")
    return replace(
        options,
        draft_model="none",
        verify=replace(verify, max_speculative_tokens=next(iter(lengths), None)),
        rounds=replace(rounds, num_speculative_tokens=None),
    )
