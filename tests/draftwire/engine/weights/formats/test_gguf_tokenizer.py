"""A GGUF's tokenizer gives the ids that its original gives."""

import io
import json
import string
from pathlib import Path

import gguf
import pytest
import sentencepiece
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from draftwire.engine.weights.formats.gguf.gguf_tokenizer import GgufTokenizer
from draftwire.engine.weights.formats.gguf.header import read_header
from draftwire.engine.weights.hub import ModelFiles
from draftwire.engine.weights.settings import Settings
from draftwire.engine.weights.tokenizer import load_tokenizer, vocabulary_fingerprint
from draftwire.errors import ConfigError
from draftwire.generation import Chat
from tests.support.gguf_files import add_byte_level, finish, with_keys, write_gguf
from tests.support.models import EOS, TARGET, VOCAB, copy_model

CORPUS = [*Path(__file__).read_text().splitlines(), *["It's 12345 o'clock:  DON'T  naïve café 日本語!\n\n"] * 30]
WORDS = [
    *["It's", "DON'T", "12345", "7", "tokenizer", "café", "café", "日本語", "🙂", "):", "<think>"],
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
]
TEXTS = st.lists(st.sampled_from([*WORDS, *string.printable, *"ßİ²١\x00\u00a0\u200d"])).map("".join)

QWEN2 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA3 = QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
AS_BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
ORIGINALS = {
    "gpt-2": [pre_tokenizers.ByteLevel(add_prefix_space=False)],
    "smollm": [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)],
    "qwen2": [pre_tokenizers.Split(Regex(QWEN2), "isolated"), AS_BYTES],
    "dbrx": [pre_tokenizers.Split(Regex(LLAMA3), "isolated"), AS_BYTES],
}


def read_back(writer):
    finish(writer)
    return GgufTokenizer(read_header(writer.path).metadata)


@pytest.fixture(scope="module", params=ORIGINALS)
def byte_level(request, tmp_path_factory):
    original = Tokenizer(models.BPE())
    original.pre_tokenizer = AS_BYTES  # its merges then cross every boundary, so a wrong split shows
    original.train_from_iterator(
        CORPUS, trainers.BpeTrainer(vocab_size=700, initial_alphabet=AS_BYTES.alphabet(), show_progress=False)
    )
    original.pre_tokenizer = pre_tokenizers.Sequence(ORIGINALS[request.param])
    if request.param == "qwen2":
        original.normalizer = normalizers.NFC()
    original.add_tokens(["<think>"])
    writer = gguf.GGUFWriter(tmp_path_factory.mktemp("bpe") / "vocabulary.gguf", "llama")
    add_byte_level(writer, json.loads(original.to_str()), 720, request.param)
    return original, Tokenizer.from_str(read_back(writer).to_json())


@pytest.fixture(scope="module", params=["llama", "gemma2"])
def pieces(request, tmp_path_factory):
    """Llama's begins a text with a space. Gemma's does not, and has symbols that never merge."""
    prefixed, model = request.param == "llama", io.BytesIO()
    symbols = [] if prefixed else ["▁▁", "\n", "<think>"]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=700,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=prefixed,
        user_defined_symbols=symbols,
        minloglevel=2,
    )
    original = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    texts = original.id_to_piece(list(range(700)))
    kinds = {"UNKNOWN": original.is_unknown, "CONTROL": original.is_control, "BYTE": original.is_byte}
    kinds |= {"USER_DEFINED": lambda index: texts[index] in symbols, "NORMAL": lambda index: True}
    writer = gguf.GGUFWriter(tmp_path_factory.mktemp("spm") / "vocabulary.gguf", request.param)
    writer.add_tokenizer_model("llama")
    writer.add_token_list([text.replace("▁", " ") if text in symbols else text for text in texts])
    writer.add_token_scores(original.get_score(list(range(700))))
    writer.add_token_types([next(gguf.TokenType[kind] for kind in kinds if kinds[kind](index)) for index in range(700)])
    writer.add_bos_token_id(original.bos_id())
    return original, Tokenizer.from_str(read_back(writer).to_json())


