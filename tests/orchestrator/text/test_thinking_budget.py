"""The thinking is closed at its budget, at the same token however the sequence is computed."""

import pytest

from draftwire.client import Chat
from draftwire.engine.sampling.grammar import Grammars
from draftwire.engine.sampling.thinking import ThinkingLimit
from draftwire.errors import InvalidRequestError
from draftwire.generation import Request
from draftwire.info import ModelInfo, TokenizerBundle
from draftwire.spelling import Spelling
from orchestrator.openings import open_choices
from orchestrator.text.vocabulary import Vocabulary
from tests.support.cluster import target_load
from tests.support.models import EOS
from tests.support.scripted_model import byte_tokenizer
from tests.support.templates import MARKERS, TEMPLATES, THINKING_OPENED

CHAT = Chat([{"role": "user", "content": "Hi"}])
ANALYSIS, NEXT_MESSAGE = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"


def output(wanted, budget, template=TEMPLATES["hermes"], markers=MARKERS, **sampling):
    """What a model writes that goes through these texts or tokens, and leaves one only when it is made to."""
    tokenizer = byte_tokenizer(pieces=[".</", "think>\n"], markers=markers)
    bundle, size = TokenizerBundle(tokenizer.to_str(), {}, {}, (EOS,), {}, None), tokenizer.get_vocab_size()
    request = Request(CHAT, sampling, thinking_token_budget=budget)
    model = ModelInfo(vocab_size=size, max_model_len=999)
    opening = open_choices([request], "", Vocabulary(bundle, template), model)[0].opening()
    grammar = Grammars(bundle, size).build(opening.sampling, opening.frame) if opening.has_grammar else None
    limit = ThinkingLimit(opening.thinking_budget, Spelling.read(bundle.tokenizer_json, size), grammar)
    tokens = []
    for piece in wanted:
        for token in tokenizer.encode(piece).ids if isinstance(piece, str) else piece:
            if not limit.allowed()[token]:
                break
            tokens.append(token)
            limit.commit(token)
        while limit.allowed().sum() == 1 and not limit.allowed()[EOS]:
            tokens.append(int(limit.allowed().argmax()))
            limit.commit(tokens[-1])
    return tokenizer.decode(tokens, skip_special_tokens=False)


@pytest.mark.parametrize("markers", [MARKERS, ()], ids=["special", "text"])
@pytest.mark.parametrize(
    ("wanted", "budget", "expected"),
    [
        (["\n<think>abcdef", "Yes"], 3, "\n<think>abc</think>Yes"),
        (["<think>abcdef", "Yes"], 0, "<think></think>Yes"),
        (["<think>a</think>The answer is long"], 10, "<think>a</think>The answer is long"),
        (["Write <think> and go on"], 3, "Write <think> and go on"),
    ],
)
def test_only_thinking_is_counted_and_closed(wanted, budget, expected, markers):
    assert output(wanted, budget, markers=markers) == expected


def test_a_marker_of_plain_text_is_seen_in_any_tokens_and_a_special_one_only_as_itself():
    pieces = [262, 263]  # those that `output` adds to the vocabulary
    assert output(["a", pieces, "Yes, indeed"], 4, THINKING_OPENED, ()) == "a.</think>\nYes, indeed"
    assert output(["a", pieces, "Yes, indeed"], 4, THINKING_OPENED) == "a.</think>\nY</think>"


def test_a_model_with_channels_that_thinks_again_is_made_to_answer():
    text = output([ANALYSIS + "abcdef", ANALYSIS + "again", "Yes"], 2, TEMPLATES["gpt-oss"])
    assert text == f"{ANALYSIS}ab{NEXT_MESSAGE}{ANALYSIS}{NEXT_MESSAGE}<|channel|>final<|message|>Yes"


def test_the_grammar_holds_the_answer_and_gets_a_whole_character_first():
    assert output(["a語語", "no", "yes"], 2, THINKING_OPENED, (), choice=["yes"]) == "a語</think>yes"


def test_the_same_tokens_with_any_drafter_and_after_a_failover(cluster):
    fields = {"thinking_token_budget": 60, "max_tokens": 90, "ignore_eos": True, "seed": 1}
    flags = {"chat_template": THINKING_OPENED}
    plain = cluster.client(**flags)
    free, closed = plain.complete(CHAT, **fields | {"thinking_token_budget": None}), plain.complete(CHAT, **fields)
    assert closed.token_ids[:68] == [*free.token_ids[:60], *b"</think>"]
    assert closed.text and not free.text
    with pytest.raises(InvalidRequestError, match="thinking_token_budget must be at least 0"):
        plain.complete(CHAT, thinking_token_budget=-2)

    drafted = cluster.client(drafter=cluster.drafter(), num_speculative_tokens=7, **flags).complete(CHAT, **fields)
    assert drafted.token_ids == closed.token_ids and drafted.finish.acceptance.accepted_tokens

    targets = [cluster.target(private=True), cluster.target(private=True)]
    start, stopped = closed.finish.usage.prompt_tokens, []

    def stop_the_target_in_the_middle_of_the_marker(tokens, budget):
        if len(tokens) >= start + 62 and not stopped:
            stopped.append(next(target for target in targets if target_load(target).open_sequences))
            stopped[0].stop()
        return []

    drafter = cluster.scripted(stop_the_target_in_the_middle_of_the_marker)
    client = cluster.client(targets, drafter, num_speculative_tokens=1, **flags)
    assert client.complete(CHAT, **fields).token_ids == closed.token_ids
    assert client.info().target_failovers == 1
