"""A LoRA adapter as PEFT saves it, which is merged into each weight as that is read."""

import math
import re
from functools import partial

import torch

from draftwire.engine.weights.names import EMBEDDING, HEAD, OTHER_PARTS
from draftwire.engine.weights.quantized import dense
from draftwire.engine.weights.repository import Repository
from draftwire.engine.weights.settings import Settings
from draftwire.engine.weights.stored import Stored, StoredTensor, Tensors, tensors_in
from draftwire.errors import ConfigError

ADAPTER_CONFIG = "adapter_config.json"

_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # other ways to start an adapter change its base too
_NOT_MERGED = (
    "alora_invocation_tokens",
    "arrow_config",
    "fan_in_fan_out",
    "kasa_config",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_qalora",
)
_FACTOR = re.compile(r"(.*)\.lora_(A\.weight|B\.weight|B\.bias|embedding_A|embedding_B|magnitude_vector)(?:\.weight)?")
_BATCH_ITEMS = 1 << 20  # weights merged at a time


class Adapter:
    def __init__(self, repository: Repository) -> None:
        self.name = repository.name
        if not repository.fetch([ADAPTER_CONFIG]):
            raise repository.lacks(f"{ADAPTER_CONFIG}, so it is not a PEFT adapter")
        self.folder = repository.folder
        self.config = config = Settings.read(self.folder / ADAPTER_CONFIG)
        remedy = "merge it with PEFT's merge_and_unload(), and serve the folder that is saved from that"
        if config.get("peft_type", str, "LORA").upper() != "LORA":
            raise config.error("peft_type", f"is '{config.get('peft_type', str)}', and not LORA: {remedy}")
        if option := next(filter(config.values.get, _NOT_MERGED), None):
            raise config.error(option, f"is set, which Draftwire does not apply: {remedy}")
        if config.values.get("init_lora_weights", True) not in _KEEP_THE_BASE:
            raise config.error("init_lora_weights", f"says that training changed the base model as well: {remedy}")
        chosen = next(filter(repository.has, _WEIGHT_FILES), None)
        if not chosen:
            raise repository.lacks(f"{_WEIGHT_FILES[0]}, the weights that go with its {ADAPTER_CONFIG}")
        self._factors: dict[str, dict[str, StoredTensor]] = {}  # by module
        self._replacements: dict[str, StoredTensor] = {}  # tensors that were trained or saved whole
        self._frozen: set[str] = set()  # those of them that were only saved, as an embedding is that has grown
        for stored, tensor in tensors_in(*repository.fetch([chosen])).items():
            name = stored.removeprefix("base_model.model.").replace(".base_layer.", ".")
            if re.match(OTHER_PARTS, name):
                continue
            if factor := _FACTOR.fullmatch(name):
                self._factors.setdefault(factor[1], {})[factor[2]] = tensor
            else:
                self._replacements[_unwrapped(name)] = tensor
                self._frozen |= {_unwrapped(name)} if ".base_layer." in stored else set()

    def adjusted(self, config: Settings) -> Settings:
        """The base model's config, with the vocabulary that the adapter has grown."""
        embedding = self._replacements.get(EMBEDDING)
        if not embedding:
            return config
        grown = {"vocab_size": embedding.shape[0]}
        return config.updated(
            {"text_config": config.get("text_config", dict) | grown} if "text_config" in config else grown
        )

    def merge_into(self, tensors: Tensors, model: str) -> None:
        names = {_unwrapped(name): name for name in tensors}
        replacements = dict(self._replacements)
        changed = {*replacements, *(_unwrapped(f"{module}.weight") for module in self._factors)}
        for name, twin in ((HEAD, EMBEDDING), (EMBEDDING, HEAD)):
            if changed & {name, twin} and name not in names and twin in names:  # a change to one unties the two
                names[name], tensors[name] = name, tensors[names[twin]]
            if twin in self._frozen and tensors.get(names.get(name, "")) is tensors.get(names.get(twin, "")):
                replacements.setdefault(name, replacements[twin])

        def stored_name(name: str) -> str:
            if _unwrapped(name) not in names:
                raise ConfigError(f"the adapter {self.name} is for another model: {model} lacks its {name}")
            return names[_unwrapped(name)]

        for name, tensor in replacements.items():
            base = tensors[stored_name(name)]
            self._require(tensor.shape[1:] == base.shape[1:], name, base, model)
            tensors[stored_name(name)] = StoredTensor(tensor.shape, partial(_as_type_of, base, tensor))
        for module, factors in self._factors.items():
            name = stored_name(f"{module}.weight")
            base, (left, right) = tensors[name], self._pair(module)
            self._require((left.shape[0], right.shape[1]) == base.shape, name, base, model)
            scale, lengths = self._scale(module, left.shape[1]), factors.get("magnitude_vector")
            self._require(not lengths or lengths.shape == base.shape[:1], name, base, model)
            tensors[name] = StoredTensor(base.shape, partial(_merged, base, left, right, scale, lengths))
            if change := factors.get("B.bias"):
                name = stored_name(f"{module}.bias")
                self._require(change.shape == tensors[name].shape, name, tensors[name], model)
                tensors[name] = StoredTensor(change.shape, partial(_shifted, tensors[name], change, scale))

    def _pair(self, module: str) -> tuple[StoredTensor, StoredTensor]:
        """[outputs, rank] and [rank, inputs]."""
        factors = self._factors[module]
        of_embedding = "embedding_A" in factors
        a, b = map(factors.get, ("embedding_A", "embedding_B") if of_embedding else ("A.weight", "B.weight"))
        if not (a and b and len(a.shape) == len(b.shape) == 2 and a.shape[0] == b.shape[1] > 0):
            raise ConfigError(f"the adapter {self.name} lacks a lora_A and a lora_B of one rank for {module}")
        return (a.viewed(torch.t), b.viewed(torch.t)) if of_embedding else (b, a)

    def _scale(self, module: str, rank: int) -> float:
        alphas = self.config.section("alpha_pattern")
        try:
            own = next((key for key in alphas.values if re.fullmatch(rf"(.*\.)?({key})", module)), None)
        except re.error as error:
            raise self.config.error("alpha_pattern", f"has a key that is not a regular expression: {error}") from None
        alpha = alphas.get(own, float) if own else self.config.get("lora_alpha", float, 8.0)
        return alpha / (math.sqrt(rank) if self.config.get("use_rslora", bool, False) else rank)

    def _require(self, fits: bool, name: str, base: Stored, model: str) -> None:
        if not fits:
            shape = list(base.shape)
            raise ConfigError(
                f"the adapter {self.name} is for another model: it does not fit the {shape} of {name} in {model}"
            )


def _unwrapped(name: str) -> str:
    """In a model that also takes images, the language model's place differs between files and memory."""
    return name.replace("language_model.", "")


def _as_type_of(base: Stored, tensor: StoredTensor) -> torch.Tensor:
    return tensor.read().to(dense(base.read()).dtype)


def _shifted(base: Stored, change: StoredTensor, scale: float) -> torch.Tensor:
    bias = dense(base.read())
    return (bias + scale * change.read().double()).to(bias.dtype)


def _merged(
    base: Stored, left: StoredTensor, right: StoredTensor, scale: float, lengths: StoredTensor | None
) -> torch.Tensor:
    """In float64, where libraries' differences round away, so that replicas agree on the weights."""
    weight, outer, inner = dense(base.read()), left.read().double(), right.read().double()
    merged, batch = torch.empty_like(weight), max(1, _BATCH_ITEMS // weight.shape[1])
    wanted = lengths.read().double()[:, None] if lengths else None
    for first in range(0, len(weight), batch):
        rows = slice(first, first + batch)
        exact = torch.addmm(weight[rows].double(), outer[rows], inner, alpha=scale)
        merged[rows] = exact if wanted is None else exact * (wanted[rows] / exact.norm(dim=1, keepdim=True))  # DoRA
    return merged
