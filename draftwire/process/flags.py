"""Groups of command-line flags, declared once as dataclasses and shared between commands.

A group's docstring is its heading in --help; a group without one stands under the heading of the group that holds it.
Each flag can also be set as DRAFTWIRE_<FLAG>, or in the file that --config names. This module and the groups import
nothing slow, so --help is instant.
"""

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Iterator
from typing import Annotated, Any, TypeVar, get_args, get_origin

import typer

from draftwire.process.commands.app import App
from draftwire.process.commands.command_line import RUNNING, CommandLine

T = TypeVar("T")

ENVIRONMENT_PREFIX = "DRAFTWIRE_"


def flag(default: T, help: str, **options: Any) -> T:
    """A dataclass field that is also a flag. `options` are those of `typer.Option`."""
    return dataclasses.field(default=default, metadata={"help": help, **options})


def variable_for(flag_name: str) -> str:
    return ENVIRONMENT_PREFIX + flag_name.replace("-", "_").upper()


def commas_in_environment(
    context: typer.Context, parameter: typer.CallbackParam, values: list[str] | None
) -> list[str] | None:
    """The `callback` of a repeated flag whose values may hold spaces, at which typer would split its variable."""
    source = context.get_parameter_source(str(parameter.name))
    if source and source.name == "ENVIRONMENT":
        return [value.strip() for value in os.environ[str(parameter.envvar)].split(",")]
    return values


def new_app(description: str) -> typer.Typer:
    return App(description)


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Turn each dataclass parameter into its flags. `Annotated[Group, "draft"]` prefixes them with --draft-."""
    own = inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def run(**values: Any) -> None:
        command(**{parameter.name: _collect(parameter.name, parameter.annotation, "", values) for parameter in own})

    parameters: list[inspect.Parameter] = []
    for parameter in own:
        if group := _group(parameter.annotation):
            parameters += _parameters(*group)
        else:
            parameters.append(parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY))
    parameters.append(inspect.Parameter("config", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=_CONFIG))
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def to_arguments(*groups: Any) -> list[str]:
    """The command-line arguments that give these groups, leaving out defaults."""
    arguments: list[str] = []
    for group in groups:
        for field in dataclasses.fields(group):
            value, name = getattr(group, field.name), field.name.replace("_", "-")
            if dataclasses.is_dataclass(value):
                arguments += to_arguments(value)
            elif value == field.default:
                continue
            elif isinstance(value, bool):
                arguments.append(f"--{name}" if value else f"--no-{name}")
            else:
                arguments += [f"--{name}={item}" for item in (value if isinstance(value, list) else [value])]
    return arguments


def flag_names(group: Any) -> set[str]:
    """Without their leading dashes."""
    return {parameter.name.replace("_", "-") for parameter in _parameters(group, "")}


def typed_flags(group: Any) -> dict[str, str]:
    """Those of the group's flags that the command line sets, as opposed to the environment, and how each was spelt."""
    names = flag_names(group)
    return {flag: spelling for flag, spelling in RUNNING.get(CommandLine()).typed.items() if flag[2:] in names}


def _group(annotation: Any) -> tuple[Any, str] | None:
    kind, prefix = get_args(annotation)[:2] if get_origin(annotation) is Annotated else (annotation, "")
    return (kind, f"{prefix}_" if prefix else "") if dataclasses.is_dataclass(kind) else None


def _apply_config(context: typer.Context, path: str | None) -> None:
    """The file gives the flags' defaults, so the command line and the environment override it."""
    if path:
        from draftwire.process.commands.config_file import read_config

        context.default_map = read_config(path, context.command.params)


_CONFIG = Annotated[
    str | None,
    typer.Option(
        "--config",
        help="A YAML file of flags, such as max-model-len: 8k.",
        metavar="FILE",
        envvar=variable_for("config"),
        show_envvar=False,
        is_eager=True,
        callback=_apply_config,
    ),
]


def _heading(group: Any, prefix: str) -> str | None:
    text = (group.__doc__ or "").partition("\n")[0].removesuffix(".")
    if not text or text.startswith(f"{group.__name__}("):  # dataclass made that one up
        return None
    return f"{prefix.replace('_', ' ').strip().capitalize()}: {text[0].lower()}{text[1:]}" if prefix else text


def _parameters(group: Any, prefix: str, heading: str | None = None) -> Iterator[inspect.Parameter]:
    heading = _heading(group, prefix) or heading
    for field in dataclasses.fields(group):
        if inner := _group(field.type):
            yield from _parameters(inner[0], prefix + inner[1], heading)
            continue
        name = prefix + field.name
        dashed = name.replace("_", "-")
        spelling = f"--{dashed}/--no-{dashed}" if field.default is True or field.type == bool | None else f"--{dashed}"
        settings = {"envvar": variable_for(name), **field.metadata}
        option = typer.Option(spelling, show_envvar=False, rich_help_panel=heading, **settings)
        annotation = Annotated[field.type, option]  # type: ignore[name-defined]
        yield inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=annotation)


def _collect(name: str, annotation: Any, prefix: str, values: dict[str, Any]) -> Any:
    if not (group := _group(annotation)):
        return values[prefix + name]
    kind, prefix = group[0], prefix + group[1]
    given = [field for field in dataclasses.fields(kind) if _group(field.type) or prefix + field.name in values]
    return kind(**{field.name: _collect(field.name, field.type, prefix, values) for field in given})
