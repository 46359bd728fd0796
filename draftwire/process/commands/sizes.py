"""Sizes as vLLM takes them: 8k is 8,000, and 8K is 8,192."""

import re
from collections.abc import Callable
from decimal import Decimal

import typer

_UNITS = {"": 1} | {
    letter: base**power for letters, base in (("kmgt", 1000), ("KMGT", 1024)) for power, letter in enumerate(letters, 1)
}


def size_parser(least: int, most: int | None = None, *, auto: bool = False) -> Callable[[str | int], int | None]:
    """With `auto`, that word and -1 leave the flag unset."""

    def size(value: str | int) -> int | None:
        text = str(value).strip()
        if auto and text.lower() in ("auto", "-1"):
            return None
        match = re.fullmatch(r"\+?([0-9][0-9_]{0,20}(?:\.[0-9]{1,20})?)([kmgtKMGT]?)", text)
        number = Decimal(match[1]) * _UNITS[match[2]] if match else None
        if number is None or number != int(number):
            raise typer.BadParameter(f"{text!r} is not a whole number such as 8192, 8K (8,192) or 8k (8,000).")
        if number < least or (most and number > most):
            raise typer.BadParameter(f"{text} is not " + (f"from {least} to {most}." if most else f"at least {least}."))
        return int(number)

    return size
