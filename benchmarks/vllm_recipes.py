"""The share of the `vllm serve` commands in vLLM's recipes whose flags `draftwire up` takes as they are.

No model is loaded. A command passes if `up` accepts it, each of the three programs accepts the command line that `up`
would give it, and the orchestrator accepts its parsers and defaults. Whether the model is supported is not judged.
"""

import argparse
import re
import shlex
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from unittest import mock

import typer
import yaml

from benchmarks.harness import table
from draft_service.cli import app as draft_app
from draftwire.errors import ConfigError
from orchestrator.cli.main import app
from orchestrator.cli.programs import Programs
from orchestrator.defaults import RequestDefaults
from orchestrator.options import ServiceOptions
from target_service.cli import app as target_app

_COMMANDS = {
    name: typer.main.get_command(each).commands
    for name, each in {"orchestrator": app, "target_service": target_app, "draft_service": draft_app}.items()
}
_SERVE = re.compile(r"^[^#\n]*?\bvllm serve ", re.MULTILINE)
_END = re.compile(r"[&|;]|[12]?>")
_NOT_TEXT = {"--omni", "pooling"}  # vLLM-Omni's pictures, video and speech; embeddings and scores
_LONGEST_COMMAND = 25  # lines, within quotes


def guides(recipes: Path) -> Iterator[str]:
    for path in sorted(recipes.glob("[!.]*/**/*.md")):
        yield path.read_text()
    for path in sorted(recipes.glob("models/**/*.yaml")):
        yield yaml.safe_load(path.read_text()).get("guide") or ""


def commands_in(guide: str) -> Iterator[tuple[str, ...]]:
    """The words after `vllm serve`, with the shell variables that the guide sets."""
    variables = dict(re.findall(r"""^\s*(?:export )?(\w+)=["']?([^\s"'$]+)""", guide, re.MULTILINE))
    for block in re.findall(r"```[^\n]*\n(.*?)```", guide, re.DOTALL):
        block = re.sub(r"\\[ \t]*\n", " ", block)
        block = re.sub(r"\$\{\w+:-([^}]*)\}", r"\1", block)
        block = re.sub(r"\$\{?(\w+)\}?", lambda found: variables.get(found[1], found[0]), block)
        for found in _SERVE.finditer(block):
            lines = block[found.end() :].split("\n")
            for count in range(1, _LONGEST_COMMAND):
                with suppress(ValueError):  # a quote is still open
                    words = shlex.split("\n".join(lines[:count]), comments=True)
                    yield tuple(takewhile(lambda word: not _END.match(word), words))
                    break


def refusals(words: tuple[str, ...]) -> list[str]:
    try:
        with (
            mock.patch("orchestrator.cli.stack.Stack") as stack,
            mock.patch("orchestrator.cli.main.configure_logging"),
            mock.patch("orchestrator.cli.main.Reporter.failed", side_effect=_raise),
        ):
            _COMMANDS["orchestrator"]["up"].main(list(words), standalone_mode=False)
        options, front, server, _ = stack.call_args.args
        programs = Programs(options, front, server)
        for command in (
            programs.draft(),
            programs.target(options.target_model),
            programs.orchestrator(ServiceOptions()),
        ):
            module, name, *arguments = command[command.index("-m") + 1 :]
            _COMMANDS[module][name].make_context(name, arguments)
        options.rounds.fixed_budget()
        RequestDefaults(replace(options.rounds, chat_template=None))  # that file is in vLLM's own repository
    except Exception as error:  # typer does not export its usage errors
        return [line.strip() for line in str(error).splitlines()]
    return []


def _raise(message: str) -> None:
    raise ConfigError(message)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", type=Path, help="a checkout of vllm-project/recipes")
    parser.add_argument("--verbose", action="store_true", help="print each refused command, and why")
    args = parser.parse_args()
    commands = dict.fromkeys(words for guide in guides(args.recipes) for words in commands_in(guide))
    results = {words: refusals(words) for words in commands}
    text = {words: causes for words, causes in results.items() if _NOT_TEXT.isdisjoint(words)}
    rows = []
    for name, group in {"All": results, "Those that generate text": text}.items():
        taken = sum(not causes for causes in group.values())
        rows.append([name, str(len(group)), str(taken), f"{taken / len(group):.0%}"])
    print(table(["Distinct commands", "Count", "Taken", "Share"], rows))
    flags = Counter(flag for causes in text.values() for flag in {re.split(": | must", cause)[0] for cause in causes})
    print(table(["Refused in a command for text", "Commands"], [[flag, str(n)] for flag, n in flags.most_common()]))
    for words, causes in text.items():
        if causes and args.verbose:
            print(shlex.join(words), *causes, sep="\n  ", file=sys.stderr)


if __name__ == "__main__":
    main()
