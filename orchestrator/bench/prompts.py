"""The prompts that bench sends."""

from pathlib import Path

from draftwire.process.prompt_file import FilePrompt as BenchPrompt
from draftwire.process.prompt_file import read_prompts

__all__ = ["BUILT_IN", "BenchPrompt", "read_prompts"]

BUILT_IN = Path(__file__).with_name("prompts.jsonl")
