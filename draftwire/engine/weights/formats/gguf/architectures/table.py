"""The table of architectures."""

from draftwire.engine.weights.formats.gguf.architectures import deepseek, gemma, llama, qwen
from draftwire.engine.weights.formats.gguf.architectures.architecture import Architecture
from draftwire.engine.weights.settings import Settings

ARCHITECTURES = deepseek.ARCHITECTURES | gemma.ARCHITECTURES | llama.ARCHITECTURES | qwen.ARCHITECTURES


def architecture_of(metadata: Settings) -> Architecture:
    kind, name = metadata.get("general.type", str, "model"), metadata.get("general.architecture", str, "")
    if kind != "model":
        raise metadata.error("general.type", f"is '{kind}', so this file is not a language model")
    if "prism.hadamard.version" in metadata:
        raise metadata.error("prism.hadamard.version", "rotates the activations, which Draftwire does not do")
    if name not in ARCHITECTURES:
        known = ", ".join(sorted(ARCHITECTURES))
        raise metadata.error("general.architecture", f"'{name}' is not one that Draftwire reads from GGUF: {known}")
    return ARCHITECTURES[name]
