# ruff: noqa: RUF001
"""How the published code models mark the text before and after a gap. A vocabulary shows which form is its own."""

from dataclasses import dataclass


@dataclass(frozen=True)
class InfillForm:
    prefix: str
    suffix: str
    middle: str = ""  # ends the prompt, in a form that has it
    suffix_first: bool = False
    ends: tuple[str, ...] = ()  # tokens that end the middle, though they may not be the model's EOS

    @property
    def markers(self) -> list[str]:
        return [marker for marker in (self.prefix, self.suffix, self.middle) if marker]


FORMS = {
    "Qwen, CodeGemma": InfillForm(
        "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", ends=("<|fim_pad|>", "<|endoftext|>", "<eos>")
    ),
    "StarCoder, Granite": InfillForm(
        "<fim_prefix>", "<fim_suffix>", "<fim_middle>", ends=("<fim_pad>", "<|endoftext|>")
    ),
    "SantaCoder": InfillForm("<fim-prefix>", "<fim-suffix>", "<fim-middle>", ends=("<fim-pad>",)),
    "DeepSeek": InfillForm("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>", ends=("<｜end▁of▁sentence｜>",)),
    "Code Llama": InfillForm("▁<PRE>", "▁<SUF>", "▁<MID>", ends=("▁<EOT>",)),
    "Codestral": InfillForm("[PREFIX]", "[SUFFIX]", suffix_first=True, ends=("[MIDDLE]",)),
    "GLM": InfillForm("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),
    "Seed-Coder": InfillForm("<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>", suffix_first=True),
    "Falcon-H1": InfillForm("<|prefix|>", "<|suffix|>", "<|middle|>"),
    "PLaMo": InfillForm("<|plamo:fim_prefix|>", "<|plamo:fim_suffix|>", "<|plamo:fim_middle|>"),
}

# For a prompt with several files. The same forms come with different ones, or with none.
FILE_MARKERS = ("<|file_sep|>", "<|file_separator|>", "<file_sep>", "<|plamo:file_separator|>")
PROJECT_MARKERS = ("<|repo_name|>", "<repo_name>")
