"""The status command."""

from rich.console import Console
from rich.table import Table

from draftwire.generation import ServerInfo


def show_status(info: ServerInfo) -> None:
    console = Console(highlight=False, markup=False, soft_wrap=True, width=None if Console().is_terminal else 200)
    model, acceptance = info.model, info.acceptance
    console.print(
        f"model: {model.name}, context {model.max_model_len}" if model.name else "model: no target has answered"
    )
    console.print(f"requests: {info.running} running, {info.waiting} waiting")
    if acceptance.drafts:
        console.print(
            f"drafting: {acceptance.accepted_tokens / acceptance.draft_tokens:.0%} of {acceptance.draft_tokens} "
            f"proposed tokens accepted, {1 + acceptance.accepted_tokens / acceptance.drafts:.2f} tokens a round"
        )
    table = Table("service", "address", "model", "runner", "streams", "cache", "state", box=None, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for role, replicas in (("target", info.targets), ("draft", info.drafters)):
        for replica in replicas:
            model, load = replica.model, replica.load
            runner = f"{model.runner} {model.dtype if model.quantization == 'none' else model.quantization}"
            cache = f"{1 - load.free_cache_tokens / load.cache_tokens:.0%}" if load.cache_tokens else ""
            state = replica.problem or "serving"
            table.add_row(role, replica.address, model.name, runner, str(load.open_sequences), cache, state)
    console.print(table, soft_wrap=False)
