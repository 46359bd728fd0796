"""--config: a YAML file whose keys are the command's flags, as in vLLM."""

import difflib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer
import yaml

from draftwire.process.commands.vllm_keys import as_our_flags

_OPPOSITES = {"true": "false", "yes": "false", "on": "false", "false": "true", "no": "true", "off": "true"}


def read_config(path: str, parameters: list[Any]) -> dict[str, Any]:
    """The value of each parameter that the file sets, as the text that one would type for it."""
    options = [each for each in parameters if each.param_type_name == "option" and each.name != "config"]
    flags = {spelling.removeprefix("--"): each for each in options for spelling in (*each.opts, *each.secondary_opts)}
    values: dict[str, Any] = {}
    address: dict[str, str] = {}
    for where, name, node in _settings(path):
        if name in ("host", "port") and "http" in flags:  # vLLM's, for the HTTP address
            address[name] = _text(node)
            continue
        # Where several models run, vLLM's names are the target's.
        option = flags.get(name) or flags.get(f"target-{name}")
        if not option:
            similar = difflib.get_close_matches(name, flags, 1, cutoff=0.8)
            hint = f"; did you mean {similar[0]}?" if similar else ""
            raise typer.BadParameter(f"{where}: this command has no flag {name[:100]!r}{hint}")
        if option.name in values:
            raise typer.BadParameter(f"{where}: {option.opts[0]} is set twice")
        values[option.name] = _value(node, option, negated=f"--{name}" in option.secondary_opts)
    if address and "http" in values:
        raise typer.BadParameter(f"{path}: give http, or host and port, not both")
    if address:
        host, port = address.get("host", "127.0.0.1").strip("[]"), address.get("port", 8000)
        values["http"] = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    return values


def _settings(path: str) -> Iterator[tuple[str, str, yaml.Node]]:
    """Where each is, its name and its value, with vLLM's own put in our terms."""
    for key, node in _entries(path):
        where = f"{path}, line {key.start_mark.line + 1}"
        name = str(key.value).lower().replace("_", "-").removeprefix("--")
        if node.tag.endswith(":null"):
            continue
        if isinstance(node, yaml.SequenceNode):
            yield where, name, node
            continue
        try:
            for flag, text in as_our_flags(name, _text(node)):
                yield where, flag, yaml.ScalarNode(node.tag, text)
        except ValueError as error:
            raise typer.BadParameter(f"{where}: {error}") from None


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


def _value(node: yaml.Node, option: Any, negated: bool) -> str | list[str]:
    if option.multiple:
        return list(map(_text, node.value if isinstance(node, yaml.SequenceNode) else [node]))
    text = _text(node)
    return _OPPOSITES.get(text.lower(), text) if negated else text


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
