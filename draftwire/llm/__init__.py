"""The Python API, with the names that vLLM gives its own. docs/python.md describes it."""

from draftwire.llm.answering import PromptError
from draftwire.llm.llm import LLM
from draftwire.llm.outputs import CompletionOutput, Counter, Gauge, Logprob, RequestOutput, Vector
from draftwire.llm.params import SamplingParams, StructuredOutputsParams
from draftwire.llm.prompts import TextPrompt, TokensPrompt

__all__ = [
    "LLM",
    "CompletionOutput",
    "Counter",
    "Gauge",
    "Logprob",
    "PromptError",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "Vector",
]
