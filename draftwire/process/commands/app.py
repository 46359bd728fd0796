"""A program's commands, and how their help is laid out."""

import textwrap
from collections import defaultdict
from collections.abc import Callable
from typing import Annotated, Any, ClassVar

import typer
from typer.core import TyperCommand

from draftwire.process.commands.command_line import RUNNING, read_command_line
from draftwire.process.escaping import one_line
from draftwire.process.reporting import PipeReporter

_FIRST_HEADING = "Options"


class GroupedCommand(TyperCommand):
    """It takes other servers' flags too, and its help has a section for each heading that its own give."""

    first: ClassVar[tuple[str, ...]] = ()

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        line = read_command_line(args, self.get_params(ctx))
        RUNNING.set(line)
        problems = line.problems
        if not problems:
            try:
                return super().parse_args(ctx, list(line.words))
            except typer.BadParameter as error:
                problems = error.format_message().splitlines()
        if "--supervised" in line.typed:
            PipeReporter().failed("; ".join(problems))
            raise typer.Exit(2)
        ctx.fail("\n       ".join(map(one_line, problems)))
        return []

    def format_options(self, ctx: Any, formatter: Any) -> None:
        shown: dict[tuple[str, ...], str] = {}  # headings, by what their sections say
        for heading, records in self._sections(ctx).items():
            texts = tuple(text for _, text in records)
            with formatter.section(heading):
                if texts in shown:
                    formatter.write_text(f'As under "{shown[texts]}":')
                    _write_names(formatter, [spelling.split()[0] for spelling, _ in records])
                else:
                    formatter.write_dl(records)
            shown.setdefault(texts, heading)

    def _sections(self, ctx: Any) -> dict[str, list[tuple[str, str]]]:
        sections: dict[str, list[tuple[str, str]]] = defaultdict(list, {"Arguments": [], _FIRST_HEADING: []})
        parameters = sorted(self.get_params(ctx), key=self._place)
        for parameter in parameters:
            record = parameter.get_help_record(ctx)
            if record and parameter.param_type_name == "argument":
                sections["Arguments"].append(record)
            elif record and parameter.opts[0] in self.first:
                sections[_FIRST_HEADING].append(record)
            elif record:
                sections[getattr(parameter, "rich_help_panel", None) or self._other_heading].append(record)
        return {heading: records for heading, records in sections.items() if records}

    @property
    def _other_heading(self) -> str:
        return "Other options" if self.first else _FIRST_HEADING

    def _place(self, parameter: Any) -> int:
        return (*self.first, parameter.opts[0]).index(parameter.opts[0])


def showing_first(*flags: str) -> type[GroupedCommand]:
    """For a command's `cls`: its help begins with the flags that most people need."""
    return type("GroupedCommand", (GroupedCommand,), {"first": flags})


class App(typer.Typer):
    def __init__(self, description: str) -> None:
        super().__init__(
            help=description,
            no_args_is_help=True,
            add_completion=False,
            rich_markup_mode=None,
            pretty_exceptions_enable=False,
            context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
        )
        self.callback()(_program)  # also keeps a lone command a subcommand

    def command(self, name: str | None = None, **options: Any) -> Callable[[Any], Any]:
        return super().command(name, **{"cls": GroupedCommand, **options})


def version() -> str:
    from importlib import metadata

    try:
        return metadata.version("draftwire")
    except metadata.PackageNotFoundError:
        return "unknown"  # a source tree that was not installed


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"draftwire {version()}")
        raise typer.Exit


def _program(
    version: Annotated[
        bool, typer.Option("--version", "-v", help="Show the version and exit.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


def _write_names(formatter: Any, names: list[str]) -> None:
    indent = " " * formatter.current_indent
    options: dict[str, Any] = {"initial_indent": indent, "subsequent_indent": indent, "break_on_hyphens": False}
    formatter.write(textwrap.fill(", ".join(names), formatter.width, **options) + "\n")
