"""--config: a YAML file whose keys are the command's flags, as in vLLM."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer
import yaml

from draftwire.process.commands.foreign.translation import Flag, Translator
from draftwire.process.escaping import one_line


def read_config(path: str, parameters: list[Any]) -> dict[str, Any]:
    """The value of each parameter that the file sets, as the text that one would type for it."""
    translator = Translator(each for each in parameters if each.name != "config")
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for option, flag in translator.translate(_flags(path, translator)):
        if origins.setdefault(option.name, flag.origin) != flag.origin:
            translator.problems.append(f"{flag.origin}: {option.opts[0]} is set twice")
        if option.multiple:
            values.setdefault(option.name, []).append(flag.text)
        else:
            values[option.name] = flag.text
    if translator.problems:
        raise typer.BadParameter("\n".join(map(one_line, translator.problems)))
    # As --http, which DRAFTWIRE_HTTP then overrules.
    if "host" in values or "port" in values:
        if "http" in values:
            raise typer.BadParameter(f"{path}: give http, or host and port, not both")
        host, port = values.pop("host", "127.0.0.1").strip("[]"), values.pop("port", 8000)
        values["http"] = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    return values


def _flags(path: str, translator: Translator) -> Iterator[Flag]:
    for key, node in _entries(path):
        name = "--" + str(key.value).lower().removeprefix("--")
        origin = f"{path}, line {key.start_mark.line + 1}, {name[2:100]}"
        if node.tag.endswith(":null"):
            continue
        option = translator.option(name.replace("_", "-"))
        is_repeated = option and option.multiple and isinstance(node, yaml.SequenceNode)
        for item in node.value if is_repeated else [node]:
            yield Flag(name, _text(item), origin)


def _entries(path: str) -> list[tuple[yaml.Node, yaml.Node]]:
    """As nodes, which keep their text: YAML would read a revision 1.10 as 1.1, and a key 0123 as 83."""
    try:
        root = yaml.compose(Path(path).expanduser().read_bytes(), yaml.SafeLoader)
    except OSError as error:
        raise typer.BadParameter(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise typer.BadParameter(f"{path}{line}: this is not YAML ({error.problem})") from None
    except yaml.YAMLError:
        raise typer.BadParameter(f"{path} is not text in UTF-8") from None
    if root is None or root.tag.endswith(":null"):
        return []
    if not isinstance(root, yaml.MappingNode):
        raise typer.BadParameter(f"{path} must have a flag on each line, such as max-model-len: 8k")
    return list(root.value)


def _text(node: yaml.Node) -> str:
    """A flat list is its items with commas between them, and anything deeper is JSON."""
    if isinstance(node, yaml.ScalarNode):
        return str(node.value)
    if all(isinstance(item, yaml.ScalarNode) for item in node.value):
        return ",".join(item.value for item in node.value)
    try:
        return json.dumps(yaml.safe_load(yaml.serialize(node)))
    except (yaml.YAMLError, TypeError, ValueError):
        raise typer.BadParameter(f"line {node.start_mark.line + 1}: this value cannot be written as JSON") from None
