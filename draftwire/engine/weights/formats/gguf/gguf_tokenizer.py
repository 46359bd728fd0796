"""A GGUF's vocabulary, as the tokenizer that it was made from."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from draftwire.engine.weights.formats.gguf.keys import Keys
from draftwire.engine.weights.formats.gguf.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer, recognize
from draftwire.engine.weights.settings import Settings
from draftwire.errors import ConfigError, first_line

_SPACE = "▁"  # as SentencePiece writes it
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}

# A file has room for one EOS, where generation_config.json had a list. So llama.cpp knows the others by their text.
_ENDS = {
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>"),
    *("<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>"),
}
# In a vocabulary that has one of these pairs, gpt-oss's or Solar Open's, <|end|> only closes a message.
_ENDS_IN_PLACE_OF_END = ({"<|return|>", "<|call|>"}, {"<|flush|>", "<|calls|>"})

# Special tokens of Gemma 4's, which the converter calls ordinary so that llama.cpp prints them.
_GEMMA4_MARKERS = {"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<tool_response|>", '<|"|>'}

_LONGEST_PIECE = 1024  # SentencePiece's own limit is 512
_ONLY_RULE = {
    "gpt-oss": "gpt-4o",
    "qwen35": "qwen35",
    "qwen35moe": "qwen35",
    "qwen4exp": "qwen35",
}  # of an architecture
# Tokens for roles that Draftwire has no use for, what only another kind of tokenizer reads, and what is for decoding.
_HARMLESS = re.compile(r"\w+_token_ids?|token_type_count|pre|scores|merges|clean_spaces|suppress_tokens")
_OFF = (
    *("add_space_prefix", "remove_extra_whitespaces", "normalizer.nfc", "normalizer.lowercase"),
    *("normalizer.strip_accents", *(f"add_{role}_token" for role in ("unknown", "padding", "sep", "cls", "mask"))),
)
_IMPLIED = {**dict.fromkeys(_OFF, (False,)), "precompiled_charsmap": ()}


class GgufTokenizer:
    def __init__(self, metadata: Settings) -> None:
        self._metadata = metadata
        self._own = own = Keys(metadata, "tokenizer.ggml.")
        self._architecture = metadata.get("general.architecture", str)
        self._kind = own.get("model", str)
        if (self._kind, own.get("pre", str, "")) == ("llama", "gemma4"):  # as Ollama calls it
            self._kind = "gemma4"
        if self._kind not in ("gpt2", "llama", "gemma4"):
            raise own.error("model", f"is '{self._kind}', not gpt2 (byte-level BPE), llama (SentencePiece) or gemma4")
        self._tokens: list[str] = own.get("tokens", list)
        if not self._tokens or not isinstance(self._tokens[0], str):
            raise own.error("tokens", "must be a list of texts")
        self._types = self._for_each_token("token_type", TokenType.NORMAL)
        if self._kind == "llama":  # the converter writes an added token's spaces plainly
            self._tokens = [token.replace(" ", _SPACE) for token in self._tokens]
        # The converter fills the ids that the tokenizer lacks, up to the embedding's size.
        self._ids = {
            token: index
            for index, token in reversed(list(enumerate(self._tokens)))
            if not (self._types[index] == TokenType.UNUSED and token.startswith("[PAD"))
        }

    @property
    def chat_templates(self) -> dict[str, str]:
        named = self._metadata.prefixed("tokenizer.chat_template.")
        templates = {name: named.get(name, str) for name in named.values}
        default = self._metadata.optional("tokenizer.chat_template", str)
        return templates | ({"default": default} if default else {})

    @property
    def special_tokens(self) -> dict[str, str]:
        ids = {role: self._id(name) for role, name in _ROLES.items()}
        return {role: self._tokens[index] for role, index in ids.items() if index is not None}

    @property
    def eos_token_ids(self) -> set[int]:
        ends = _ENDS | next((pair for pair in _ENDS_IN_PLACE_OF_END if self._ids.keys() >= pair), {"<|end|>"})
        known = (self._ids[text] for text in ends if text in self._ids)
        named = (self._id(name) for name in ("eos", "eot", "eom"))
        listed = (index for index in self._own.ids("eos_token_ids") if index < len(self._tokens))
        return {index for index in (*known, *named, *listed) if index is not None}

    @property
    def added_bos_id(self) -> int | None:
        """The token that begins every prompt, if there is one."""
        adds = self._own.optional("add_bos_token", bool)
        if self._kind == "gemma4":  # its first files wrongly say that it has none
            adds = True
        elif adds is None:
            adds = self._kind == "llama" or self._pre_tokenizer().adds_bos
        if not adds:
            return None
        bos = self._id("bos")
        return self._ids.get("<s>") if bos is None else bos

    def to_json(self) -> str:
        builders = {"gpt2": self._byte_level, "llama": self._sentencepiece, "gemma4": self._gemma4}
        try:
            tokenizer = builders[self._kind]()
        except ConfigError:
            raise
        except Exception as error:  # tokenizers raises a bare Exception
            raise ConfigError(f"cannot load the tokenizer of {self._own.source}: {first_line(error)}") from None
        self._own.refuse_unread(_HARMLESS, _IMPLIED)
        return str(tokenizer.to_str())

    def _byte_level(self) -> Tokenizer:
        rule = self._pre_tokenizer()
        tokenizer = Tokenizer(models.BPE(self._ids, self._stored_merges(), ignore_merges=rule.whole_words))
        if self._own.get("normalizer.nfc", bool, rule.composes):
            tokenizer.normalizer = normalizers.NFC()
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns]
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
        tokenizer.decoder = decoders.ByteLevel()
        return self._completed(tokenizer)

    def _stored_merges(self) -> list[Any]:
        merges = [tuple(merge.split(" ")) for merge in self._own.get("merges", list, [])]
        if not merges and any(len(text) > 1 for text in self._ordinary_tokens()):
            raise self._own.error("merges", "is missing; convert the model again")
        return merges

    def _pre_tokenizer(self) -> PreTokenizer:
        name, known = self._own.get("pre", str, "default"), recognize(self._ids.get)
        if name == "default":  # older converters wrote no name, and Ollama writes this for a rule that it does not know
            name = known or _ONLY_RULE.get(self._architecture, "")
        if not name:
            problem = "does not say how to split text into words; convert the model again, with a current llama.cpp"
            raise self._own.error("pre", problem)
        if (name, known) == ("llama-bpe", "tekken"):  # from one of Mistral's tokenizer.json files with the wrong rule
            name = "tekken"
        # The converter takes Granite's rule for one that splits digits.
        if name == "refact" and self._architecture in ("granite", "granitemoe"):
            name = "gpt-2"
        if name not in PRE_TOKENIZERS:
            raise self._own.error("pre", f"'{name}' is not one that Draftwire knows: {', '.join(PRE_TOKENIZERS)}")
        return PRE_TOKENIZERS[name]

    def _sentencepiece(self) -> Tokenizer:
        scores = self._for_each_token("scores", 0.0)
        merged = [scores[self._ids[text]] for text in self._ordinary_tokens() if len(text) > 1]
        if len(merged) > 1 and len(set(merged)) == 1:
            remedy = "convert the model again, from a folder that has its tokenizer.model"
            raise self._own.error("scores", f"are all the same, so the order of the merges is lost; {remedy}")
        if max(map(len, self._ids)) > _LONGEST_PIECE:
            raise self._own.error("tokens", f"has one of more than {_LONGEST_PIECE} characters")
        pieces = {text: scores[index] for text, index in self._ids.items() if self._types[index] != TokenType.CONTROL}
        unknown = self._tokens[self._types.index(TokenType.UNKNOWN)] if TokenType.UNKNOWN in self._types else None
        # Gemma's tokenizer adds no space, which Ollama's files leave unsaid.
        prefixed = self._own.get("add_space_prefix", bool, not self._architecture.startswith("gemma"))
        # Gemma's runs of spaces are added tokens, which are found only once the spaces are marked.
        return self._completed(self._of_pieces(_merges(pieces), unknown, prefixed=prefixed), normalized=not prefixed)

    def _gemma4(self) -> Tokenizer:
        """SentencePiece's pieces, with a list of merges in place of their scores."""
        return self._completed(self._of_pieces(self._stored_merges(), None, prefixed=False))

    def _of_pieces(self, merges: Sequence[tuple[str, str]], unknown: str | None, *, prefixed: bool) -> Tokenizer:
        tokenizer = Tokenizer(models.BPE(self._ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
        marking = [normalizers.Prepend(_SPACE)] * prefixed + [normalizers.Replace(" ", _SPACE)]
        unmarking = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.normalizer = normalizers.Sequence(marking)
        tokenizer.decoder = decoders.Sequence(unmarking + [decoders.Strip(" ", 1, 0)] * prefixed)
        return tokenizer

    def _completed(self, tokenizer: Tokenizer, *, normalized: bool = False) -> Tokenizer:
        """With its added tokens, and those that go around a prompt."""
        ends, added = self.eos_token_ids, []
        for text, index in sorted(self._ids.items(), key=lambda item: item[1]):
            special = self._types[index] in (TokenType.CONTROL, TokenType.UNKNOWN) or index in ends
            special |= self._kind == "gemma4" and text in _GEMMA4_MARKERS
            if special or self._types[index] == TokenType.USER_DEFINED:
                options = {"normalized": normalized and not special, "rstrip": self._takes_spaces(text)}
                added.append(AddedToken(text, special=special, **options))
        tokenizer.add_tokens(added)
        bos = self.added_bos_id
        eos = self._id("eos") if self._own.get("add_eos_token", bool, False) else None
        around = {"bos": bos, "$A": 0, "eos": eos}
        tokenizer.post_processor = processors.TemplateProcessing(
            single=[name for name, index in around.items() if index is not None],
            special_tokens=[
                {"id": name, "ids": [index], "tokens": [self._tokens[index]]}
                for name, index in (("bos", bos), ("eos", eos))
                if index is not None
            ],
        )
        return tokenizer

    def _ordinary_tokens(self) -> list[str]:
        return [text for text, index in self._ids.items() if self._types[index] == TokenType.NORMAL]

    def _takes_spaces(self, text: str) -> bool:
        """Those of Phi-3's added tokens that swallow the white space after them, which no file records."""
        return (self._architecture, self._kind) == ("phi3", "llama") and text not in ("<unk>", "<s>", "<|endoftext|>")

    def _id(self, name: str) -> int | None:
        index = self._own.optional(f"{name}_token_id", int)
        return index if index is not None and 0 <= index < len(self._tokens) else None

    def _for_each_token(self, key: str, default: float) -> list[Any]:
        values = self._own.get(key, list, [default] * len(self._tokens))
        if len(values) != len(self._tokens):
            raise self._own.error(key, f"has {len(values)} entries for {len(self._tokens)} tokens")
        return values


def _merges(scores: Mapping[str, float]) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours that make the piece with the best score, however that piece is cut."""
    cuts = ((piece[:at], piece[at:]) for piece in scores for at in range(1, len(piece)))
    merges = [(left, right) for left, right in cuts if left in scores and right in scores]
    return sorted(merges, key=lambda pair: (scores[pair[0] + pair[1]], len(pair[0]), len(pair[1])), reverse=True)
