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
        "attn_kernel_enabled": None,
        "flash_decoding_enabled": False,
        "enable_eagle_speculation": False,
    }

    def __init__(self, **fields):
        vars(self).update({name: fields.get(name, default) for name, default in self.DEFAULTS.items()})


class InferenceConfig:
    def __init__(self, neuron_config, load_config=None, **fields):
        self.neuron_config = neuron_config
        vars(self).update(fields)


class InnerModel(torch.nn.Module):
    """The module that is traced: padded inputs in, and the logits and the cache out."""

    def __init__(self, folder, config):
        super().__init__()
        self.speculation_length = config.speculation_length
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self.body, self.lm_head, self.vocab_size = model.model, model.lm_head, model.config.vocab_size
        self.layers, self.norm = self.body.layers, self.body.norm
        shape = (config.batch_size, model.config.num_key_value_heads, config.seq_len, model.config.head_dim)
        self.cache = torch.full((len(self.layers), 2, *shape), 1e3)

    def forward(self, input_ids, attention_mask, position_ids, seq_ids, rotary_position_id=None):
        (batch, width), prefill = input_ids.shape, position_ids.min() == 0
        states = self.full_hidden_states = self.get_model_output(
            input_ids=input_ids,
            attention_mask=attention_mask[:, : 0 if prefill else None].bool(),
            position_ids=position_ids,
            seq_ids=seq_ids,
            active_mask=torch.ones(batch, 1, width, width).tril().bool(),
            rotary_position_ids=rotary_position_id,
        )
        if prefill:
            (highest,) = (position_ids[0] == position_ids.max()).nonzero()[:1]
            assert position_ids.max() > 1 or attention_mask[0, highest], "these would be a pad token's logits"
            states = states[:, highest]
        return [torch.nn.functional.pad(self.lm_head(states), (0, HEAD_PADDING), value=1e9), self.cache]

    def get_model_output(self, *, input_ids, attention_mask, position_ids, seq_ids, active_mask, rotary_position_ids):
        width, past = input_ids.shape[1], attention_mask.shape[1]
        cache = transformers.DynamicCache()
        for layer, (keys, values) in enumerate(self.cache[:, :, seq_ids, :, :past] if past else ()):
            cache.update(keys, values, layer)
        seen = torch.cat([attention_mask[:, None, None].expand(-1, 1, width, -1), active_mask], dim=3).float()
        rotary = position_ids if rotary_position_ids is None else rotary_position_ids
        states = self.body(input_ids, (seen - 1) * 1e30, rotary, cache, use_cache=True).last_hidden_state
        for row, slot in enumerate(seq_ids):
            where = position_ids[row] if past else torch.arange(width)
            for stored, layer in zip(self.cache, cache.layers, strict=True):
                stored[:, slot][:, :, where] = torch.stack([layer.keys[row, :, past:], layer.values[row, :, past:]])
        return states


class FusedModel(torch.nn.Module):
    """Its head is perfect: it drafts what the target would say greedily. It still demands its state."""

    def __init__(self, target_model, config):
        super().__init__()
        self.target_model, self.width = target_model, config.speculation_length
        self.buffer = torch.full((config.batch_size + 1, 2 * self.width, target_model.lm_head.in_features), torch.nan)

    def forward(self, input_ids, attention_mask, position_ids, seq_ids):
        if input_ids.shape[1] > 1:
            logits, _ = self.target_model(input_ids, attention_mask, position_ids, seq_ids)
            self.buffer[seq_ids, attention_mask.sum() % (2 * self.width)] = 0
            return [None] * 4 + [-logits, logits, self.buffer]
        assert self.buffer[seq_ids, position_ids[:, 0] % (2 * self.width)].isfinite().all(), "the head has no state"
        self.buffer[seq_ids] = torch.nan
        return [None] * 4 + self._eagle_token_gen_forward(input_ids, attention_mask, position_ids, seq_ids)[2:]

    def _eagle_token_gen_forward(self, input_ids, attention_mask, position_ids, seq_ids):
        chain, positions = input_ids.repeat(1, self.width), position_ids + torch.arange(self.width)
        for row in range(1, self.width + 1):
            logits, _ = self.target_model(chain, attention_mask, positions, seq_ids)
            greedy = logits[:, :, :-HEAD_PADDING].argmax(dim=2)
            chain[:, row:] = greedy[:, row - 1 : -1]
        return [chain, greedy, logits[:, :-1], logits, self.buffer]


class NeuronLlamaForCausalLM:
    _model_cls = InnerModel
    compiled: ClassVar = []

    def __init__(self, folder, config):
        self._folder, self._config = folder, config.neuron_config
        self.models = [SimpleNamespace(model_cls=FusedModel)]

    @staticmethod
    def get_neuron_config_cls():
        return NeuronConfig

    @staticmethod
    def get_config_cls():
        return InferenceConfig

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
        if self._config.enable_eagle_speculation:
            self._model = self.models[0].model_cls(self._model, self._config)

    def __call__(self, *, input_ids, position_ids, attention_mask, seq_ids, sampling_params):
        config, (batch, width), pad = self._config, input_ids.shape, torch.nn.functional.pad
        assert all(each.dtype == torch.int64 for each in (input_ids, position_ids, attention_mask, seq_ids))
        assert position_ids.shape == input_ids.shape and seq_ids.shape == (batch,) and len(attention_mask) == batch
        assert sampling_params.shape == (batch, 3) and sampling_params.dtype == torch.float32
        assert seq_ids.tolist() == sorted(set(seq_ids.tolist()) & set(range(config.batch_size)))
        if position_ids.min() == 0:
            assert batch == 1 and attention_mask.shape == (1, width)
            more = (0, min(size for size in config.context_encoding_buckets if size >= width) - width)
            inputs = pad(input_ids, more), pad(attention_mask, more), pad(position_ids, more, value=1)
        else:
            verified = max(config.speculation_length, 1)
            assert width == (1 if config.enable_eagle_speculation else verified), "no graph has this width"
            bucket = min(size for size in config.token_generation_buckets if size >= attention_mask.shape[1] + verified)
            inputs = input_ids, pad(attention_mask, (0, bucket - attention_mask.shape[1])), position_ids
        *outputs, kept = self._model(*inputs, seq_ids)
        if not config.enable_eagle_speculation:
            return SimpleNamespace(logits=outputs[0])
        self._model.buffer = kept
        return SimpleNamespace(fused_outputs=outputs)

    def _identity(self):
        takes_trees = self._model_cls.get_model_output is not InnerModel.get_model_output
        return repr((vars(self._config), getattr(self._model_cls, "taps", None), takes_trees))


def install(monkeypatch, chip="trn1"):
    modules = {
        "neuronx_distributed_inference.models.config": {"FusedSpecNeuronConfig": lambda *parts: parts},
        "neuronx_distributed_inference.models.llama.modeling_llama": {"NeuronLlamaForCausalLM": NeuronLlamaForCausalLM},
        "neuronx_distributed_inference.utils.hf_adapter": {"load_pretrained_config": lambda hf_config: hf_config},
        "torch_neuronx.utils": {"get_platform_target": lambda: chip},
    }
    for name, members in modules.items():
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
        vars(sys.modules[name]).update(members)
