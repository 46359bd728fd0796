# ruff: noqa: RUF001  (DeepSeek's markers are spelled with full-width bars)
"""The forms in which models write thinking and tool calls, under vLLM's names where it has a parser.

`patterns` explains the slots. Detection takes the first form whose signs a template has.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from draftwire.chat.patterns import CallForm, Notation, ReasoningForm
from draftwire.errors import ConfigError

F = TypeVar("F", bound=CallForm | ReasoningForm)


def _between_tags(opening: str, closing: str) -> ReasoningForm:
    return ReasoningForm((closing,), opening, closing)


def _json_list(opening: str, closing: str = "") -> CallForm:
    return CallForm((opening,), "{object}", f"{opening}[", ", ", f"]{closing}")


def _qwen_xml(tag: str, newline: str) -> CallForm:
    return CallForm(
        (f"<{tag}>", "<function=", "<parameter="),
        f"<{tag}>\n<function={{name}}>\n{{tags}}</function>\n</{tag}>",
        between="\n",
        argument=f"<parameter={{key}}>{newline}{{value}}{newline}</parameter>\n",
    )


def _glm(newline: str, sign: str) -> CallForm:
    return CallForm(
        ("<arg_key>", sign),
        f"<tool_call>{{name}}{newline}{{tags}}</tool_call>",
        between=newline,
        argument=f"<arg_key>{{key}}</arg_key>{newline}<arg_value>{{value}}</arg_value>{newline}",
    )


def _invoke(block: str, prefix: str = "", attribute: str = "") -> CallForm:
    return CallForm(
        (f"<{block}>",),
        f'<{prefix}invoke name="{{name}}">\n{{tags}}</{prefix}invoke>',
        f"<{block}>\n",
        "\n",
        f"\n</{block}>",
        f'<{prefix}parameter name="{{key}}"{attribute}>{{value}}</{prefix}parameter>\n',
    )


def _deepseek(sign: str, call: str, between: str) -> CallForm:
    call = f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>"
    return CallForm(("<｜tool▁sep｜>", sign), call, "<｜tool▁calls▁begin｜>", between, "<｜tool▁calls▁end｜>")


def _harmony(header: str) -> CallForm:
    return CallForm(("<|channel|>", "functions."), header + "<|message|>{json}", between=None, opener="to=functions.")


def _inkling_thinking(signs: tuple[str, ...], own_header: str, resume: str) -> ReasoningForm:
    return ReasoningForm(
        ("<|content_thinking|>", *signs),
        f"{own_header}<|content_thinking|>",
        "<|end_message|>",
        resume=resume,
        answer=f"{own_header}<|content_text|>",
        headers=("<|message_model|>", "<|content_text|>", "<|end_message|>"),
    )


THINK = _between_tags("<think>", "</think>")

REASONING_FORMS: dict[str, Sequence[ReasoningForm]] = {
    "openai_gptoss": [
        ReasoningForm(
            ("<|channel|>", "analysis"),
            "<|channel|>analysis{any:}<|message|>",
            "<|end|>",
            resume="<|start|>assistant",
            answer="<|channel|>final<|message|>",
            headers=("<|start|>assistant", "<|channel|>{any:}<|message|>", "<|end|>"),
        )
    ],
    "gemma4": [ReasoningForm(("<|channel>thought",), "<|channel>thought\n", "<channel|>", headers=("<channel|>",))],
    "muse_glimmer": [
        ReasoningForm(
            ("to=self<|message|>",),
            " to=self<|message|>",
            "<|eom|>",
            resume="<|start|>assistant",
            answer=" to=user<|message|>",
            headers=("<|start|>assistant", "to=user<|message|>", "to=commentary<|message|>", "<|eom|>"),
        )
    ],
    "solar_open": [
        ReasoningForm(
            ("<|begin|>assistant", "<|think|>"),
            "<|think|>",
            "<|end|>",
            resume="<|begin|>assistant",
            answer="<|content|>",
            headers=("<|begin|>assistant", "<|content|>", "<|end|>"),
        )
    ],
    # Inkling 1's prompt ends with the first message's header. Inkling 2 writes that itself.
    "inkling": [
        _inkling_thinking(("add_generation_prompt",), own_header="", resume="<|message_model|>"),
        _inkling_thinking((), own_header="<|message_model|>", resume=""),
    ],
    "kimi_k3": [
        ReasoningForm(
            ("<|open|>think<|sep|>",),
            "<|open|>think<|sep|>",
            "<|close|>think<|sep|>",
            resume="<|open|>response<|sep|>",
            headers=("<|open|>response<|sep|>", "<|close|>response<|sep|>", "<|close|>message<|sep|>"),
        )
    ],
    # It begins a reply without thinking with the closing tag alone.
    "minimax_m3": [replace(_between_tags("<mm:think>", "</mm:think>"), headers=("</mm:think>",))],
    "hy_v3": [_between_tags("<think:opensource>", "</think:opensource>")],
    # The prompt opens one of these, by the effort that was asked for.
    "k2_horizon": [_between_tags(f"<ifm|{tag}>", f"</ifm|{tag}>") for tag in ("think", "think_fast", "think_faster")],
    "seed_oss": [_between_tags("<seed:think>", "</seed:think>")],
    "cohere_command3": [_between_tags("<|START_THINKING|>", "<|END_THINKING|>")],
    "mistral": [_between_tags("[THINK]", "[/THINK]")],
    **{name: [THINK] for name in ("deepseek_r1", "deepseek_v3", "qwen3", "glm45", "kimi_k2", "minimax_m2")},
    **{name: [THINK] for name in ("deepseek_v4", "glm47", "ling3", "mimo", "nemotron_v3", "poolside_v1", "step3p5")},
    "none": [],
}

HERMES = CallForm(("<tool_call>",), "<tool_call>\n{object}\n</tool_call>", between="\n")
BARE_JSON = CallForm(('"parameters"', "ipython"), "{object}", between=None, keys=("name", "parameters"), bare=True)
_LLAMA = [BARE_JSON, replace(BARE_JSON, open="<|python_tag|>", bare=False)]
_PYTHONIC = CallForm(("[probe(",), "{name}({keywords})", "[", ", ", "]", bare=True)
_LFM = CallForm(("<|tool_call_start|>",), _PYTHONIC.call, "<|tool_call_start|>[", ", ", "]<|tool_call_end|>")
_QWEN_XML = _qwen_xml("tool_call", "\n")
_GLM = [_glm("\n", "</arg_key>\n"), _glm("", "<tool_call>")]
_DSML = ("｜DSML｜", ' string="{word}"')
_M3 = "]<]minimax[>["
_INKLING = CallForm(
    ("<|content_invoke_tool_json|>",),
    '{name}<|content_invoke_tool_json|>{"name":"{name}","args":{json}}<|end_message|>',
    between="<|message_model|>",
    opener="<|content_invoke_tool_json|>",
)

# The forms of one row are all read, and the one that the template has is the one that is forced.
CALL_FORMS: dict[str, Sequence[CallForm]] = {
    "openai": [
        _harmony("<|channel|>commentary to=functions.{name}{any: <|constrain|>json}"),
        _harmony("<|channel|>analysis to=functions.{name}{any:}"),
        _harmony(" to=functions.{name}<|channel|>{any:commentary json}"),
    ],
    "gemma4": [
        CallForm(
            ("<|tool_call>call:",),
            "<|tool_call>call:{name}{values}<tool_call|>",
            notation=Notation(
                "{key}:{value}", quote='<|"|>', braces=("{", "}"), brackets=("[", "]"), comma=",", sorts_keys=True
            ),
        )
    ],
    "minimax_m3": [
        CallForm(
            (_M3,),
            f'{_M3}<invoke name="{{name}}">{{values}}{_M3}</invoke>\n',
            open=f"{_M3}<tool_call>\n",
            close=f"{_M3}</tool_call>",
            opener=f"{_M3}<tool_call>",
            notation=Notation(f"{_M3}<{{key}}>{{value}}{_M3}</{{key}}>", item_key="item"),
        )
    ],
    "muse_glimmer": [
        CallForm(
            ("<atem:function_calls>",),
            " to={name}<|message|><atem:function_calls>\n"
            '<atem:invoke name="{name}">\n{tags}</atem:invoke>\n</atem:function_calls>',
            between="<|eom|><|start|>assistant",
            argument='<atem:parameter name="{key}">{value}</atem:parameter>\n',
            opener="<|message|><atem:function_calls>",
        )
    ],
    "solar_open": [
        CallForm(
            ("<|tool_call:begin|>",),
            "<|tool_call:begin|>{word}<|tool_call:name|>{name}<|tool_call:args|>{json}<|tool_call:end|>",
            open="<|tool_calls|>",
        )
    ],
    "inkling": [
        replace(_INKLING, signs=(*_INKLING.signs, "add_generation_prompt")),
        replace(_INKLING, lead="<|message_model|>"),
        replace(_INKLING, call=_INKLING.call.removeprefix("{name}")),
    ],
    "hy_v3": [
        CallForm(
            ("<tool_sep:opensource>",),
            "<tool_call:opensource>{name}<tool_sep:opensource>\n{tags}</tool_call:opensource>\n",
            open="<tool_calls:opensource>\n",
            close="</tool_calls:opensource>",
            argument="<arg_key:opensource>{key}</arg_key:opensource>\n"
            "<arg_value:opensource>{value}</arg_value:opensource>\n",
        )
    ],
    "k2_horizon": [
        CallForm(
            ("<ifm|arg_key>",),
            "<ifm|tool_call>{name}\n{tags}</ifm|tool_call>\n",
            open="<ifm|tool_calls>\n",
            close="</ifm|tool_calls>",
            argument="<ifm|arg_key>{key}</ifm|arg_key>\n<ifm|arg_value>{value}</ifm|arg_value>\n",
        )
    ],
    "minicpm5": [
        CallForm(
            ('<function name="', '<param name="'),
            '<function name="{name}">{tags}</function>',
            between="\n",
            argument='<param name="{key}">{value}</param>',
            opener='<function name="',
            verbatim=("<![CDATA[", "]]>"),
        )
    ],
    "kimi_k3": [
        CallForm(
            ("<|open|>tools<|sep|>",),
            '<|open|>call tool="{name}" index="{word}"<|sep|>{tags}<|close|>call<|sep|>',
            lead="<|close|>response<|sep|>",
            open="<|open|>tools<|sep|>",
            close="<|close|>tools<|sep|><|close|>message<|sep|>",
            argument='<|open|>argument key="{key}" type="{word}"<|sep|>{value}<|close|>argument<|sep|>',
            opener="<|open|>tools",
        )
    ],
    "kimi_k2": [
        CallForm(
            ("<|tool_call_argument_begin|>",),
            "<|tool_call_begin|>functions.{name}:{word}<|tool_call_argument_begin|>{json}<|tool_call_end|>",
            open="<|tool_calls_section_begin|>",
            close="<|tool_calls_section_end|>",
            call_id="functions.{name}:{index}",
        )
    ],
    "deepseek_v32": [_invoke("｜DSML｜function_calls", *_DSML)],
    "deepseek_v4": [_invoke("｜DSML｜tool_calls", *_DSML)],
    "deepseek_v3": [_deepseek("```json", "function<｜tool▁sep｜>{name}\n```json\n{json}\n```", "\n")],
    "deepseek_v31": [_deepseek("<｜tool▁call▁begin｜>", "{name}<｜tool▁sep｜>{json}", "")],
    "mistral": [
        CallForm(("[CALL_ID]",), "[TOOL_CALLS]{name}[CALL_ID]{word}[ARGS]{json}"),
        CallForm(("[ARGS]",), "[TOOL_CALLS]{name}[ARGS]{json}"),
        _json_list("[TOOL_CALLS]"),
        CallForm(("[TOOL_CALLS]",), "[TOOL_CALLS]{name}{json}"),
    ],
    "minimax_m2": [_invoke("minimax:tool_call")],
    "seed_oss": [_qwen_xml("seed:tool_call", "")],
    **{name: [_QWEN_XML] for name in ("qwen3_coder", "qwen3_xml", "mimo", "step3p5")},
    **dict.fromkeys(("glm45", "glm47", "ling3", "poolside_v1"), _GLM),
    "functionary": [CallForm(("<function=",), "<function={name}>{json}</function>")],
    # Its prompt ends with the first ">>>".
    "functionary_v32": [
        CallForm((">>>all",), "{name}\n{json}", between=">>>", bare=True, preface="all\n"),
        CallForm((">>>all",), ">>>{name}\n{json}", opener=">>>"),
    ],
    "lfm2": [_LFM, replace(_LFM, signs=("List of tools: ",))],
    "pythonic": [_PYTHONIC],
    "llama4_pythonic": [_PYTHONIC, replace(_PYTHONIC, open="<|python_start|>[", close="]<|python_end|>", bare=False)],
    "minimax": [CallForm(("<tool_calls>\n{",), "{object}", "<tool_calls>\n", "\n", "\n</tool_calls>")],
    "jamba": [_json_list("<tool_calls>", "</tool_calls>")],
    "nemotron_json": [_json_list("<TOOLCALL>", "</TOOLCALL>")],
    "cohere_command3": [replace(_json_list("<|START_ACTION|>", "<|END_ACTION|>"), keys=("tool_name", "parameters"))],
    "command_r": [
        CallForm(
            ("Action:\n```json",),
            "{object}",
            open="Action:\n```json\n[\n    ",
            between=",\n    ",
            close="\n]```",
            keys=("tool_name", "parameters"),
        )
    ],
    "apertus": [CallForm(("<|tools_prefix|>",), '{"{name}": {json}}', "<|tools_prefix|>[", ", ", "]<|tools_suffix|>")],
    "gigachat3": [
        CallForm(("<|function_call|>",), "<|function_call|>{object}", between=None),
        CallForm(
            ("function call<|role_sep|>",),
            "function call<|role_sep|>\n{object}",
            lead="<|message_sep|>\n\n",
            between=None,
            opener="function call<|role_sep|>\n",
        ),
    ],
    "firefunction": [CallForm(("functools[",), "{object}", "functools[", ", ", "]", lead=" ")],
    "granite": [_json_list("<|tool_call|>")],
    "hermes": [HERMES, *_LLAMA],
    **{name: [*_LLAMA, HERMES] for name in ("llama3_json", "llama4_json")},
}


@dataclass(frozen=True)
class Parsers:
    """--reasoning-parser and --tool-call-parser. Without one, the template decides."""

    reasoning: str | None = None
    tool_calls: str | None = None

    def __post_init__(self) -> None:
        flags = ("reasoning", self.reasoning, REASONING_FORMS), ("tool-call", self.tool_calls, CALL_FORMS)
        for flag, name, table in flags:
            if name and name not in table:
                raise ConfigError(f"--{flag}-parser must be one of {', '.join(sorted(table))}, not {name}")

    def reasoning_forms(self, evidence: str) -> tuple[ReasoningForm, ...]:
        """The first is the model's, unless a prompt opens another."""
        return tuple(_choose(REASONING_FORMS, self.reasoning, evidence))

    def call_forms(self, evidence: str) -> tuple[CallForm, ...]:
        """The model's own is the first."""
        return tuple(_choose(CALL_FORMS, self.tool_calls, evidence) or CALL_FORMS["hermes"])


def _choose(table: Mapping[str, Sequence[F]], name: str | None, evidence: str) -> list[F]:
    for row in [table[name]] if name else table.values():
        for form in row:
            if all(sign in evidence for sign in form.signs):
                return [form, *(other for other in row if other is not form)]
    return list(table[name]) if name else []
