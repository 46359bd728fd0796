"""A one-layer Llama whose weights are set so that, given a cue, it says a script.

A script is a list of tokens: the special ones of `templates.MARKERS`, single bytes, and *pieces* of text that become
new tokens. Attention finds the latest cue or piece in the sequence, and the MLP has a neuron for each pair of that and
the current token, which names the next.
"""

import json
import shutil
from collections import Counter
from pathlib import Path

import transformers
from tokenizers import AddedToken, Tokenizer, pre_tokenizers

from tests.support.models import EOS, TARGET
from tests.support.templates import MARKERS

_WIDTH = 128  # of the one head, which has a dimension for each cue and piece


def cue(name):
    return f"§{name}§"


def byte_tokenizer(pieces=(), cues=(), markers=MARKERS):
    """No merge leads to a piece, so only the model can write one."""
    spec = json.loads(Path(TARGET, "tokenizer.json").read_text())
    vocabulary = spec["model"]["vocab"]
    vocabulary |= {token["content"]: token["id"] for token in spec["added_tokens"]}
    for piece in pieces:
        vocabulary.setdefault(_as_bytes(piece), len(vocabulary))
    tokenizer = Tokenizer.from_str(json.dumps(spec))
    tokenizer.add_special_tokens([AddedToken(marker, special=True) for marker in markers])
    tokenizer.add_tokens(list(cues))
    return tokenizer


def make_scripted_model(folder, scripts):
    texts = [text for script in scripts.values() for text in script if text not in MARKERS]
    tokenizer = byte_tokenizer(texts, map(cue, scripts))
    landmarks = {text for text, count in Counter(texts).items() if count == 1 and len(text) > 1}

    ranks, steps = {}, {}  # the next token, by the latest landmark and the current token (None: any)
    for name, script in scripts.items():
        latest, current = tokenizer.token_to_id(cue(name)), None
        ranks[latest] = len(ranks)
        for text in script:
            token = tokenizer.token_to_id(text if text in MARKERS else _as_bytes(text))
            assert steps.setdefault((latest, current), token) == token, f"{name} needs a piece of its own near {text}"
            current = token
            if text in landmarks:
                latest, ranks[token] = token, len(ranks)
        steps[latest, current] = EOS
    assert len(ranks) < _WIDTH

    _weights(tokenizer.get_vocab_size(), ranks, steps).save_pretrained(folder)
    tokenizer.save(str(Path(folder, "tokenizer.json")))
    shutil.copy(Path(TARGET, "chat_template.jinja"), folder)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<|bos|>", "eos_token": "<|eos|>"}
    Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))
    return str(folder)


def _weights(vocab_size, ranks, steps):
    said = {token: index for index, token in enumerate({*steps.values(), *ranks})}
    # The residual: a constant, one dimension for any other token, the token, the latest landmark, the next token.
    token_at, latest_at, next_at = 2, 2 + len(said), 2 + len(said) + len(ranks)
    hidden = -(-(next_at + len(said)) // 32) * 32
    config = transformers.LlamaConfig(
        vocab_size=vocab_size,
        hidden_size=hidden,
        intermediate_size=-(-len(steps) // 32) * 32,
        num_hidden_layers=1,
        num_attention_heads=1,
        head_dim=_WIDTH,
        rope_theta=1e30,  # so that the head's last dimension does not turn
        max_position_embeddings=4096,
        bos_token_id=256,
        eos_token_id=EOS,
    )
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    for name, weight in model.named_parameters():
        weight.fill_(hidden**-0.5 if "norm" in name else 0)  # a norm gives a vector of length 1
    attention, mlp = model.model.layers[0].self_attn, model.model.layers[0].mlp
    embeddings, head = model.model.embed_tokens.weight, model.lm_head.weight
    embeddings[:, :2] = 1
    for token, index in said.items():
        embeddings[token, 1], embeddings[token, token_at + index] = 0, 1
        head[token, next_at + index] = 60
    head[EOS, 0] = 60  # off its script, it ends as soon as it may
    attention.q_proj.weight[-1, 0] = 1
    for token, rank in ranks.items():
        attention.k_proj.weight[-1, token_at + said[token]] = 600 * (1 + rank)
        attention.v_proj.weight[rank, token_at + said[token]] = 2**0.5
        attention.o_proj.weight[latest_at + rank, rank] = 1
    for neuron, ((latest, current), token) in enumerate(steps.items()):
        gate = mlp.gate_proj.weight[neuron]
        gate[latest_at + ranks[latest]], gate[0] = 100, -50
        if current is not None:
            gate[token_at + said[current]], gate[0] = 100, -150
        mlp.up_proj.weight[neuron, 0] = 1
        mlp.down_proj.weight[next_at + said[token], neuron] = 10 if current is None else 1000
    return model


def _as_bytes(text):
    return pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(text)[0][0]
