"""From a client's chat to the text of its prompt, with every message in it."""

from functools import partial
from typing import Any

from draftwire.chat.call_arguments import with_parsed_arguments
from draftwire.chat.chat_template import ChatTemplates
from draftwire.chat.conversation import described, fitted, with_tools_described
from draftwire.chat.habits import PROBE_TOOL, Habits
from draftwire.chat.image_marks import ImageMarks, RenderedChat
from draftwire.chat.patterns import CallForm
from draftwire.chat.turns import Message, TurnFitter
from draftwire.errors import require
from draftwire.generation import Chat
from draftwire.images.content import MeasuredImage
from draftwire.json_limits import require_bounded
from draftwire.limits import MAX_CHAT_DEPTH, MAX_CHAT_VALUES
from draftwire.special_tokens import SpecialTokens


class ChatRenderer:
    def __init__(
        self, templates: ChatTemplates, habits: Habits, form: CallForm, specials: SpecialTokens, image_marker: str = ""
    ) -> None:
        self._templates = templates
        self._habits = habits
        self._form = form
        self._specials = specials
        self._marks = ImageMarks(image_marker, lambda turns: templates.render(Chat(turns)))
        # A template may take other turns when it is given tools, or be another template altogether.
        self._fitter = TurnFitter(partial(self._apply, variables={}))
        description = PROBE_TOOL["description"] if habits.shows_tools else ""
        tools = [{"type": "function", "function": PROBE_TOOL}]
        self._fitter_with_tools = TurnFitter(partial(self._apply, variables={"tools": tools}), expected=description)

    def render(self, chat: Chat) -> RenderedChat:
        """The client's spellings of special tokens stay hidden in the result."""
        specials, habits = self._specials, self._habits
        require(chat.messages, "the prompt is empty: the chat has no messages")
        messages = list(map(with_parsed_arguments, chat.messages))
        require_bounded(messages, "the chat", MAX_CHAT_DEPTH, MAX_CHAT_VALUES)
        images: list[MeasuredImage] = []
        messages = [self._marks.mark(specials.hide_message(message), images) for message in messages]
        variables = specials.hide(chat.template_kwargs)
        if chat.tools:
            variables["tools"] = specials.hide([described(tool, habits) for tool in chat.tools])
        if not habits.shows_tools and (tools := chat.callable_tools()):
            offered = specials.hide([described(tool, habits) for tool in tools])
            messages = with_tools_described(messages, offered, self._form, forced=chat.tool_choice == "required")
        fitter = self._fitter_with_tools if variables.get("tools") else self._fitter
        turns = fitter.fit(messages)
        return self._marks.cut(self._apply(turns, variables, chat.continue_final_message), turns, images)

    def _apply(self, messages: list[Message], variables: dict[str, Any], unfinished: bool = False) -> str:
        turns = list(map(self._marks.for_template, fitted(messages, self._habits, self._form)))
        return self._templates.render(Chat(turns, variables, continue_final_message=unfinished))
