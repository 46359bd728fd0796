"""What --fused-draft-model means for the other flags of a command that starts the three programs."""

from dataclasses import replace

from draftwire.errors import ConfigError
from orchestrator.cli.options import StackOptions


def apply_fusion(options: StackOptions) -> StackOptions:
    """The target drafts by itself, so there is no draft service, and a chain's length is compiled into the target."""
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
