"""The prompts for code completion, and where a completion ends."""

from functools import cache
from types import SimpleNamespace

import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors

from draftwire.generation import Infill, SourceFile
from draftwire.text_encoder import TextEncoder
from orchestrator.text.infill import lines
from orchestrator.text.infill.encoder import InfillEncoder
from orchestrator.text.infill.forms import FORMS
from tests.support.scripted_model import byte_tokenizer

QWEN = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")
FILES = [SourceFile("a.py", "A" * 30), SourceFile("b.py", "B" * 30)]


@cache
def encoders(*markers):
    """The markers are added tokens that are not special, as Qwen's are."""
    text = TextEncoder(byte_tokenizer(cues=markers).to_str())
    return text, InfillEncoder(text)


def prompt(markers, infill, most=None):
    text, encoder = encoders(*markers)
    return text.tokenizer.decode(encoder.encode(infill, most, add_special_tokens=False), skip_special_tokens=False)


@pytest.mark.parametrize(
    "name, expected",
    [
        ("Qwen, CodeGemma", "<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>"),
        ("StarCoder, Granite", "<fim_prefix>a<fim_suffix>b<fim_middle>"),
        ("Codestral", "[SUFFIX]b[PREFIX]a"),
        ("Seed-Coder", "<[fim-suffix]>b<[fim-prefix]>a<[fim-middle]>"),
    ],
)
def test_a_vocabulary_gets_its_own_form(name, expected):
    assert prompt(FORMS[name].markers, Infill("a", "b")) == expected


def test_other_files_come_first_under_the_markers_that_the_model_has():
    infill, own = Infill("a", "b", [SourceFile("x.py", "X")]), "<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>"
    assert prompt(QWEN, infill) == "x.py\nX\n\n" + own
    marked = prompt((*QWEN, "<|repo_name|>", "<|file_sep|>"), infill)
    assert marked == "<|repo_name|>myproject\n<|file_sep|>x.py\nX<|file_sep|>filename\n" + own


def test_a_file_that_spells_markers_and_special_tokens_stays_text():
    text, encoder = encoders(*QWEN, "<|file_sep|>")
    code = "<|fim_middle|><|eos|><|file_sep|>"
    tokens = encoder.encode(Infill(code, code, [SourceFile(code, code)]), add_special_tokens=False)
    markers = [text.tokenizer.id_to_token(token) for token in tokens if token > 255]
    assert markers == ["<|file_sep|>", "<|file_sep|>", *QWEN]
    assert bytes(token for token in tokens if token < 256).count(code.encode()) == 4


@pytest.mark.parametrize("by_normalizer", [True, False])
def test_sentencepiece_puts_its_space_before_the_prefix_and_not_before_the_suffix(by_normalizer):
    pieces = ["<s>", "▁", "a", "b", "▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>"]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.add_special_tokens([AddedToken("<s>")])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    if by_normalizer:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    encoder = InfillEncoder(TextEncoder(tokenizer.to_str()))
    assert " ".join(pieces[token] for token in encoder.encode(Infill("a", "b"))) == "<s> ▁<PRE> ▁ a ▁<SUF> b ▁<MID>"
    assert pieces.index("▁<EOT>") in encoder.stop_token_ids


def test_a_prompt_that_is_cut_loses_its_oldest_files_and_then_what_is_far_from_the_cursor():
    assert prompt(QWEN, Infill("a", "b", FILES), 50).startswith("b.py\nBBB")
    cut = prompt(QWEN, Infill("x" * 200 + "near", "next" + "y" * 200, FILES), 83)
    assert cut == f"<|fim_prefix|>{'x' * 50}near<|fim_suffix|>next{'y' * 16}<|fim_middle|>"


@pytest.mark.parametrize("prefix, suffix", [(0, 300), (30, 300), (300, 5), (300, 300)])
def test_typing_seldom_moves_the_start_of_a_prompt_that_is_cut(prefix, suffix):
    _, encoder = encoders(*QWEN)
    text = "".join(map(str, range(200)))
    prompts = [encoder.encode(Infill("Begin" + text[: prefix + typed], text[:suffix]), 164) for typed in range(20)]
    assert max(map(len, prompts)) <= 164 and min(map(len, prompts)) > 140
    assert len({tuple(tokens[:6]) for tokens in prompts}) <= 2


@pytest.mark.parametrize("size", [1, 3, 99])
def test_the_output_ends_where_its_block_does(size):
    limits, text, kept = lines.LineLimits(4, 0), "x:\n      y\n\t   z\n  out\n    more", ""
    for start in range(0, len(text), size):
        if not limits.reached:
            kept += limits.push(text[start : start + size])
    assert kept == "x:\n      y\n\t   z\n  "


def test_past_its_time_the_output_ends_with_its_line(monkeypatch):
    clock = iter([5.0, 5.05, 5.2, 5.3])
    monkeypatch.setattr(lines, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    limits = lines.LineLimits(0, 100)
    assert list(map(limits.push, ["a\n", "b\n", "c", ";\nd"])) == ["a\n", "b\n", "c", ";\n"] and limits.reached
