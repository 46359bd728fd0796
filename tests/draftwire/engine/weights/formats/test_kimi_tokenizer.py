"""Kimi's tokenizer is made from tiktoken's ranks, and the rules of Kimi and DeepSeek split words as theirs do."""

import json
import shutil
from base64 import b64encode
from pathlib import Path

import pytest
from tokenizers import Regex, Tokenizer, pre_tokenizers

from draftwire.engine.weights.formats.gguf.pre_tokenizers import PRE_TOKENIZERS
from draftwire.engine.weights.hub import ModelFiles
from draftwire.engine.weights.tokenizer import load_tokenizer
from tests.support.models import TARGET


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("kimi-k2", ["It's", " camel", "Case", "日本語", "のText", " ", "123", "45", " //\n", "x"]),
        ("deepseek-v3", ["It", "'s", " camelCase", "日本語の", "Text", " ", "123", "45", " //\n", "x", ".py"]),
    ],
)
def test_words(name, words):
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in PRE_TOKENIZERS[name].patterns]
    assert [word for word, _ in pre_tokenizers.Sequence(splits).pre_tokenize_str("".join(words))] == words


def test_ranks_become_merges_and_special_tokens_keep_their_ids(tmp_path):
    pieces = [*(bytes([byte]) for byte in range(256)), b"ab", b"abc", b"cA"]
    (tmp_path / "tiktoken.model").write_bytes(
        b"".join(b"%s %d\n" % (b64encode(each), rank) for rank, each in enumerate(pieces))
    )
    added = {"260": {"content": "[EOS]", "special": True}, "263": {"content": "<think>", "special": False}}
    config = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": added, "eos_token": "[EOS]"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    for name in ("config.json", "chat_template.jinja"):
        shutil.copy(Path(TARGET, name), tmp_path)

    bundle = load_tokenizer(ModelFiles(str(tmp_path)))
    tokenizer = Tokenizer.from_str(bundle.tokenizer_json)
    ids = tokenizer.encode("<think>abcdcAb[EOS]").ids
    assert ids == [263, 257, *b"dcAb", 260]
    assert tokenizer.decode(ids) == "<think>abcdcAb"
    assert 260 in bundle.eos_token_ids
    assert bundle.chat_templates == {"default": Path(TARGET, "chat_template.jinja").read_text()}
