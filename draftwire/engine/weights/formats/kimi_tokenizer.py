"""Kimi's tokenizer, which is published as tiktoken's ranks and as code, which is never run."""

from base64 import b64decode
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from draftwire.engine.weights.formats.gguf.pre_tokenizers import PRE_TOKENIZERS
from draftwire.engine.weights.settings import Settings

RANKS = "tiktoken.model"

_CLASS = "TikTokenTokenizer"
_RESERVED = 256  # special tokens, after the ranks
_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token", "chat_template")


def is_kimis(folder: Path) -> bool:
    if (folder / "tokenizer.json").exists() or not (folder / RANKS).exists():
        return False
    return Settings.read(folder / "tokenizer_config.json").get("tokenizer_class", str, "") == _CLASS


def load_kimis(folder: Path) -> Any:
    """As a tokenizer of transformers'."""
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import TikTokenConverter

    lines = map(bytes.split, (folder / RANKS).read_bytes().splitlines())
    ranks = {b64decode(text): int(rank) for text, rank in filter(None, lines)}

    class Converter(TikTokenConverter):  # type: ignore[misc]
        @staticmethod
        def load_tiktoken_bpe(tiktoken_url: str) -> dict[bytes, int]:
            return ranks

    backend = Converter(pattern=PRE_TOKENIZERS["kimi-k2"].patterns[0]).converted()
    config = Settings.read(folder / "tokenizer_config.json")
    for id in range(len(ranks), len(ranks) + _RESERVED):
        token = config.section("added_tokens_decoder").section(str(id))
        text = token.get("content", str, f"<|reserved_token_{id}|>")
        backend.add_tokens([AddedToken(text, normalized=False, special=token.get("special", bool, True))])
    named = {role: config.values[role] for role in _ROLES if role in config}
    if (template := folder / "chat_template.jinja").exists():
        named["chat_template"] = template.read_text("utf-8-sig")
    return PreTrainedTokenizerFast(tokenizer_object=backend, **named)
