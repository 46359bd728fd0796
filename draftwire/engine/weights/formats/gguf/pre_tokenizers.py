"""How byte-level BPE splits text into words. A GGUF holds only a name for that, and these are the originals' rules."""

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
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _gpt4(number: str, letters: str = r"\p{L}") -> tuple[str]:
    return (rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{number}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}",)


def _by_case(number: str, ending: str = "") -> tuple[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return (rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


_RULES = {
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "gpt-2 phi-2 mellum granite-docling": PreTokenizer((_GPT2,)),
    "olmo": PreTokenizer((_GPT2,), composes=True),
    "smollm starcoder refact minerva-7b": PreTokenizer((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3": PreTokenizer(_gpt4(_DIGITS), whole_words=True, adds_bos=True),
    "smaug-bpe glm4 glm5": PreTokenizer(_gpt4(_DIGITS), whole_words=True),
    "dbrx chatglm-bpe": PreTokenizer(_gpt4(_DIGITS)),
    "qwen2 deepseek-r1-qwen megrez": PreTokenizer(_gpt4(_DIGIT), composes=True),
    "qwen35": PreTokenizer(_gpt4(_DIGIT, r"\p{L}\p{M}"), composes=True),
    "tekken pixtral": PreTokenizer(_by_case(_DIGIT), whole_words=True, adds_bos=True),
    "gpt-4o": PreTokenizer(_by_case(_DIGITS, f"{_CONTRACTION}?"), whole_words=True),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _DIGIT)),
}

PRE_TOKENIZERS = {name: rule for names, rule in _RULES.items() for name in names.split()}
