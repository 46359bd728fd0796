"""Taking images through a chat template.

While turns are repaired, each image is a mark in its message's text. The template gets it as a part of that message,
and writes the model's marker for it, in whose place the image's own layout goes.
"""

import re
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from draftwire.chat.turns import Message
from draftwire.errors import DraftwireError, require
from draftwire.images.content import Image, MeasuredImage
from draftwire.images.spans import ImageSpan

NO_IMAGES = "this model is served without images: it has no vision tower, or its target's log says why it is not loaded"

_ROLES = ("user", "tool")  # whose messages may have images
_MARK = str(secrets.randbits(96) | 1 << 96)  # digits, which survive a template that changes a text's case
_MARKED = re.compile(rf"{_MARK}_(\d+)_")


@dataclass(frozen=True)
class RenderedChat:
    """A prompt's text, cut wherever a span of placeholders goes. The spans have yet to be given their starts."""

    texts: list[str]
    spans: list[ImageSpan]


class ImageMarks:
    def __init__(self, marker: str, render: Callable[[list[Message]], str]) -> None:
        """`marker` is what the model's template writes for an image, and `render` applies the template as it is."""
        self._marker = marker
        # Where a template has no place for an image, the marker goes into the message's text.
        self._roles_with_parts = {role for role in _ROLES if marker and self._shows_image(role, render)}

    def mark(self, message: Message, images: list[MeasuredImage]) -> Message:
        """The message with text alone. Its images are added to `images`."""
        content = message.get("content")
        if not isinstance(content, list) or not any(isinstance(part, Image) for part in content):
            return message
        require(self._marker, NO_IMAGES)
        require(message.get("role") in _ROLES, "only a user's message or a tool's result can hold an image")
        texts = []
        for part in content:
            if isinstance(part, MeasuredImage):
                texts.append(f"{_MARK}_{len(images)}_")
                images.append(part)
            else:
                texts.append(part)
        return message | {"content": "".join(texts)}

    def for_template(self, message: Message) -> Message:
        content = message.get("content")
        if not isinstance(content, str) or _MARK not in content:
            return message
        first, *later = _MARKED.split(content)[::2]
        if message["role"] not in self._roles_with_parts:
            return message | {"content": self._marker.join([first, *later])}
        parts = [{"type": "text", "text": first}]
        for text in later:
            parts += [{"type": "image"}, {"type": "text", "text": text}]
        return message | {"content": [part for part in parts if part.get("text") != ""]}

    def cut(self, rendered: str, turns: Sequence[Message], images: Sequence[MeasuredImage]) -> RenderedChat:
        """`turns` are the marked ones in the order in which the template had them, which repairs may have changed."""
        if not images:
            return RenderedChat([rendered], [])
        order = [int(index) for turn in turns for index in _MARKED.findall(str(turn.get("content")))]
        first, *later = rendered.split(self._marker)
        shown = f"the chat template shows {len(later)} images, but the chat has {len(images)}"
        require(len(later) == len(order) == len(images), shown)
        texts, spans = [first], []
        for index, text in zip(order, later, strict=True):
            image, offset = images[index], 0
            texts[-1] += image.layout.texts[0]
            texts += image.layout.texts[1:]
            texts[-1] += text
            for length in image.layout.lengths:
                spans.append(ImageSpan(0, length, image.digest, offset, image.layout.columns))
                offset += length
        return RenderedChat(texts, spans)

    def _shows_image(self, role: str, render: Callable[[list[Message]], str]) -> bool:
        call = {"id": "probe1234", "type": "function", "function": {"name": "probe", "arguments": {}}}
        parts = [{"type": "text", "text": "probe_first"}, {"type": "image"}, {"type": "text", "text": "probe_last"}]
        turns: list[Message] = [{"role": role, "content": parts}]
        if role == "tool":
            asking = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
            turns = [*asking, turns[0] | {"name": "probe", "tool_call_id": call["id"]}]  # type: ignore[list-item]
        try:
            text = render(turns)
        except DraftwireError:
            return False
        return text.count(self._marker) == 1 and "probe_first" in text and "probe_last" in text
