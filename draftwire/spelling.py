"""A vocabulary as the bytes that its tokens stand for, which is what two tokenizers have in common."""

import json
import re
from dataclasses import dataclass

from tokenizers import Tokenizer

# Byte-level vocabularies spell the printable bytes as themselves, and the others as the characters from U+0100 up.
_PRINTABLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


@dataclass(frozen=True)
class Spelling:
    tokens: tuple[bytes, ...]  # by id; empty for one that only pads the vocabulary
    special_ids: frozenset[int]

    @classmethod
    def read(cls, tokenizer_json: str, vocab_size: int) -> "Spelling":
        tokenizer, byte_level = Tokenizer.from_str(tokenizer_json), is_byte_level(tokenizer_json)
        added = tokenizer.get_added_tokens_decoder()
        pieces = (tokenizer.id_to_token(token) or "" for token in range(vocab_size))
        tokens = (
            each.encode() if token in added else piece_bytes(each, byte_level) for token, each in enumerate(pieces)
        )
        return cls(tuple(tokens), frozenset(token for token in added if added[token].special and token < vocab_size))


@dataclass(frozen=True)
class Overlap:
    shared: int  # of the target's tokens, those that are tokens of the drafter too
    total: int

    def __str__(self) -> str:
        share = self.shared / max(self.total, 1)
        return f"{self.shared} of the target's {self.total} tokens ({share:.0%}) are in both vocabularies"


def is_byte_level(tokenizer_json: str) -> bool:
    return "ByteLevel" in json.dumps(json.loads(tokenizer_json).get("decoder"))


def piece_bytes(piece: str, byte_level: bool) -> bytes:
    """The text of a token that is not an added one. It may be part of a character."""
    if byte_level and all(character in _BYTE_OF for character in piece):
        return bytes(_BYTE_OF[character] for character in piece)
    byte = re.fullmatch("<0x([0-9A-F]{2})>", piece)
    return bytes.fromhex(byte[1]) if byte else piece.replace("▁", " ").encode()
