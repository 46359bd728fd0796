"""Prompts in a CSV file, whose header says which column has them."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path

from draftwire.errors import ConfigError

_DELIMITERS = ",;\t"
_COLUMN_NAME = re.compile(r"[\w-]*")


def is_table(text: str, path: Path) -> bool:
    """Under another suffix, such as a spreadsheet's .txt, its first line must be nothing but names of columns."""
    if path.suffix.lower() in (".csv", ".tsv"):
        return True
    names, _ = _header(text)
    return "prompt" in names and all(map(_COLUMN_NAME.fullmatch, names))


def table_items(text: str, path: Path) -> Iterator[tuple[dict[str, str], str]]:
    """Each row, by the names of the columns, and where it is."""
    names, delimiter = _header(text)
    if names.count("prompt") != 1:
        raise ConfigError(f'{path}: its first row must name the columns, and one of them "prompt"')
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        rows = (row for row in reader if _has_cells(delimiter.join(row)))
        header = next(rows)
        for row in rows:
            where = f"{path}, line {reader.line_num}"
            if any(row[len(names) :]):
                raise ConfigError(f"{where}: it has more cells than the header; quote a cell that holds {delimiter!r}")
            item = dict(zip(names, map(str.strip, row), strict=False))
            if not item.get("prompt"):
                raise ConfigError(f"{where}: its prompt is empty")
            if row != header:  # files that were joined repeat it
                yield item, where
    except csv.Error as error:
        raise ConfigError(f"{path}, line {reader.line_num}: this is not CSV ({error})") from None


def _has_cells(line: str) -> bool:
    """Excel may begin a file with a line that names the delimiter."""
    return line.strip(f'{_DELIMITERS} "') not in ("", "sep=")


def _header(text: str) -> tuple[list[str], str]:
    """The names of the columns, and what separates them."""
    line = next((each for each in text.split("\n") if _has_cells(each)), "")
    delimiter = max(_DELIMITERS, key=line.count)
    names = [name.strip(' "').lower() for name in line.split(delimiter)]
    if "prompt" not in names:
        names = ["prompt" if name == "question" else name for name in names]
    return names, delimiter
