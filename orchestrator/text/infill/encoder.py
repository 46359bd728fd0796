"""From the text around a cursor to a prompt. Only the form writes markers: whatever is in the files stays text."""

from collections.abc import Iterable, Sequence

from draftwire.errors import InvalidRequestError, require
from draftwire.generation import Infill, SourceFile
from draftwire.text_encoder import PlainEncoder, TextEncoder
from orchestrator.text.infill.forms import FILE_MARKERS, FORMS, PROJECT_MARKERS

# A request names neither. These are the names that llama.cpp gives them.
_PROJECT, _OWN_FILE = "myproject", "filename"

_PREDICTED_TOKENS = 16  # a chance match in a prediction is trusted, so a longer one wastes rows
_SUFFIX_SHARE = 4  # a prompt that is cut gives its suffix one part in this many, unless the prefix needs less
_STEPS = 8  # it is cut in steps of one part in this many


class InfillEncoder:
    def __init__(self, encoder: TextEncoder) -> None:
        self._tokenizer = encoder.tokenizer
        forms = [form for form in FORMS.values() if len(self._ids(form.markers)) == len(form.markers)]
        if not forms:
            raise InvalidRequestError("this model has no fill-in-the-middle tokens, so a suffix is not supported")
        self._form = form = forms[0]
        self._file_marker = self._ids(FILE_MARKERS)[:1]
        self._project_marker = self._ids(PROJECT_MARKERS)[:1]
        reserved = [*form.markers, *form.ends, *FILE_MARKERS, *PROJECT_MARKERS]
        self.stop_token_ids = self._ids(reserved)
        self._plain = PlainEncoder(encoder, reserved)

    def encode(self, infill: Infill, most: int | None = None, add_special_tokens: bool = True) -> list[int]:
        """With `most`, it is cut to that many tokens."""
        form, plain = self._form, self._plain
        opening = plain.opening if add_special_tokens else []
        prefix, suffix = plain.encode(plain.leading_space + infill.prefix), plain.encode(infill.suffix)
        files = [self._file(file) for file in infill.files]
        if most is not None:
            room = most - len(opening) - len(form.markers)
            require(room >= 0, f"an infill cannot be cut to {most} tokens")
            prefix, suffix = _around_cursor(prefix, suffix, room)
            files = _newest(files, room - len(prefix) - len(suffix) - len(self._context([[]])))

        before, after = self._ids([form.prefix]) + prefix, self._ids([form.suffix]) + suffix
        if form.suffix_first:
            before, after = after, before
        return [*opening, *self._context(files), *before, *after, *self._ids(form.markers[2:])]

    def prediction(self, infill: Infill) -> list[int]:
        """A model often goes on into the text after the cursor. Past its start, a drafter matches it in the prompt."""
        return self._plain.encode(infill.suffix)[:_PREDICTED_TOKENS]

    def _context(self, files: Sequence[list[int]]) -> list[int]:
        tokens = [token for file in files for token in file]
        if not files or not self._file_marker:
            return tokens
        project = self._project_marker and self._project_marker + self._plain.encode(f"{_PROJECT}\n")
        return [*project, *tokens, *self._file(SourceFile(_OWN_FILE, ""))]

    def _file(self, file: SourceFile) -> list[int]:
        gap = "" if self._file_marker else "\n\n"
        return self._file_marker + self._plain.encode(f"{file.name}\n{file.text}{gap}")

    def _ids(self, markers: Iterable[str]) -> list[int]:
        """Of those that the vocabulary has."""
        return [token for token in map(self._tokenizer.token_to_id, markers) if token is not None]


def _around_cursor(prefix: list[int], suffix: list[int], room: int) -> tuple[list[int], list[int]]:
    """Both are cut in steps, so that the next keystroke's prompt begins as this one does, and finds it in the cache."""
    excess = len(prefix) + len(suffix) - room
    if excess <= 0:
        return prefix, suffix
    step = max(room // _STEPS, 1)
    suffix = suffix[: max(len(suffix) - _rounded_up(excess, step), room // _SUFFIX_SHARE)]
    excess = max(len(prefix) + len(suffix) - room, 0)
    return prefix[_rounded_up(excess, step) :], suffix


def _rounded_up(count: int, step: int) -> int:
    return -(-count // step) * step


def _newest(files: Sequence[list[int]], room: int) -> list[list[int]]:
    """The last files that fit, whole."""
    kept = []
    for file in reversed(files):
        room -= len(file)
        if room < 0:
            break
        kept.append(file)
    return kept[::-1]
