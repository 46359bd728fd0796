"""What a table can say of another server's flag."""

from collections.abc import Callable, Iterable, Mapping
from typing import Literal, NamedTuple

from draftwire.errors import ConfigError

# Names, with the text that one would type for each. A switch's text is true or false, and --flag.key sets a JSON key.
Flags = Iterable[tuple[str, str]]

# The words that follow a flag. An object is translated last, since other flags may add keys to it.
Takes = Literal["nothing", "value", "values", "object"]


class Rule(NamedTuple):
    translate: Callable[[str], Flags]  # raises ConfigError to refuse, and gives nothing if the flag has no effect
    takes: Takes = "value"


def same_as(name: str, *, unset: str = "") -> Rule:
    """`unset` has the values that leave the matter to the server."""
    return Rule(lambda text: [] if text in unset.split() else [(name, text)])


def no_effect(takes: Takes = "value") -> Rule:
    return Rule(lambda text: [], takes)


def refused(remedy: str, takes: Takes = "value") -> Rule:
    return by_value({"false": []} if takes == "nothing" else {}, remedy, takes)


def only(values: str, remedy: str = "", takes: Takes = "value") -> Rule:
    """These values ask for what Draftwire does anyway."""
    return by_value({values: []}, remedy or f"it can only be {' or '.join(values.split())} here", takes)


def by_value(cases: Mapping[str, Flags], remedy: str, takes: Takes = "value") -> Rule:
    """A key of `cases` may have several values, with spaces between them."""

    def translate(text: str) -> Flags:
        for values, flags in cases.items():
            if text.lower() in values.split():
                return flags
        raise ConfigError(remedy)

    return Rule(translate, takes)
