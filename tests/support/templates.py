# ruff: noqa: RUF001
"""Small chat templates, each of which writes calls as one family's published template does."""

_ROLE = "{{ '<|' + m.role + '|>' }}"
_NAME, _JSON = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
_BARE = "{{ v if v is string else v | tojson }}"
_OBJECT = '{"name": "' + _NAME + '", "arguments": ' + _JSON + "}"
_THINK = "<think>\n{{ m.reasoning_content }}\n</think>\n\n"


def each_argument(body, between=""):
    return "{% for k, v in c.function.arguments.items() %}" + body + _between(between) + "{% endfor %}"


def _between(text):
    return "{% if not loop.last %}" + text + "{% endif %}"


def template(call, before="", between="", after="", thought=_THINK, prompt="", check=""):
    source = (
        "{% if tools %}<|system|>{{ tools | tojson }}<|eos|>{% endif %}"
        "{% for m in messages %}" + check + _ROLE
        + "{% if m.reasoning_content %}" + thought + "{% endif %}{{ m.content }}"
        "{% if m.tool_calls %}" + before + "{% for c in m.tool_calls %}" + call + _between(between) + "{% endfor %}"
        + after + "{% endif %}<|eos|>{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>" + prompt + "{% endif %}"
    )  # fmt: skip
    return source.replace("\n", "{{ '\\n' }}").replace("{{{", "{{ '{' }}{{")  # or Jinja would trim some newlines


_NINE = (
    "{% if m.role == 'tool' and (m.tool_call_id | length != 9 or not m.tool_call_id.isalnum()) %}"
    "{{ raise_exception('ids have nine letters or digits') }}{% endif %}{{ m.tool_call_id }}"
)
_MISTRAL_THINK = "[THINK]{{ m.reasoning_content }}[/THINK]"
_DEEPSEEK = "<｜tool▁calls▁begin｜>", "", "<｜tool▁calls▁end｜>"
_KEYWORDS = _NAME + "(" + each_argument("{{ k }}={{ ([v] | string)[1:-1] }}", ", ") + ")"
_HERMES = f"<tool_call>\n{_OBJECT}\n</tool_call>"

TEMPLATES = {
    "hermes": template(_HERMES, between="\n"),
    "hermes, joining arguments as text": template(
        "<tool_call>{{ '{\"name\": \"' + c.function.name + '\", \"arguments\": ' + c.function.arguments + '}' }}"
        "</tool_call>"
    ),
    "llama 3": template(_OBJECT.replace('"arguments"', '"parameters"'), between="; ", check="{# ipython #}"),
    "qwen xml": template(
        f"<tool_call>\n<function={_NAME}>\n"
        + each_argument("<parameter={{ k }}>\n" + _BARE + "\n</parameter>\n")
        + "</function>\n</tool_call>",
        between="\n",
    ),
    "glm": template(
        f"<tool_call>{_NAME}\n"
        + each_argument("<arg_key>{{ k }}</arg_key>\n<arg_value>" + _BARE + "</arg_value>\n")
        + "</tool_call>",
        between="\n",
    ),
    "mistral list": template(_OBJECT, "[TOOL_CALLS][", ", ", "]", _MISTRAL_THINK, check=_NINE),
    "mistral": template(f"[TOOL_CALLS]{_NAME}[ARGS]{_JSON}", thought=_MISTRAL_THINK, check=_NINE),
    "mistral with ids": template(
        f"[TOOL_CALLS]{_NAME}[CALL_ID]{{{{ c.id }}}}[ARGS]{_JSON}", thought=_MISTRAL_THINK, check=_NINE
    ),
    "deepseek v3": template(
        f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>{_NAME}\n```json\n{_JSON}\n```<｜tool▁call▁end｜>",
        _DEEPSEEK[0],
        "\n",
        _DEEPSEEK[2],
    ),
    "deepseek v3.1": template(f"<｜tool▁call▁begin｜>{_NAME}<｜tool▁sep｜>{_JSON}<｜tool▁call▁end｜>", *_DEEPSEEK),
    "deepseek v3.2": template(
        f'<｜DSML｜invoke name="{_NAME}">\n'
        + each_argument(
            '<｜DSML｜parameter name="{{ k }}" string="{{ (v is string) | tojson }}">'
            + _BARE
            + "</｜DSML｜parameter>\n"
        )
        + "</｜DSML｜invoke>",
        "<｜DSML｜function_calls>\n",
        "\n",
        "\n</｜DSML｜function_calls>",
    ),
    "kimi": template(
        f"<|tool_call_begin|>{{{{ c.id }}}}<|tool_call_argument_begin|>{_JSON}<|tool_call_end|>",
        "<|tool_calls_section_begin|>",
        after="<|tool_calls_section_end|>",
    ),
    "pythonic": template(_KEYWORDS, "[", ", ", "]"),
    "gpt-oss": template(
        f"<|channel|>commentary to=functions.{_NAME} <|constrain|>json<|message|>{_JSON}",
        between="<|end|><|start|>assistant",
        thought="<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant",
    ),
}
THINKING_OPENED = template(_HERMES, between="\n", prompt="<think>\n")

# What the families' tokenizers have as special tokens.
MARKERS = [
    *("<tool_call>", "</tool_call>", "<think>", "</think>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    *("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]", "｜DSML｜"),
    *(
        "<｜tool▁calls▁begin｜>",
        "<｜tool▁calls▁end｜>",
        "<｜tool▁call▁begin｜>",
        "<｜tool▁call▁end｜>",
        "<｜tool▁sep｜>",
    ),
    *("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>", "<|tool_call_begin|>", "<|tool_call_end|>"),
    *("<|tool_call_argument_begin|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|start|>", "<|end|>"),
]
