"""Draft heads for the tests: variants of the fixtures, and the formulas for their logits with no cache.

The formulas share no code with the product. transformers supplies the hidden states and the rotary embeddings.
"""

import json
import re
from functools import cache, lru_cache, partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import silu
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, rotate_half

from tests.support.models import FIXTURES, TARGET, VOCAB, reference_model

OWN_TARGETS = ["mtp-deepseek-v3", "mtp-glm4-moe", "mtp-qwen3-5"]  # each is a target with its MTP layer
PUBLISHED = sorted(path.parent.name for path in FIXTURES.glob("*/config.json") if path.parent.name != "target")


def target_of(name):
    return str(FIXTURES / name) if name in OWN_TARGETS else TARGET


def read_tensors(folder):
    path = next(
        path for path in sorted(Path(folder).iterdir()) if path.suffix in (".bin", ".pt") or path.stem == "model"
    )
    return load_file(path) if path.suffix == ".safetensors" else {k: v.clone() for k, v in torch.load(path).items()}


def read_config(folder):
    return json.loads(Path(folder, "config.json").read_text().replace("../target", TARGET))


def save_head(folder, config, tensors):
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(config))
    save_file(
        {name: tensor.contiguous().clone() for name, tensor in tensors.items()}, Path(folder, "model.safetensors")
    )
    return str(folder)


def variant(folder, base, config=None, layer=None, add=None, drop="(?!)", rename=None, flat=False, **_):
    """A fixture with changes. `add` gives the shapes of new random tensors; `flat` takes off the envelope."""
    settings, tensors = read_config(FIXTURES / base), read_tensors(FIXTURES / base)
    settings.get("transformer_layer_config", settings).update(layer or {})
    settings = {**(settings["transformer_layer_config"] if flat else settings), **(config or {})}
    tensors = {name: tensor for name, tensor in tensors.items() if not re.search(drop, name)}
    generator = torch.Generator().manual_seed(0)
    for name, shape in (add or {}).items():
        tensors[name] = ("norm" in name) + 0.2 * torch.randn(shape, generator=generator)
    return save_head(folder, settings, {re.sub(*rename, k) if rename else k: v for k, v in tensors.items()})


@cache
def target(folder=TARGET):
    return reference_model(folder).requires_grad_(False)


def target_states(tokens, folder=TARGET):
    """The input of each layer, the last layer's output, and the final norm's."""
    return _states(tuple(tokens), folder)


