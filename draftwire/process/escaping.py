"""Text from elsewhere, made safe to show: it cannot move a terminal's cursor or pass for a line of the log."""

_CONTROLS = (*range(0x20), *range(0x7F, 0xA0), 0x2028, 0x2029, *range(0x202A, 0x202F), *range(0x2066, 0x206A))
_ESCAPES = {code: ascii(chr(code))[1:-1] for code in _CONTROLS}
_ESCAPES_IN_PROSE = {code: escape for code, escape in _ESCAPES.items() if chr(code) not in "\n\t"} | {ord("\r"): ""}


def one_line(text: str) -> str:
    return text.translate(_ESCAPES)


def as_prose(text: str) -> str:
    """With its line breaks and tabs."""
    return text.translate(_ESCAPES_IN_PROSE)
