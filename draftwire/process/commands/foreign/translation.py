"""From flags in anybody's spelling to one command's own options."""

import difflib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from draftwire.errors import ConfigError
from draftwire.process.commands.foreign import llama_cpp, vllm
from draftwire.process.commands.foreign.rules import Rule, Takes
from draftwire.process.commands.json_flags import merged, read_object

SWITCH_VALUES = {
    **dict.fromkeys(("true", "on", "yes", "1"), "true"),
    **dict.fromkeys(("false", "off", "no", "0"), "false"),
    "auto": "auto",
}

_TABLES = vllm.RULES | llama_cpp.RULES
_RULES = {spelling: rule for spellings, rule in _TABLES.items() for spelling in spellings.split()}
_VALUES = vllm.VALUES | llama_cpp.VALUES
# Under one name, so that the keys that are given to each meet.
_OBJECT_NAMES = {
    spelling: spellings.split()[0]
    for spellings, rule in _TABLES.items()
    for spelling in spellings.split()
    if rule.takes == "object"
}


class Flag(NamedTuple):
    name: str  # with its dashes. What follows a dot is a key of its JSON.
    text: str
    origin: str  # for a message: as it was typed, or where in a file it is


class Translator:
    """For one command line or file. It goes on past a refusal, so that the user hears of them all at once."""

    def __init__(self, parameters: Iterable[Any]) -> None:
        options = [each for each in parameters if each.param_type_name == "option"]
        self._own = {spelling: option for option in options for spelling in option.opts}
        self._rules = {name: rule for name, rule in _RULES.items() if name not in self._own}
        self.problems: list[str] = []
        self.ignored: list[str] = []

    def option(self, name: str) -> Any:
        """Where several models run, a name without a prefix is the target's."""
        return self._own.get(name) or self._own.get(f"--target-{name.removeprefix('--')}")

    def is_own(self, spelling: str) -> bool:
        name, _ = self._plain_name(spelling)
        return name not in self._rules and bool(self.option(name))

    def takes(self, spelling: str) -> Takes | None:
        """None for a flag that nobody has."""
        name, _ = self._plain_name(spelling)
        if "." in name:
            return "value"
        if name in self._rules:
            return self._rules[name].takes
        if not (option := self.option(name)):
            return None
        if option.is_flag:
            return "nothing"
        return "values" if (option.metavar or "").endswith("...") else "value"

    def translate(self, given: Iterable[Flag]) -> list[tuple[Any, Flag]]:
        """Each with the option that it sets."""
        flags = self._joined(map(self._respelt, given))
        early = {name: rule for name, rule in self._rules.items() if rule.takes != "object"}
        late = {name: rule for name, rule in self._rules.items() if rule.takes == "object"} | llama_cpp.GATHERED
        for rules in (early, late):
            flags = self._joined(self._applied(rules, flags))
        settings = []
        for flag in flags:
            with self._noting_refusal(flag):
                settings += self._resolved(flag)
        return settings

    def _plain_name(self, spelling: str) -> tuple[str, bool]:
        """With dashes for underscores and without --no-, and whether it had that."""
        name, dot, keys = spelling.partition(".")
        name = name.replace("_", "-")
        if name.startswith("--no-") and name not in self._rules and self.takes(f"--{name[5:]}") == "nothing":
            return f"--{name[5:]}", True
        return _OBJECT_NAMES.get(name, name) + dot + keys, False

    def _respelt(self, flag: Flag) -> Flag:
        name, negated = self._plain_name(flag.name)
        text = flag.text
        if self.takes(name) == "nothing":
            text = SWITCH_VALUES.get(text.lower(), text)
        if negated:
            text = {"true": "false", "false": "true"}.get(text, text)
        return Flag(name, text, flag.origin)

    def _joined(self, given: Iterable[Flag]) -> list[Flag]:
        """A flag and its dotted forms become one JSON object."""
        flags = list(given)
        dotted = {flag.name.partition(".")[0] for flag in flags if "." in flag.name}
        result: list[Flag] = []
        places: dict[str, int] = {}
        for flag in flags:
            name, *keys = flag.name.split(".")
            if name not in dotted:
                result.append(flag)
                continue
            if name not in places:
                places[name] = len(result)
                result.append(Flag(name, "{}", flag.origin))
            whole = result[places[name]]
            with self._noting_refusal(flag):
                text = json.dumps(_with_keys(read_object(whole.text), keys, flag.text))
                result[places[name]] = whole._replace(text=text)
        return result

    def _applied(self, rules: Mapping[str, Rule], flags: list[Flag]) -> Iterator[Flag]:
        for flag in flags:
            if flag.name not in rules:
                yield flag
                continue
            with self._noting_refusal(flag):
                equals = [Flag(name, text, flag.origin) for name, text in rules[flag.name].translate(flag.text)]
                if not equals:
                    self.ignored.append(flag.origin)
                yield from equals

    def _resolved(self, flag: Flag) -> list[tuple[Any, Flag]]:
        option = self.option(flag.name)
        if not option:
            similar = difflib.get_close_matches(flag.name, [*self._own, *self._rules], 1, cutoff=0.85)
            hint = f"; did you mean {similar[0]}?" if similar and similar != [flag.name] else ""
            raise ConfigError(f"this command has no such flag{hint}")
        if option.is_flag and flag.text not in ("true", "false"):
            raise ConfigError("it is a switch, which can only be true or false")
        text = _VALUES.get(re.sub("^--(target|draft)-", "--", flag.name), str)(flag.text)
        if text is None:
            self.ignored.append(flag.origin)
            return []
        return [(option, flag._replace(text=text))]

    @contextmanager
    def _noting_refusal(self, flag: Flag) -> Iterator[None]:
        try:
            yield
        except ConfigError as error:
            self.problems.append(f"{flag.origin}: {error}")


def _with_keys(whole: dict[str, Any], keys: list[str], text: str) -> dict[str, Any]:
    """As in vLLM, the text is JSON if it can be, and `key+` adds items to a list."""
    if not keys:
        return merged(whole, read_object(text))
    key, *inner = keys
    old = whole.get(key.removesuffix("+"))
    value: Any = {"True": True, "False": False}.get(text, text)
    if inner:
        value = _with_keys(old if isinstance(old, dict) else {}, inner, text)
    elif key.endswith("+"):
        value = [*(old if isinstance(old, list) else []), *text.split(",")]
    else:
        with suppress(ValueError, RecursionError):
            value = json.loads(text)
    return merged(whole, {key.removesuffix("+"): value})
