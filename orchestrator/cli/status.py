"""The status command."""

from rich.console import Console
from rich.table import Table

from draftwire.generation import ServerInfo
from draftwire.info import ModelInfo
from draftwire.process.escaping import one_line


def show_status(info: ServerInfo) -> None:
    console = Console(highlight=False, markup=False, soft_wrap=True, width=None if Console().is_terminal else 200)
    for place, part in enumerate(info.models or [info]):
        if place:
            console.print()
        _show_model(console, part)


def _show_model(console: Console, info: ServerInfo) -> None:
    model, acceptance = info.model, info.acceptance
    if model.name:
        aliases = f" (also {', '.join(info.names[1:])})" if info.names[1:] else ""
        console.print(f"model: {one_line(model.name + aliases)}, context {model.max_model_len}")
    else:
        console.print("model: no target has answered")
    console.print(f"requests: {info.running} running, {info.waiting} waiting")
    if acceptance.rounds:
        tokens = info.generated_tokens / acceptance.rounds
        console.print(f"rounds: {tokens:.2f} tokens a round, over all {acceptance.rounds}")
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
    table = Table(
        "service", "address", "model", "runner", "output", "streams", "cache", "state", box=None, pad_edge=False
    )
    for column in table.columns:
        column.overflow = "fold"
    for role, replicas in (("target", info.targets), ("draft", info.drafters)):
        for replica in replicas:
            model, load = replica.model, replica.load
            runner = f"{model.runner} {model.dtype if model.quantization == 'none' else model.quantization}"
            output = _exactness(model) if role == "target" and model.runner else ""
            cache = f"{1 - load.free_cache_tokens / load.cache_tokens:.0%}" if load.cache_tokens else ""
            draining = replica.state == "draining"
            state = replica.problem or ("serving only the requests that began on it" if draining else "serving")
            cells = role, replica.address, model.name, runner, output, str(load.open_sequences), cache, state
            table.add_row(*map(one_line, cells))
    console.print(table, soft_wrap=False)


def _exactness(model: ModelInfo) -> str:
    return "exact" if model.exact else "not exact"
