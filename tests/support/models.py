"""Tiny models, and transformers as the reference for them."""

import json
import re
import shutil
from pathlib import Path

import torch
import transformers

from draftwire.engine.backends.torch.torch_backend import TorchBackend
from draftwire.engine.models.decoder import Decoder
from draftwire.engine.models.families import parse_config
from draftwire.engine.runner import Segment
from draftwire.engine.runners.paged import PagedRunner
from draftwire.engine.weights.checkpoint import Checkpoint
from draftwire.engine.weights.hub import ModelFiles

FIXTURES = Path(__file__).parents[1] / "fixtures"
TARGET = str(FIXTURES / "target")
VOCAB = 262
EOS = 257
SOME_TOKENS = [index * 89 % 256 for index in range(1, 41)]

transformers.utils.logging.disable_progress_bar()


def make_model(
    folder, family="llama", seed=0, dtype=torch.float32, shard_size="1GB", wrapper=None, stacked=False, **settings
):
    """A random model with the fixture's tokenizer. Every parameter is random, so no norm or bias can be mixed up.

    `wrapper` is the type and settings of a model around it that takes images. `stacked` saves experts as two tensors.
    """
    settings = {
        "vocab_size": VOCAB,
        "hidden_size": 48,
        "intermediate_size": 150,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 12,
        "max_position_embeddings": 256,
        "bos_token_id": 256,
        "eos_token_id": EOS,
        **settings,
    }
    torch.manual_seed(seed)
    if wrapper:
        kind, outer = wrapper
        config = transformers.AutoConfig.for_model(kind, text_config={"model_type": family, **settings}, **outer)
        model = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        model = _language_model(family)._from_config(transformers.AutoConfig.for_model(family, **settings))
    randomize(model)
    model.to(dtype).save_pretrained(
        folder, max_shard_size=shard_size, **{"save_original_format": False} if stacked else {}
    )
    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"):
        shutil.copy(Path(TARGET, name), folder)
    return str(folder)


def _language_model(family):
    if family == "mistral4":  # which transformers' table lacks
        return transformers.Mistral4ForCausalLM
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.CONFIG_MAPPING[family]]


def randomize(model):
    trained = [(name, buffer) for name, buffer in model.named_buffers() if re.search("correction|layer_scalar", name)]
    for name, parameter in (*model.named_parameters(), *trained):
        is_factor = re.search(r"norm|layer_scalar|router\.\w*scale", name)
        parameter.data = (1.0 if is_factor else 0.0) + 0.2 * torch.randn_like(parameter)


def copy_model(source, folder, **edits):
    """A copy with some JSON files changed: `config={"a": 1}` updates config.json."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    for name, changes in edits.items():
        path = Path(folder, f"{name}.json")
        path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))
    return str(folder)


def reference_model(name):
    config = transformers.AutoConfig.from_pretrained(name)
    takes_images = hasattr(config, "vision_config")
    loader = transformers.AutoModelForImageTextToText if takes_images else _language_model(config.model_type)
    # Its grouped product takes only some widths.
    eager = (
        {"experts_implementation": "eager"}
        if hasattr(transformers.PreTrainedModel, "set_experts_implementation")
        else {}
    )
    model = loader.from_pretrained(name, dtype=torch.float32, attn_implementation="eager", **eager)
    for module in model.modules():
        if type(module).__name__ == "GptOssExperts":  # transformers 5.17 does not read the config's limit
            module.limit = getattr(model.config, "swiglu_limit", module.limit)
    return model


def load_network(folder, backend):
    files = ModelFiles(folder)
    checkpoint = Checkpoint(files)
    config = parse_config(files.config)
    config.tidy(checkpoint)
    decoder = Decoder(config, checkpoint, backend)
    checkpoint.finish()
    return decoder


def load_runner(folder, backend, slots=1024):
    return PagedRunner(load_network(folder, backend), backend, slots)


def start_sequence(runner, sequence=0, slots=256, prefix=()):
    runner.open(sequence, prefix)
    runner.reserve(sequence, slots)
    return sequence


def prompt_logits(model):
    """[tokens, vocabulary] after each of SOME_TOKENS, on torch in float32."""
    runner = load_runner(str(model), TorchBackend(torch.float32))
    return runner.run([Segment(start_sequence(runner), SOME_TOKENS, outputs=len(SOME_TOKENS))]).logits.numpy()


def logits_of(module):
    """The same, from one of transformers' models."""
    with torch.no_grad():
        return module.eval()(torch.tensor([SOME_TOKENS])).logits[0].numpy()


def served_tokens(cluster, model, drafter=None, **flags):
    client = cluster.client(cluster.target(str(model), private=True, **flags), drafter)
    return client.complete("Hi", seed=1, max_tokens=12, ignore_eos=True).token_ids
