import pytest

from orchestrator.api.openai.tool_calls import ToolCall, ToolCallReader

A, B = ToolCall("a", '{"x": "é"}'), ToolCall("b", "{}")
HERMES_A = '<tool_call>\n{"name": "a", "arguments": {"x": "é"}}\n</tool_call>'


def read(text, size, most=9):
    reader, content, calls = ToolCallReader(["a", "b"], most), "", []
    for start in range(0, len(text), size):
        new_content, new_calls = reader.push(text[start : start + size], last=start + size >= len(text))
        content, calls = content + new_content, calls + new_calls
    return content, calls


@pytest.mark.parametrize("size", [1, 2, 7, 999])
@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (HERMES_A, "", [A]),
        (f"Let me look.{HERMES_A}", "Let me look.", [A]),
        (HERMES_A + '\n<tool_call>{"name": "b", "arguments": {}}', "", [A, B]),
        ('<tool_call>[{"name": "a", "arguments": {"x": "é"}}, {"name": "b"}]</tool_call>', "", [A, B]),
        ('{"name": "a", "parameters": {"x": "é"}}', "", [A]),
        ('<|python_tag|>{"name": "a", "parameters": {"x": "é"}}; {"name": "b", "parameters": {}}', "", [A, B]),
        (' {"type": "function", "name": "b", "parameters": {}}', "", [B]),
        *(
            (text, text, [])
            for text in (
                "1 < 2 <tool",
                '{"name": "Ada"}',
                '{"size": 1}',
                "<tool_call>{oops</tool_call> hm",
                '{"name": "a", ',
            )
        ),
    ],
)
def test_calls_are_found_however_the_text_is_cut(text, content, calls, size):
    assert read(text, size) == (content, calls)


def test_plain_text_is_not_held_back():
    assert ToolCallReader(["a"], 9).push("Sure, ", last=False) == ("Sure, ", [])


def test_parallel_calls_can_be_refused():
    assert read(HERMES_A * 2, 5, most=1) == ("", [A])
