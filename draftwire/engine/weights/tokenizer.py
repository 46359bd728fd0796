"""A model's tokenizer, chat templates and generation defaults, in the form that the orchestrator receives."""

import hashlib
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from draftwire.engine.weights.formats.gguf.gguf_tokenizer import GgufTokenizer
from draftwire.engine.weights.formats.gguf.pre_tokenizers import PRE_TOKENIZERS, recognize
from draftwire.engine.weights.formats.kimi_tokenizer import is_kimis, load_kimis
from draftwire.engine.weights.hub import ModelFiles
from draftwire.engine.weights.settings import Settings
from draftwire.errors import ConfigError, InvalidRequestError, first_line, require_at_most
from draftwire.info import TokenizerBundle
from draftwire.limits import MAX_LOGIT_BIASES
from draftwire.sampling import SamplingOptions, validate_ranges

_MISTRALS_INST = 3  # the id of [INST] in every vocabulary of theirs
_BAN = -100.0  # the lowest bias that a request may have
_DEFAULTS = {"temperature": float, "top_k": int, "top_p": float, "min_p": float, "repetition_penalty": float}


def load_tokenizer(files: ModelFiles) -> TokenizerBundle:
    own = GgufTokenizer(files.gguf.metadata) if files.gguf else None
    if files.tokenizer_folder:
        bundle = _through_transformers(files, files.tokenizer_folder)
    elif own:
        bundle = TokenizerBundle(
            tokenizer_json=own.to_json(),
            chat_templates=own.chat_templates,
            special_tokens=own.special_tokens,
            eos_token_ids=(),
            sampling_defaults=_sampling_defaults(files.generation),
            max_tokens=None,
        )
    else:
        raise ConfigError(f"{files.name} has no tokenizer.json")
    if not own:
        return bundle
    # These hold under an adapter's tokenizer too. Some publishers strip the BOS from a GGUF's chat template.
    ends = tuple(sorted({*bundle.eos_token_ids, *own.eos_token_ids}))
    return replace(bundle, eos_token_ids=ends, chat_bos_token_id=own.added_bos_id)


def _through_transformers(files: ModelFiles, folder: Path) -> TokenizerBundle:
    # transformers adjusts tokenizer.json by model class and tokenizer_config.json, and its ids are the reference.
    from transformers import AutoTokenizer
    from transformers.utils import logging

    files.config.limit_repeats()  # the tokenizer's loader reads the model's config too
    logging.set_verbosity_error()
    try:
        if is_kimis(folder):
            tokenizer = load_kimis(folder)
        else:
            with _as_plain_utf8(folder) as readable:
                tokenizer = AutoTokenizer.from_pretrained(readable, trust_remote_code=False)
        backend = tokenizer.backend_tokenizer
    except Exception as error:  # tokenizers raises a bare Exception
        raise ConfigError(f"cannot load the tokenizer of {files.name}: {first_line(error)}") from None
    backend.no_truncation()
    backend.no_padding()
    # A model that takes images may keep its template with its processor's files.
    templates = tokenizer.chat_template or files.settings("chat_template.json").optional("chat_template", str) or {}
    generation = files.generation
    places = generation, files.config, files.config.section("text_config")
    eos = next(filter(None, (place.ids("eos_token_id") for place in places)), [])
    return TokenizerBundle(
        tokenizer_json=_with_mistrals_rule(backend),
        chat_templates={"default": templates} if isinstance(templates, str) else dict(templates),
        special_tokens={name: text for name, text in tokenizer.special_tokens_map.items() if isinstance(text, str)},
        # A chat model's turn ends with the tokenizer's EOS, which its generation_config.json sometimes leaves out.
        eos_token_ids=tuple(sorted({*eos, tokenizer.eos_token_id} - {None})),
        sampling_defaults=_sampling_defaults(generation),
        max_tokens=generation.size("max_new_tokens") if "max_new_tokens" in generation else None,
    )


def _with_mistrals_rule(tokenizer: Any) -> str:
    """Its JSON. Some of Mistral's models were published with Llama 3's rule for splitting words in place of their own.

    transformers' `fix_mistral_regex` goes by the model's type and age, and so breaks Mistral's SentencePiece models.
    """
    text: str = tokenizer.to_str()
    if recognize(tokenizer.token_to_id) != "tekken" and tokenizer.token_to_id("[INST]") != _MISTRALS_INST:
        return text
    wrong, right = (json.dumps(PRE_TOKENIZERS[name].patterns[0]) for name in ("llama-bpe", "tekken"))
    return text.replace(wrong, right)


def vocabulary_fingerprint(bundle: TokenizerBundle, vocab_size: int) -> str:
    """Equal for two tokenizers in which each of the models' ids means the same text."""
    from tokenizers import Tokenizer

    vocabulary = Tokenizer.from_str(bundle.tokenizer_json).get_vocab(with_added_tokens=True)
    pairs = sorted((token, text) for text, token in vocabulary.items() if token < vocab_size)
    return hashlib.sha256(json.dumps(pairs).encode()).hexdigest()[:32]


@contextmanager
def _as_plain_utf8(folder: Path) -> Iterator[Path]:
    """transformers rejects a file that an editor saved with a BOM, so it is shown a copy without one."""
    encodings = {}
    for path in (*folder.glob("*.json"), *folder.glob("*.jinja")):
        with path.open("rb") as file:
            if (encoding := json.detect_encoding(file.read(4))) != "utf-8":
                encodings[path] = encoding
    if not encodings:
        yield folder
        return
    with tempfile.TemporaryDirectory() as copy:
        for path in folder.iterdir():
            if path in encodings:
                Path(copy, path.name).write_text(path.read_text(encodings[path]), "utf-8")
            else:
                Path(copy, path.name).symlink_to(path.resolve())
        yield Path(copy)


def _sampling_defaults(generation: Settings) -> SamplingOptions:
    defaults: dict[str, Any] = {
        name: generation.get(name, kind) for name, kind in _DEFAULTS.items() if name in generation
    }
    if defaults.get("top_k") == -1:
        del defaults["top_k"]
    if generation.optional("do_sample", bool) is False:
        defaults["temperature"] = 0.0
    if suppressed := generation.ids("suppress_tokens"):
        defaults["logit_bias"] = dict.fromkeys(suppressed, _BAN)
    try:
        require_at_most(MAX_LOGIT_BIASES, suppressed, "suppress_tokens")
        validate_ranges(defaults)
    except InvalidRequestError as error:
        raise ConfigError(f"{generation.source}: {error}") from None
    return cast(SamplingOptions, defaults)