@given(text=TEXTS)
@example(text="".join(WORDS) + " ".join(WORDS))
def test_byte_level_bpe(byte_level, text):
    original, ours = byte_level
    assert ours.encode(text).ids == original.encode(text).ids


@given(text=TEXTS)
@example(text="".join(WORDS) + " ".join(WORDS))
def test_sentencepiece(pieces, text):
    original, ours = pieces
    ids = ours.encode(text).ids
    assert ids == original.encode(text, add_bos=True) and ours.decode(ids) == text


@pytest.mark.parametrize(
    ("controls", "ends"),
    [
        (["</s>", "<|im_start|>", "<|im_end|>", "<|endoftext|>"], {0, 2, 3}),
        (["<|endoftext|>", "<|assistant|>", "<|end|>"], {0, 2}),
        (["<|return|>", "<|end|>", "<|call|>"], {0, 2}),
        (["<|endoftext|>", "<|end|>", "<|flush|>", "<|calls|>"], {0, 2, 3}),
        (["<eos>", "<|turn>", "<turn|>", "<|tool_response>", "<tool_response|>"], {0, 2, 3}),
    ],
)
def test_the_tokens_that_end_a_turn(tmp_path, controls, ends):
    writer = gguf.GGUFWriter(tmp_path / "vocabulary.gguf", "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(controls)
    writer.add_eos_token_id(0)
    assert read_back(writer).eos_token_ids == ends


def test_templates_and_defaults_come_from_the_file_and_padding_is_no_token(tmp_path):
    def edit(writer, tensors):
        writer.add_chat_template([{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}])
        writer.add_float32("general.sampling.temp", 0.6)
        writer.add_int32("general.sampling.top_k", 20)
        writer.add_array("tokenizer.ggml.suppress_tokens", [7])

    padded = copy_model(TARGET, tmp_path, config={"vocab_size": VOCAB + 8})
    ours, original = (
        load_tokenizer(ModelFiles(name)) for name in (write_gguf(padded, tmp_path / "a.gguf", edit=edit), TARGET)
    )
    assert ours.chat_templates == {"default": "a", "tool_use": "b"}
    assert ours.sampling_defaults == {"temperature": 0.6, "top_k": 20, "logit_bias": {7: -100}}
    assert EOS in ours.eos_token_ids and ours.special_tokens["eos_token"] == original.special_tokens["eos_token"]
    assert vocabulary_fingerprint(ours, VOCAB + 8) == vocabulary_fingerprint(original, VOCAB + 8)


def vocabulary(architecture="llama", **keys):
    keys = {"model": "gpt2", "tokens": ["a", "b", "ab"], "merges": ["a b"], "pre": "gpt-2", **keys}
    fields = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return GgufTokenizer(Settings({"general.architecture": architecture, **fields}, "a.gguf"))


def words(tokenizer_json, text):
    return [word for word, _ in Tokenizer.from_str(tokenizer_json).pre_tokenizer.pre_tokenize_str(text)]


def test_tekken_num3_groups_digits_from_the_right():
    assert words(vocabulary(pre="tekken-num3").to_json(), "eBay1234567") == ["e", "Bay", "1", "234", "567"]


@pytest.mark.parametrize(
    ("pre", "landmark", "expected"),
    [
        (None, ("edeyse", 120075), ["eBay", "123", "4"]),
        ("default", ("zellik", 125961), ["eBay", "1", "2", "3", "4"]),
        ("llama-bpe", ("-und", 90002), ["e", "Bay", "1", "2", "3", "4"]),
    ],
)
def test_a_well_known_vocabulary_gets_its_rule_when_the_file_lacks_it(pre, landmark, expected):
    text, index = landmark
    tokens = ["a", "b", "ab", *["[PAD]"] * (index - 3), text]
    types = [gguf.TokenType.UNUSED if token == "[PAD]" else gguf.TokenType.NORMAL for token in tokens]
    assert words(vocabulary(pre=pre, tokens=tokens, token_type=types).to_json(), "eBay1234") == expected


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"pre": None}, "pre does not say how to split text into words; convert the model again"),
        ({"pre": "default"}, "pre does not say"),
        ({"merges": None}, "merges is missing"),
        ({"model": "llama", "tokens": ["a", "b", "ab", "ba"], "scores": [-1000.0] * 4}, "convert the model again"),
        ({"model": "llama", "tokens": ["a" * 10**6]}, "more than 1024 characters"),
        ({"normalizer.lowercase": True}, "lowercase is True, which could change the output"),
        ({"add_space_prefix": True}, "add_space_prefix is True"),
        ({"of_tomorrow": 0}, "of_tomorrow is 0"),
    ],
)
def test_a_tokenizer_that_would_give_other_ids_is_refused(keys, cause):
    with pytest.raises(ConfigError, match=cause):
        vocabulary(**keys).to_json()


