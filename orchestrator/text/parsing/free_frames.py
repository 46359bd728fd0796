"""The grammar of a reply that is free text until the model opens a call, which is then held to its schema.

A lazy rule ends the text at the first place where it matches, so no opening can pass as text.
"""

from dataclasses import replace

from draftwire.chat.patterns import CallForm, ReasoningForm, fill, split
from draftwire.generation import Tool
from orchestrator.text.parsing.frames import FrameBuilder
from orchestrator.text.parsing.parameters import arguments_schema
from orchestrator.text.parsing.parser import Syntax
from orchestrator.text.parsing.rules import ANY_TEXT, either, quoted

_TEXT = "/(?s:.+)/"
_SPACE = r"/\s*/"
_QUOTE = "/[\"']/"
_OTHER_KEYS = "/[^{}]*/"


class FreeFrameBuilder(FrameBuilder):
    def _start(self, syntax: Syntax) -> str:
        if all("{object}" in form.call or "{json}" in form.call for form in syntax.forms):
            # Any JSON will do for the other tools, whose schemas then cannot get the request refused.
            tools = [tool if tool.strict else Tool(tool.name, parameters={"type": "object"}) for tool in syntax.tools]
            syntax = replace(syntax, tools=tools)
        marked = [form for form in syntax.forms if not form.bare]
        calls = [self._marked_calls(form, syntax) for form in marked]
        text = self._free_text(syntax, [form.trigger for form in marked])
        answers = [f"{text} {either(calls)}?" if calls else text]
        answers += [self._bare_calls(form, syntax) for form in syntax.forms if form.bare]
        return f"{self._free_thought(syntax)} {either(answers)}"

    def _free_thought(self, syntax: Syntax) -> str:
        form = syntax.reasoning
        if not form or syntax.thinking == "over":
            return ""
        thought = self._thought(form, begun=True)
        if syntax.thinking == "begun":
            return thought
        if form.headers:
            return ""  # each of its thoughts is a message, which `_free_text` has
        if form.open in self._ids:
            return rf"(/\s+/? {self.literal(form.open)} {thought})?"
        return f"({self._lazy(_SPACE, quoted(form.open))} {thought})?"

    def _free_text(self, syntax: Syntax, triggers: list[str]) -> str:
        """Text, and any added token that has no part to play."""
        form = syntax.reasoning
        reserved = [spelling for trigger in triggers for spelling in self._added.findall(trigger)]
        pieces = [_TEXT]
        if form and form.headers:
            if messages := self._messages(form):
                pieces += messages
                reserved += self._added.findall(fill(form.open))[-1:]
        elif form and syntax.thinking == "possible":
            reserved.append(form.open)
        others = sorted(index for spelling, index in self._ids.items() if spelling not in reserved)
        if others:
            pieces.append(f"<[{','.join(map(str, others))}]>")
        return f"{either(pieces)}*"

    def _messages(self, form: ReasoningForm) -> list[str]:
        """With channels, only a header opens a call. A message may say anything, but it cannot hold a header."""
        marks = self._added.findall(fill(form.open))
        if not marks or form.close not in self._ids:
            return []
        excluded = ",".join(str(self._ids[mark]) for mark in (*marks, form.close))
        body = f"{self.literal(marks[-1])} <[^{excluded}]>* {self.literal(form.close)}"
        # A call's header may end with the same token, and then the text in front of that tells them apart.
        endings = [split(header)[-1][0] for header in (form.open, *form.headers)]
        texts = {self._added.split(ending.partition(marks[-1])[0])[-1] for ending in endings if marks[-1] in ending}
        if "" in texts:
            return [body]
        return [f"{self.terminal(f'{ANY_TEXT} {quoted(text.strip())}')} {body}" for text in sorted(texts)]

    def _marked_calls(self, form: CallForm, syntax: Syntax) -> str:
        trigger = form.trigger
        openings = [self._lazy(ANY_TEXT, quoted(trigger))]
        if added := self._added.search(trigger):
            token = f"<[{self._ids[added[0]]}]> {self.literal(trigger[added.end() :])}"
            # The parser takes the spelling of an added token for that token, unless it is special.
            openings = [token] if self._ids[added[0]] in self._special_ids else [token, *openings]
        rest = replace(form, call=(form.open + form.call).partition(trigger)[2])
        return f"{either(openings)} {self._any_call(rest, syntax.tools)} {self._more_calls(form, syntax)}"

    def _bare_calls(self, form: CallForm, syntax: Syntax) -> str:
        """Nothing marks such a call, so it is open once the answer has begun with a tool's name and its arguments."""
        calls = []
        for tool in syntax.tools:
            name = quoted(tool.name)
            if "{object}" in form.call:
                start = self._lazy(
                    rf"/\s*\[?\s*\{{/ {_OTHER_KEYS} {_key('name')} {_SPACE} {_QUOTE} {name} {_QUOTE}",
                    f"{_OTHER_KEYS} {_key('arguments|parameters')}",
                )
                arguments = self.schema(arguments_schema(tool), tool.strict)
                calls.append(rf'{start} " "? {arguments} /\s{{0,8}}\}}/ "]"?')
            elif "{json}" in form.call:
                start = self._lazy(_SPACE, name, r"/\s/")
                calls.append(f"{start} {self.schema(arguments_schema(tool), tool.strict)}")
            else:
                start = self._lazy(_SPACE, quoted(form.open), _SPACE, name, _SPACE, '"("')
                calls.append(f'{start} {self._arguments(form, tool)} ")"')
        return f"{either(calls)} {self._more_calls(form, syntax)}"

    def _lazy(self, *terminals: str) -> str:
        return self.rule(self.terminal(" ".join(terminals)), "[lazy]")


def _key(names: str) -> str:
    return rf"{_QUOTE} /{names}/ {_QUOTE} /\s*:/"
