"""A tiny Gemma 4, its assistant, and what transformers drafts with the two."""

import shutil
from pathlib import Path

import torch
import transformers

from tests.support.families import GEMMA4, GEMMA4_KEYS_AS_VALUES, GEMMA4_SHARED, LAYER_EMBEDDINGS
from tests.support.models import EOS, TARGET, VOCAB, make_model, randomize, reference_model

_SMALL = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 8, "global_head_dim": 16}

# The target's family and settings, and the assistant's type and settings.
PAIRS = {
    "shared-clustered": (
        ("gemma4_text", GEMMA4_SHARED | LAYER_EMBEDDINGS),
        ("gemma4_assistant", {"use_ordered_embeddings": True, "num_centroids": 131, "centroid_intermediate_top_k": 40}),
    ),
    "keys-as-values": (
        ("gemma4_text", GEMMA4_KEYS_AS_VALUES | GEMMA4_SHARED | {"hidden_size_per_layer_input": 0}),
        ("gemma4_assistant", {}),
    ),
    "unified": (("gemma4_unified_text", GEMMA4 | {"attention_bias": True}), ("gemma4_unified_assistant", {})),
}


def make_pair(name, folder):
    """The folders of the target and of its assistant."""
    (family, settings), (kind, options) = PAIRS[name]
    target = make_model(folder / "target", family, **settings | _SMALL)
    heads = {key: settings[key] for key in GEMMA4_KEYS_AS_VALUES if key in settings} | _SMALL
    return target, make_assistant(folder / "assistant", kind, heads, backbone_hidden_size=32, **options)


def make_assistant(folder, kind, heads, **options):
    """It is narrower than its target, and has fewer queries. `heads` are the settings that describe the target's."""
    text = {"num_key_value_heads": 2, **heads, "num_attention_heads": 2, "hidden_size": 24, "intermediate_size": 32}
    text |= {"layer_types": GEMMA4["layer_types"], "num_hidden_layers": 2, "vocab_size": VOCAB, "eos_token_id": EOS}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    config = transformers.AutoConfig.for_model(kind, text_config=text, **options)
    model = transformers.AutoModelForCausalLM.from_config(config)
    randomize(model)
    if model.masked_embedding:
        model.masked_embedding.token_ordering.copy_(torch.randperm(VOCAB))
    model.save_pretrained(folder)
    for file in ("tokenizer.json", "chat_template.jinja"):
        shutil.copy(Path(TARGET, file), folder)
    return str(folder)


class Reference:
    def __init__(self, target, assistant):
        self._target, self._assistant = reference_model(target), reference_model(assistant)

    @torch.no_grad()
    def logits(self, tokens, path):
        """After the committed tokens and then a path of guesses. The assistant reads the target's own keys."""
        known = self._target.model(torch.tensor([tokens[:-1]]), use_cache=False, return_shared_kv_states=True)
        state, position = known.last_hidden_state[:, -1:], torch.tensor([[len(tokens) - 1]])
        for token in (tokens[-1], *path):
            both = torch.cat([self._target.model.embed_tokens(torch.tensor([[token]])), state], dim=-1)
            step = self._assistant(inputs_embeds=both, position_ids=position, shared_kv_states=known.shared_kv_states)
            state = step.last_hidden_state
        logits = step.logits[0, 0]
        if self._assistant.masked_embedding:  # which gives the tokens of the other clusters one less than the least
            logits = logits.masked_fill(logits == logits.min(), -torch.inf)
        return logits.numpy()
