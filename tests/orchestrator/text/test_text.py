from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from orchestrator.text.detokenizer import Detokenizer
from orchestrator.text.stops import StopStrings
from tests.support.models import TARGET

BYTES = Tokenizer.from_file(f"{TARGET}/tokenizer.json")


def sentencepiece():
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁one": 256, "▁two": 257, "s": 258}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return tokenizer


def stream(tokenizer, prompt, tokens):
    detokenizer = Detokenizer(tokenizer, prompt)
    return [*map(detokenizer.push, tokens), detokenizer.flush()]


def test_characters_cut_at_every_byte_join_to_the_whole_text():
    data = list("日本語 🙂👍🏽 é".encode())
    assert not any("\ufffd" in piece for piece in stream(BYTES, [65], data))
    for end in range(len(data) + 1):
        assert "".join(stream(BYTES, [65], data[:end])) == bytes(data[:end]).decode(errors="replace")


@given(st.lists(st.integers(0, 261), min_size=1, max_size=8), st.lists(st.integers(0, 261), max_size=30))
def test_any_bytes_after_any_prompt_join_to_their_one_shot_text(prompt, tokens):
    assert "".join(stream(BYTES, prompt, tokens)) == BYTES.decode(tokens)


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