@lru_cache(maxsize=64)
def _states(tokens, folder):
    model, last = target(folder), []
    hook = model.model.norm.register_forward_pre_hook(lambda module, inputs: last.append(inputs[0]))
    *inputs, normed = model(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    hook.remove()
    return [state[0] for state in (*inputs, last[0], normed)]


class Formulas:
    """`facts` are what the checkpoint is meant to say: its method, aux layers and flags."""

    def __init__(self, folder, method, aux=(), **facts):
        self.method, self.aux, self.facts = method, aux, facts
        config = read_config(folder)
        layer = {**config.get("transformer_layer_config", config.get("model", config)), **facts.get("layer", {})}
        self.w = {}
        for name, tensor in read_tensors(folder).items():
            for old, new in (
                ("midlayer.", "layers.0."),
                ("transformer.", "layers.0."),
                ("fusion_fc", "fc"),
                ("mtp_", ""),
            ):
                name = name.replace(old, new)
            self.w[name] = tensor.float() if tensor.is_floating_point() else tensor
        if method != "medusa":
            self.config = LlamaConfig(**{k: v for k, v in layer.items() if k not in ("layer_types", "model_type")})
            self.rope = LlamaRotaryEmbedding(self.config)
            self.layers = len({name.split(".")[1] for name in self.w if name.startswith("layers.")})

    def logits(self, tokens, path):
        """Of the token after `tokens` and the proposed `path`."""
        states = target_states(tokens[:-1])
        return getattr(self, self.method)(tokens, list(path), [states[k] for k in self.aux or [-1]])

    def linear(self, x, name):
        return x @ self.w[f"{name}.weight"].T + self.w.get(f"{name}.bias", 0)

    def norm(self, x, name):
        if f"{name}.weight" not in self.w:
            return x
        return x / (x.square().mean(-1, keepdim=True) + self.config.rms_norm_eps).sqrt() * self.w[f"{name}.weight"]

    def embed(self, tokens):
        return self.w.get("embed_tokens.weight", target().model.embed_tokens.weight)[tokens]

    def head(self, x):
        ids = torch.arange(len(self.w["d2t"])) + self.w["d2t"] if "d2t" in self.w else torch.arange(VOCAB)
        return torch.full([VOCAB], -torch.inf).index_copy(
            0, ids, self.w.get("lm_head.weight", target().lm_head.weight[ids]) @ x
        )

    def layer(self, index, residual, normed, visible=None):
        """The rows of `residual` are the last of `normed`."""
        y = residual + self.attention(index, len(residual), normed, visible)
        return y + self.mlp(index, self.norm(y, f"layers.{index}.post_attention_layernorm"))

    def attention(self, index, rows, normed, visible):
        name, count = f"layers.{index}", len(normed)
        cos, sin = self.rope(normed, torch.arange(count)[None])
        q, k, v = (
            self.linear(normed, f"{name}.self_attn.{p}_proj").view(count, -1, cos.shape[-1]).transpose(0, 1)
            for p in "qkv"
        )
        q, k = self.norm(q, f"{name}.self_attn.q_norm"), self.norm(k, f"{name}.self_attn.k_norm")
        q, k = (x * cos + rotate_half(x) * sin for x in (q, k))
        k, v = (x.repeat_interleave(len(q) // len(x), 0) for x in (k, v))
        if visible is None:
            visible = torch.ones(count, count).tril().triu(1 - self.facts.get("windows", {}).get(index, count)).bool()
        weights = (q[:, -rows:] @ k.mT / k.shape[-1] ** 0.5).masked_fill(~visible, -torch.inf).softmax(-1)
        return self.linear((weights @ v).transpose(0, 1).flatten(1), f"{name}.self_attn.o_proj")

    def mlp(self, index, z):
        name = f"layers.{index}"
        return self.linear(
            silu(self.linear(z, f"{name}.mlp.gate_proj")) * self.linear(z, f"{name}.mlp.up_proj"),
            f"{name}.mlp.down_proj",
        )

    def stack(self, x, first):
        for index in range(first, self.layers):
            x = self.layer(index, x, self.norm(x, f"layers.{index}.input_layernorm"))
        return x

    def eagle(self, tokens, path, states):
        features = states[0]
        for step in range(len(path) + 1):
            embeddings = self.norm(self.embed(tokens[1:] + path[:step]), "embedding_layernorm")
            output = self.stack(self.linear(torch.cat([embeddings, features], 1), "fc"), 0)[-1:]
            features = torch.cat([features, output])
        return self.head(self.norm(output[0], "pre_lm_head_layernorm"))

    def fuse(self, pieces):
        joined = torch.cat([self.norm(piece, f"fc_norm.{index}") for index, piece in enumerate(pieces)], 1)
        return self.linear(self.norm(joined, "input_norm"), "fc") if self.aux else joined

    def eagle3_pass(self, tokens, features):
        normed = self.norm(features, "layers.0.hidden_norm")
        both = torch.cat([self.norm(self.embed(tokens), "layers.0.input_layernorm"), normed], 1)
        return self.stack(self.layer(0, normed if self.facts.get("norm_before_residual") else features, both), 1)[-1:]

    def eagle3(self, tokens, path, states):
        features = self.fuse(states)
        for step in range(len(path) + 1):
            output = self.eagle3_pass(tokens[1:] + path[:step], features)
            features = torch.cat([features, self.norm(output, "norm") if self.facts.get("norm_output") else output])
        return self.head(self.norm(output[0], "norm"))

    def peagle(self, tokens, path, states):
        mask = self.fuse(self.w["mask_hidden"][0].chunk(len(states), 1))
        output = self.eagle3_pass(tokens[1:] + [261] * len(path), torch.cat([self.fuse(states), *[mask] * len(path)]))
        return self.head(self.norm(output[0], "norm"))

    def block(self, tokens, states):
        size = self.facts.get("block", 6)
        context = self.norm(self.linear(torch.cat(states, 1), "fc"), "hidden_norm")
        x = self.embed([tokens[-1], *[261] * (size - 1)])
        for index in range(self.layers):
            visible = torch.ones(size, len(context) + size).bool()
            if window := self.facts.get("windows", {}).get(index):
                visible = visible if self.facts.get("non_causal") else visible.tril(len(context))
                visible[:, : max(len(context) - window, 0)] = False
            x = self.layer(index, x, torch.cat([context, self.norm(x, f"layers.{index}.input_layernorm")]), visible)
        return self.norm(x, "norm")

    def dflash(self, tokens, path, states):
        return self.head(self.block(tokens, states)[len(path) + (not self.facts.get("sample_from_anchor"))])

    def dspark(self, tokens, path, states):
        """The recurrent kind."""
        slots, memory = self.block(tokens, states), torch.zeros(8)
        for z, token in zip(slots, [tokens[-1], *path], strict=False):
            joined = torch.cat([memory, self.w["markov_head.markov_w1.weight"][token], z])
            a, b, c = self.linear(joined, "markov_head.joint_proj").chunk(3)
            memory = a.sigmoid() * memory + (1 - a.sigmoid()) * b.tanh()
        return self.head(slots[len(path)]) + self.linear(c.tanh(), "markov_head.markov_w2")

    def domino(self, tokens, path, states):
        """Unshifted, and with every proposal corrected."""
        gru, z = torch.nn.GRU(32, 24, bias=False).requires_grad_(False), self.block(tokens, states)[len(path) + 1]
        gru.load_state_dict({name: self.w[f"prefix_gru.{name}"] for name in gru.state_dict()})
        memory = gru(self.embed([tokens[-1], *path]))[1][0]
        return self.head(z) + self.linear(silu(self.linear(torch.cat([z, memory]), "embed_proj.0")), "embed_proj.2")

    def convolved(self, name, u, sublayer):
        own = self.linear(u, f"{name}.kernel_projection").view(8, 2, 2, 4).repeat_interleave(8, -1)
        kernels = self.w[f"{name}.base_kernel"] + own

        def convolve(side, y):
            return kernels[:, side, 0] * y + kernels[:, side, 1] * torch.cat([0 * y[:1], y[:-1]])

        return convolve(1, sublayer(convolve(0, u)))

    def dflash2(self, tokens, path, states):
        """With the sizes of dflash2-zlab."""
        context = self.norm(self.linear(torch.cat(states, 1), "fc"), "hidden_norm")
        x = self.embed([tokens[-1], *[261] * 7]) * self.facts.get("input_scale", 1)
        behind = len(context) + torch.arange(8)[:, None] - torch.arange(len(context) + 8)
        visible = (behind.abs() < 9) & (behind >= (-9 if self.facts.get("non_causal") else 0))
        for index in range(self.layers):
            name = f"layers.{index}"
            u = self.norm(x, f"{name}.input_layernorm")
            x = x + self.convolved(
                f"{name}.attention_conv", u, lambda y, i=index: self.attention(i, 8, torch.cat([context, y]), visible)
            )
            u = self.norm(x, f"{name}.post_attention_layernorm")
            x = x + self.convolved(f"{name}.mlp_conv", u, partial(self.mlp, index))
        z = self.norm(x, "norm")[len(path) + 1]
        scores, ids = (4 * (0.5 * self.head(z) / 4).tanh()).topk(16)
        query = self.w["candidate_selector.predecessor_codebook"][[*tokens, *path][-1]]
        query = query * self.linear(z, "candidate_selector.hidden_projection")
        scores += self.w["candidate_selector.successor_codebook"][ids] @ query
        return torch.full([VOCAB], -torch.inf).index_copy(0, ids, scores)

    def mtp(self, tokens, path, states):
        features = states[0]
        for step in range(len(path) + 1):
            embeddings = self.norm(self.embed(tokens[1:] + path[:step]), "layers.0.token_layernorm")
            both = torch.cat([embeddings, self.norm(features, "layers.0.hidden_layernorm")], 1)
            output = self.norm(self.stack(self.linear(both, "layers.0.input_proj"), 0)[-1:], "layers.0.final_layernorm")
            features = torch.cat([features, output])
        return self.head(output[0])

    def medusa(self, tokens, path, states):
        z, head = states[0][-1], len(path)
        for name in sorted(
            name for name in self.w if re.match(rf"({head}\.\d\.linear|blocks\.{head}\.layers\.\d)\.weight", name)
        ):
            z = z + silu(self.linear(z, name.removesuffix(".weight")))
        names = [
            name
            for name in self.w
            if re.fullmatch(rf"{head}\.\d\.weight|lm_heads\.{head}\.weight|lm_head\.weight", name)
        ]
        matrix = self.w[names[0]] if names else target().lm_head.weight
        ids = self.w.get("token_map", torch.arange(VOCAB))
        logits = (matrix[ids] if len(matrix) == VOCAB else matrix) @ z * self.facts.get("scale", 1)
        return torch.full([VOCAB], -torch.inf).index_copy(0, ids, logits)
