"""NxD Inference's interface for Llama, over transformers' layers.

Where the real one would give wrong logits in silence, this one fails an assertion or is just as wrong.
"""

import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import ClassVar

import torch
import transformers

HEAD_PADDING = 3


class NeuronConfig:
    DEFAULTS: ClassVar = {
        "tp_degree": 1,
        "torch_dtype": torch.bfloat16,
        "seq_len": 128,
        "max_context_length": 128,
        "speculation_length": 0,
        "batch_size": 1,
        "ctx_batch_size": None,
        "is_continuous_batching": False,
        "apply_seq_ids_mask": False,
        "enable_bucketing": False,
        "fused_qkv": False,
        "context_encoding_buckets": None,
        "token_generation_buckets": None,
    }

    def __init__(self, **fields):
        vars(self).update({name: fields.get(name, default) for name, default in self.DEFAULTS.items()})


class InnerModel(torch.nn.Module):
    """The module that is traced: padded inputs in, and the logits and the cache out."""

    def __init__(self, folder, config):
        super().__init__()
        self.config = config
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self.body, self.lm_head, self.vocab_size = model.model, model.lm_head, model.config.vocab_size
        self.layers, self.norm = self.body.layers, self.body.norm
        shape = (config.batch_size, model.config.num_key_value_heads, config.seq_len, model.config.head_dim)
        self.cache = torch.full((len(self.layers), 2, *shape), 1e3)

    def forward(self, input_ids, attention_mask, position_ids, seq_ids):
        (batch, width), prefill = input_ids.shape, position_ids.min() == 0
        past = 0 if prefill else attention_mask.shape[1]
        cache = transformers.DynamicCache()
        for layer, (keys, values) in enumerate(self.cache[:, :, seq_ids, :, :past] if past else ()):
            cache.update(keys, values, layer)
        own = torch.ones(batch, width, width).tril()
        seen = torch.cat([attention_mask[:, None, :past].expand(-1, width, -1), own], dim=2)[:, None]
        states = self.body(input_ids, (seen - 1) * 1e30, position_ids, cache, use_cache=True).last_hidden_state
        for row, slot in enumerate(seq_ids):
            where = torch.arange(width) if prefill else position_ids[row]
            for stored, layer in zip(self.cache, cache.layers, strict=True):
                stored[:, slot][:, :, where] = torch.stack([layer.keys[row, :, past:], layer.values[row, :, past:]])
        if prefill:
            (highest,) = (position_ids[0] == position_ids.max()).nonzero()[:1]
            assert position_ids.max() > 1 or attention_mask[0, highest], "these would be a pad token's logits"
            states = states[:, highest]
        return [torch.nn.functional.pad(self.lm_head(states), (0, HEAD_PADDING), value=1e9), self.cache]


class NeuronLlamaForCausalLM:
    _model_cls = InnerModel
    compiled: ClassVar = []

    def __init__(self, folder, config):
        self._folder, self._config = folder, config

    @staticmethod
    def get_neuron_config_cls():
        return NeuronConfig

    @staticmethod
    def get_config_cls():
        return lambda neuron_config, load_config: neuron_config

    def compile(self, folder):
        config = self._config
        assert config.enable_bucketing and config.speculation_length not in (1, *config.context_encoding_buckets)
        assert config.token_generation_buckets[-1] <= config.seq_len
        if config.batch_size > 1:
            assert config.is_continuous_batching and config.ctx_batch_size == 1 and config.apply_seq_ids_mask
        self.compiled.append(config)
        Path(folder, "model.pt").write_text(self._identity())

    def load(self, folder):
        assert Path(folder, "model.pt").read_text() == self._identity(), "it was compiled for another configuration"
        self._model = self._model_cls(self._folder, self._config)

    def __call__(self, *, input_ids, position_ids, attention_mask, seq_ids, sampling_params):
        config, (batch, width), pad = self._config, input_ids.shape, torch.nn.functional.pad
        assert all(each.dtype == torch.int64 for each in (input_ids, position_ids, attention_mask, seq_ids))
        assert position_ids.shape == input_ids.shape and seq_ids.shape == (batch,) and len(attention_mask) == batch
        assert sampling_params.shape == (batch, 3) and sampling_params.dtype == torch.float32
        assert seq_ids.tolist() == sorted(set(seq_ids.tolist()) & set(range(config.batch_size)))
        if position_ids.min() == 0:
            assert batch == 1 and attention_mask.shape == (1, width) and attention_mask.all()
            more = (0, min(size for size in config.context_encoding_buckets if size >= width) - width)
            inputs = pad(input_ids, more), pad(attention_mask, more), pad(position_ids, more, value=1)
        else:
            cached = position_ids[:, :1]
            assert width == max(config.speculation_length, 1), "no graph has this width"
            assert torch.equal(position_ids, cached + torch.arange(width))
            assert torch.equal(attention_mask.bool(), torch.arange(cached.max()) < cached), "mask only what is cached"
            bucket = min(size for size in config.token_generation_buckets if size >= cached.max() + width)
            inputs = input_ids, pad(attention_mask, (0, bucket - attention_mask.shape[1])), position_ids
        return SimpleNamespace(logits=self._model(*inputs, seq_ids)[0])

    def _identity(self):
        return repr((vars(self._config), self._model_cls.taps))


def install(monkeypatch):
    modules = {
        "neuronx_distributed_inference.models.config": {"NeuronConfig": NeuronConfig},
        "neuronx_distributed_inference.models.llama.modeling_llama": {"NeuronLlamaForCausalLM": NeuronLlamaForCausalLM},
        "neuronx_distributed_inference.utils.hf_adapter": {"load_pretrained_config": lambda hf_config: hf_config},
        "torch_neuronx.utils": {"get_platform_target": lambda: "trn1"},
    }
    for name, members in modules.items():
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
        vars(sys.modules[name]).update(members)
