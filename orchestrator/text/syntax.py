"""What a request's output may hold, and the grammar that holds it to that."""

from dataclasses import replace

from draftwire.errors import require
from draftwire.generation import Chat, Prompt
from draftwire.json_limits import schema_text
from draftwire.sampling import Opening
from orchestrator.text.parsing.forms import BARE_JSON
from orchestrator.text.parsing.frames import FrameBuilder
from orchestrator.text.parsing.parameters import call_schema
from orchestrator.text.parsing.parser import Syntax, Thinking
from orchestrator.text.parsing.patterns import ReasoningForm, fill
from orchestrator.text.vocabulary import Vocabulary

_ENDING_TOKENS = 32


def with_syntax(opening: Opening, prompt: Prompt, vocabulary: Vocabulary, frames: bool) -> tuple[Opening, Syntax]:
    """`frames` says whether the target can follow one."""
    if not isinstance(prompt, Chat):
        return opening, Syntax()
    tools, reasoning, constraints = prompt.callable_tools(), vocabulary.reasoning_form, opening.sampling.constraints
    syntax = Syntax(
        reasoning,
        _thinking(reasoning, prompt, vocabulary.decode(opening.tokens[-_ENDING_TOKENS:])) if reasoning else "over",
        vocabulary.call_forms if tools else (),
        tools,
        forced=prompt.tool_choice == "required",
        most_calls=float("inf") if prompt.parallel_tool_calls else 1,
    )
    require(not (syntax.forced and constraints), "response_format cannot be used with a forced tool call")
    if not (syntax.forced or constraints):
        return opening, syntax
    if not tools and syntax.thinking == "over":
        return opening, Syntax()  # the answer is all that is left
    if not frames:
        return _without_frame(opening, syntax)
    frame = FrameBuilder(vocabulary.added_tokens, opening.stop_token_ids).build(syntax)
    return replace(opening, frame=frame), replace(syntax, forms=syntax.forms[:1])


def _thinking(form: ReasoningForm, chat: Chat, ending: str) -> Thinking:
    opening = fill(form.open)
    if chat.continue_final_message:
        begun = str(chat.messages[-1].get("content"))
        return "begun" if begun.rfind(opening) > begun.rfind(form.close) else "over"
    ending = ending.rstrip()
    return "begun" if ending.endswith(opening) else "over" if ending.endswith(form.close) else "possible"


def _without_frame(opening: Opening, syntax: Syntax) -> tuple[Opening, Syntax]:
    """A target of an earlier release knows only JSON schemas, so the model cannot think, and calls in plain JSON."""
    if not syntax.forced:
        return opening, Syntax()
    schema = schema_text(call_schema(syntax.tools, several=syntax.most_calls > 1))
    opening = replace(opening, sampling=replace(opening.sampling, json_schema=schema))
    return opening, replace(syntax, reasoning=None, thinking="over", forms=[BARE_JSON])
