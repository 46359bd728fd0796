"""From a --model to the drafter that serves it."""

from draft_service.drafters.base.drafter import Drafter
from draft_service.drafters.suffix import SuffixDrafter
from draft_service.options import DraftOptions
from draftwire.errors import ConfigError
from draftwire.process.options import HeadOptions
from draftwire.process.reporting import Reporter


def load_drafter(options: DraftOptions, reporter: Reporter) -> Drafter:
    if options.model == "suffix":
        if options.drafter.head != HeadOptions():
            raise ConfigError("the suffix drafter has no aux layers, RoPE base or norm flags to override")
        return SuffixDrafter(options.drafter.suffix_store_tokens)
    if options.drafter.suffix_store_tokens:
        raise ConfigError("--suffix-store-tokens is for the suffix drafter")
    from draft_service.networks import load_network_drafter  # imports torch, which the suffix drafter does without

    return load_network_drafter(options, reporter)
