"""The status command."""

from rich.console import Console
from rich.table import Table

from draftwire.generation import ServerInfo
from draftwire.process.escaping import one_line


def show_status(info: ServerInfo) -> None:
    console = Console(highlight=False, markup=False, soft_wrap=True, width=None if Console().is_terminal else 200)
    model, acceptance = info.model, info.acceptance
    console.print(
        f"model: {one_line(model.name)}, context {model.max_model_len}"
        if model.name
        else "model: no target has answered"
    )
    console.print(f"requests: {info.running} running, {info.waiting} waiting")
    if acceptance.rounds:
        # An orchestrator of an earlier release does not count its tokens.
        tokens = info.generated_tokens or acceptance.rounds + acceptance.accepted_tokens
        console.print(f"rounds: {tokens / acceptance.rounds:.2f} tokens a round, over all {acceptance.rounds}")
    if acceptance.drafts:
        console.print(
            f"drafting: in {acceptance.drafts / acceptance.rounds:.0%} of the rounds, "
            f"{acceptance.accepted_tokens / acceptance.draft_tokens:.0%} of {acceptance.draft_tokens} "
            "proposed tokens accepted"
        )
    if info.speedup is not None:
        console.print(f"speed-up: about {info.speedup:.2f} times plain decoding, as estimated over recent rounds")
    if info.resting:
        console.print(f"drafting rests: {one_line(info.resting)}")
    if info.target_failovers or info.draft_failovers:
        console.print(f"failovers: {info.target_failovers} from a target, {info.draft_failovers} from a drafter")
    table = Table("service", "address", "model", "runner", "streams", "cache", "state", box=None, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for role, replicas in (("target", info.targets), ("draft", info.drafters)):
        for replica in replicas:
            model, load = replica.model, replica.load
            runner = f"{model.runner} {model.dtype if model.quantization == 'none' else model.quantization}"
            cache = f"{1 - load.free_cache_tokens / load.cache_tokens:.0%}" if load.cache_tokens else ""
            draining = replica.state == "draining"
            state = replica.problem or ("serving only the requests that began on it" if draining else "serving")
            cells = role, replica.address, model.name, runner, str(load.open_sequences), cache, state
            table.add_row(*map(one_line, cells))
    console.print(table, soft_wrap=False)
