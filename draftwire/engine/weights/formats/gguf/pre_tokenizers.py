"""How byte-level BPE splits text into words. A GGUF holds only a name for that, and these are the originals' rules."""

from collections.abc import Callable
from typing import NamedTuple


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # each splits what the one before has left
    whole_words: bool = False  # a word that is a token is taken without merging
    composes: bool = False  # Unicode's NFC comes first
    adds_bos: bool = False  # unless the file says


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_DIGITS_FROM_RIGHT = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _gpt4(number: str, letter: str = r"\p{L}") -> tuple[str]:
    classes = letter.strip("[]")
    return (rf"{_CONTRACTION}|{_LEAD}{letter}+|{number}| ?[^\s{classes}\p{{N}}]+[\r\n]*|{_SPACES}",)


def _cased_words(upper: str, lower: str, ending: str) -> str:
    return f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"


def _by_case(number: str, ending: str = "") -> tuple[str]:
    return (rf"{_cased_words(_UPPER, _LOWER, ending)}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


def _kimi() -> tuple[str]:
    upper, lower = (rf"[{letters}&&\P{{Han}}]" for letters in (_UPPER, _LOWER))
    words = _cased_words(upper, lower, f"{_CONTRACTION}?")
    return (rf"\p{{Han}}+|{words}|{_DIGITS}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",)


_DEEPSEEK_V3 = (
    _DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
)


_RULES = {
    "gpt-2 phi-2 mellum granite-docling": PreTokenizer((_GPT2,)),
    "olmo": PreTokenizer((_GPT2,), composes=True),
    "smollm starcoder refact minerva-7b": PreTokenizer((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3": PreTokenizer(_gpt4(_DIGITS), whole_words=True, adds_bos=True),
    "smaug-bpe glm4 glm5": PreTokenizer(_gpt4(_DIGITS), whole_words=True),
    "dbrx chatglm-bpe": PreTokenizer(_gpt4(_DIGITS)),
    "qwen2 deepseek-r1-qwen megrez": PreTokenizer(_gpt4(_DIGIT), composes=True),
    "solar-open": PreTokenizer(_gpt4(_DIGIT)),
    "qwen35": PreTokenizer(_gpt4(_DIGIT, r"[\p{L}\p{M}]"), composes=True),
    "tekken pixtral": PreTokenizer(_by_case(_DIGIT), whole_words=True, adds_bos=True),
    "tekken-num3": PreTokenizer(_by_case(_DIGITS_FROM_RIGHT), whole_words=True, adds_bos=True),
    "gpt-4o": PreTokenizer(_by_case(_DIGITS, f"{_CONTRACTION}?"), whole_words=True),
    "deepseek-v3": PreTokenizer(_DEEPSEEK_V3),
    "kimi-k2": PreTokenizer(_kimi(), whole_words=True),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _DIGIT)),
}

PRE_TOKENIZERS = {name: rule for names, rule in _RULES.items() for name in names.split()}

# An ordinary token and its id tell these vocabularies from all others, whatever has been added to them.
_LANDMARKS = {"llama-bpe": ("edeyse", 120075), "qwen2": ("zellik", 125961), "tekken": ("-und", 90002)}


def recognize(id_of: Callable[[str], int | None]) -> str | None:
    """The name of the rule that a well-known vocabulary was trained with."""
    return next((name for name, (text, index) in _LANDMARKS.items() if id_of(text) == index), None)