@pytest.mark.parametrize("model", ["gemma4", "llama"])  # llama.cpp's name, and Ollama's
def test_gemma4_has_pieces_with_merges_and_its_markers_are_special(model):
    kinds = {"<bos>": "CONTROL", "<|channel>": "USER_DEFINED", "<0x63>": "BYTE"}
    tokens = [*kinds, "a", "b", "▁", "ab", "▁a"]
    types = [gguf.TokenType[kinds.get(token, "NORMAL")] for token in tokens]
    keys = {"tokens": tokens, "token_type": types, "merges": ["▁ a", "a b"], "bos_token_id": 0, "add_bos_token": False}
    ours = Tokenizer.from_str(vocabulary("gemma4", model=model, pre="gemma4", **keys).to_json())
    ids = ours.encode("ab abc<|channel>").ids
    assert ids == [0, 6, 7, 4, 2, 1] and ours.decode(ids, skip_special_tokens=True) == "ab abc"


def test_ollamas_list_of_ends_and_its_flags():
    ours = vocabulary(eos_token_id=0, eos_token_ids=[0, 2], add_padding_token=False, add_unknown_token=False)
    assert ours.eos_token_ids == {0, 2} and Tokenizer.from_str(ours.to_json()).encode("b").ids == [1]


@pytest.mark.parametrize(("adds", "written", "count"), [(True, "", 1), (True, "{{ bos_token }}", 1), (False, "", 0)])
def test_a_chat_has_one_bos_if_the_file_adds_one(cluster, tmp_path, adds, written, count):
    keys = {
        "tokenizer.ggml.add_bos_token": adds,
        "tokenizer.ggml.bos_token_id": 256,
        "tokenizer.chat_template": written + "{{ messages[0].content }}",
    }
    client = cluster.client(cluster.target(write_gguf(TARGET, tmp_path / "a.gguf", edit=with_keys(keys)), private=True))
    chat = client.complete(Chat([{"role": "user", "content": "Hi"}]), seed=1, max_tokens=8)
    spelled_out = client.complete([256] * count + list(b"Hi"), seed=1, max_tokens=8)
    assert chat.token_ids == spelled_out.token_ids


@pytest.mark.parametrize(("fourth", "expected"), [("[INST]", ["e", "Bay", "1", "2"]), ("other", ["eBay", "12"])])
def test_mistrals_tokenizer_json_gets_mistrals_rule(tmp_path, fourth, expected):
    published = Tokenizer(models.BPE({"<unk>": 0, "<s>": 1, "</s>": 2, fourth: 3}, []))
    published.pre_tokenizer = pre_tokenizers.Sequence(ORIGINALS["dbrx"])
    published.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text('{"model_type": "mistral3", "transformers_version": "4.50.0"}')
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizerFast"}')
    assert words(load_tokenizer(ModelFiles(str(tmp_path))).tokenizer_json, "eBay12") == expected
