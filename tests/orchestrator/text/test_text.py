import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from orchestrator.text.detokenizer import Detokenizer
from orchestrator.text.stops import StopStrings
from tests.support.models import EOS, TARGET
from tests.support.scripted_model import byte_tokenizer

BYTES = Tokenizer.from_file(f"{TARGET}/tokenizer.json")


def sentencepiece():
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁one": 256, "▁two": 257, "s": 258}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return tokenizer


def stream(tokenizer, prompt, tokens):
    detokenizer = Detokenizer(tokenizer, prompt, tokenizer.get_added_tokens_decoder())
    return [*map(detokenizer.push, tokens), detokenizer.flush()]


def test_characters_cut_at_every_byte_join_to_the_whole_text():
    data = list("日本語 🙂👍🏽 é".encode())
    assert not any("\ufffd" in piece for piece in stream(BYTES, [65], data))
    for end in range(len(data) + 1):
        assert "".join(stream(BYTES, [65], data[:end])) == bytes(data[:end]).decode(errors="replace")


@given(st.lists(st.integers(0, 261), min_size=1, max_size=8), st.lists(st.integers(0, 261), max_size=30))
def test_any_bytes_after_any_prompt_join_to_their_one_shot_text(prompt, tokens):
    assert "".join(stream(BYTES, prompt, tokens)) == BYTES.decode(tokens)


class CountingDecoder:
    def __init__(self):
        self.tokens = 0

    def decode_chain(self, pieces):
        self.tokens += 1 + len(pieces)
        return [decoders.ByteLevel().decode(pieces)]


@pytest.mark.parametrize("token", [EOS, 9999, 0xFF, 0xE4], ids=["special", "unknown", "stray byte", "first byte"])
def test_the_work_is_linear_in_tokens_that_give_no_text(token):
    tokenizer, counter = byte_tokenizer(), CountingDecoder()
    tokenizer.decoder = decoders.Decoder.custom(counter)
    tokens = [token] * 1000 + list("語!".encode())
    assert "".join(stream(tokenizer, [65], tokens)) == BYTES.decode(tokens)
    assert counter.tokens < 30 * len(tokens)


def test_special_tokens_inside_a_character_do_not_break_it():
    detokenizer = Detokenizer(BYTES, [65], {EOS})
    pieces = [detokenizer.push(token) for token in (0xE8, 0xAA, *[EOS] * 50, 0x9E)]
    assert "".join(pieces) == "語"


def test_tokens_that_all_end_inside_a_character_keep_their_text():
    spec = json.loads(BYTES.to_str())
    spec["model"]["vocab"][BYTES.id_to_token(0xAA) + BYTES.id_to_token(0x9E) + BYTES.id_to_token(0xE8)] = 300
    pieces = stream(Tokenizer.from_str(json.dumps(spec)), [65], [0xE8, *[300] * 60, 0xAA, 0x9E])
    assert "".join(pieces) == "語" * 61 and "語" in "".join(pieces[:30])


def test_a_sentencepiece_word_keeps_its_space_and_stray_bytes_do_no_harm():
    tokenizer = sentencepiece()
    assert "".join(stream(tokenizer, [256], [257, 258, *"語".encode(), 256])) == " twos語 one"
    assert "".join(stream(tokenizer, [256], [*"語".encode(), 0xFF, 258, 257])) == "語\ufffds two"


@given(st.lists(st.text("ab", max_size=3), max_size=8), st.lists(st.text("abc", min_size=1, max_size=4), max_size=3))
def test_text_is_passed_on_up_to_the_first_stop(pieces, stops):
    watcher, seen, shown = StopStrings(stops), "", ""
    for piece in pieces:
        seen, shown = seen + piece, shown + watcher.push(piece)
        if starts := [seen.find(stop) for stop in stops if stop in seen]:
            assert watcher.found and shown == seen[: min(starts)]
            return
    assert not watcher.found and shown + watcher.flush() == seen
