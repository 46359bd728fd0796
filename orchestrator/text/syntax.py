"""What a request's output may hold, and the grammar and the thinking budget that hold it to that."""

from dataclasses import replace

from draftwire.chat.patterns import ReasoningForm, fill
from draftwire.errors import require
from draftwire.generation import Chat, Prompt
from draftwire.sampling import Opening, ThinkingBudget
from orchestrator.text.parsing.frames import FrameBuilder
from orchestrator.text.parsing.free_frames import FreeFrameBuilder
from orchestrator.text.parsing.parser import Syntax, Thinking
from orchestrator.text.vocabulary import Vocabulary

_ENDING_TOKENS = 32


def with_syntax(opening: Opening, prompt: Prompt, vocabulary: Vocabulary) -> tuple[Opening, Syntax]:
    if not isinstance(prompt, Chat):
        return opening, Syntax()
    if prompt.raw_output:
        require(prompt.tool_choice != "required", "raw_output cannot be used with a forced tool call")
        return opening, Syntax()
    tools, constraints = prompt.callable_tools(), opening.sampling.constraints
    reasoning = _reasoning_form(opening, vocabulary)
    syntax = Syntax(
        reasoning,
        _thinking(opening, prompt, vocabulary, reasoning),
        vocabulary.call_forms if tools else (),
        tools,
        forced=prompt.tool_choice == "required",
        most_calls=float("inf") if prompt.parallel_tool_calls else 1,
        preface="" if prompt.continue_final_message else vocabulary.call_forms[0].preface,
    )
    require(not (syntax.forced and constraints), "response_format cannot be used with a forced tool call")
    tokens = vocabulary.added_tokens, vocabulary.specials.tokens, opening.stop_token_ids
    if not (syntax.forced or constraints):
        if any(tool.strict for tool in tools):
            opening = replace(opening, frame=FreeFrameBuilder(*tokens).build(syntax))
        return opening, syntax
    if not tools and syntax.thinking == "over":
        return opening, Syntax()  # the answer is all that is left
    return replace(opening, frame=FrameBuilder(*tokens).build(syntax)), replace(syntax, forms=syntax.forms[:1])


def with_thinking_budget(opening: Opening, prompt: Prompt, vocabulary: Vocabulary, tokens: int | None) -> Opening:
    """A budget that cannot be reached is left off, since a target samples faster with no constraint."""
    form = _reasoning_form(opening, vocabulary)
    if form is None or tokens is None or opening.prompt_length + tokens >= opening.max_length:
        return opening
    thinking = _thinking(opening, prompt, vocabulary, form)
    if thinking == "over":
        return opening

    def encode(text: str) -> tuple[int, ...]:
        return tuple(vocabulary.encode(text, opening.max_length, add_special_tokens=False))

    budget = ThinkingBudget(
        tokens=tokens,
        begun=thinking == "begun",
        open=encode(fill(form.open)),
        close=encode(form.close),
        resume=encode(form.resume),
        answer=encode(form.answer),
    )
    return replace(opening, thinking_budget=budget)


def _reasoning_form(opening: Opening, vocabulary: Vocabulary) -> ReasoningForm | None:
    forms = vocabulary.reasoning_forms
    for form in forms[1:]:
        if _ending(opening, vocabulary).endswith(form.open):
            return form
    return forms[0] if forms else None


def _ending(opening: Opening, vocabulary: Vocabulary) -> str:
    return vocabulary.decode(opening.tokens[-_ENDING_TOKENS:]).rstrip()


def _thinking(opening: Opening, prompt: Prompt, vocabulary: Vocabulary, form: ReasoningForm | None) -> Thinking:
    if form is None:
        return "over"
    start = fill(form.open).strip()
    if isinstance(prompt, Chat) and prompt.continue_final_message:
        begun = str(prompt.messages[-1].get("content"))
        return "begun" if begun.rfind(start) > begun.rfind(form.close) else "over"
    ending = _ending(opening, vocabulary)
    if ending.endswith(start):
        return "begun"
    # Where the answer has a header of its own, any message may end as a thought does.
    return "over" if ending.endswith(form.close) and not form.answer else "possible"
