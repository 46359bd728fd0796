"""A LoRA adapter as PEFT saves it, which is merged into each weight as that is read."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import torch

from draftwire.engine.weights.formats.lora_experts import Pair, Stacking, identify_stacks
from draftwire.engine.weights.names import EMBEDDING, GRANITE_EXPERTS, HEAD, OTHER_PARTS, TOWER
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
    "trainable_token_indices",
    "use_bdlora",
    "use_qalora",
)
_FACTOR = re.compile(r"(.*)\.lora_(A\.weight|B\.weight|B\.bias|embedding_A|embedding_B|magnitude_vector)(?:\.weight)?")
_SPELLINGS = {
    "language_model.": "",  # in a model that also takes images
    ".base_layer.": ".",
    **GRANITE_EXPERTS,
    ".block_sparse_moe.": ".mlp.",  # this and the rest are Mixtral's
    ".w1.": ".gate_proj.",
    ".w2.": ".down_proj.",
    ".w3.": ".up_proj.",
}
_REMEDY = "merge it with PEFT's merge_and_unload(), and serve the folder that is saved from that"
_BATCH_ITEMS = 1 << 20  # weights merged at a time


class Adapter:
    def __init__(self, repository: Repository) -> None:
        self.name = repository.name
        if not repository.fetch([ADAPTER_CONFIG]):
            raise repository.lacks(f"{ADAPTER_CONFIG}, so it is not a PEFT adapter")
        self.folder = repository.folder
        self.config = config = Settings.read(self.folder / ADAPTER_CONFIG)
        if config.get("peft_type", str, "LORA").upper() != "LORA":
            raise config.error("peft_type", f"is '{config.get('peft_type', str)}', and not LORA: {_REMEDY}")
        if option := next(filter(config.values.get, _NOT_MERGED), None):
            raise config.error(option, f"is set, which Draftwire does not apply: {_REMEDY}")
        if config.values.get("init_lora_weights", True) not in _KEEP_THE_BASE:
            raise config.error("init_lora_weights", f"says that training changed the base model as well: {_REMEDY}")
        chosen = next(filter(repository.has, _WEIGHT_FILES), None)
        if not chosen:
            raise repository.lacks(f"{_WEIGHT_FILES[0]}, the weights that go with its {ADAPTER_CONFIG}")
        self._factors: dict[str, dict[str, StoredTensor]] = {}  # by module
        self._replacements: dict[str, StoredTensor] = {}  # tensors that were trained or saved whole
        self._frozen: set[str] = set()  # those of them that were only saved, as an embedding is that has grown
        self.changes_tower = False
        for stored, tensor in tensors_in(*repository.fetch([chosen])).items():
            name = stored.removeprefix("base_model.model.")
            if re.match(OTHER_PARTS, name):
                # An adapter that never saw an image still has zeros there, as it began.
                if re.match(TOWER, name) and not self.changes_tower and "lora_A" not in name:
                    self.changes_tower = bool(tensor.read().any())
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
        base, replacements = _Base(tensors, model, self.name), dict(self._replacements)
        base.stacking.unstack(replacements)
        changed = {*replacements, *(_unwrapped(f"{module}.weight") for module in self._factors)}
        for name, twin in ((HEAD, EMBEDDING), (EMBEDDING, HEAD)):
            if changed & {name, twin}:
                base.untie(name, twin)
            if twin in self._frozen and name in base and twin in base and base[name] is base[twin]:
                replacements.setdefault(name, replacements[twin])
        for name, tensor in replacements.items():
            base.replace(name, tensor)

        stacked = defaultdict(list)
        for module, factors in self._factors.items():
            pair = self._pair(module)
            owner = module.replace(".base_layer", "")  # the pair of a second stack wraps that of the first
            if owner.endswith(".experts"):
                stacked[owner].append(pair)
                continue
            scale = self._scale(self._target(module), rank=pair[0].shape[1])
            base.merge(f"{module}.weight", pair, scale, factors.get("magnitude_vector"))
            if change := factors.get("B.bias"):
                base.shift(f"{module}.bias", change, scale)
        for module, pairs in stacked.items():
            self._merge_experts(base, module, pairs)

    def _merge_experts(self, base: "_Base", module: str, pairs: list[Pair]) -> None:
        first = f"{module}.0.down_proj.weight"
        readings, count = identify_stacks(pairs, *base[first].shape), 1
        while f"{module}.{count}.down_proj.weight" in base:
            count += 1
        base.require(bool(readings) and all(a.shape[0] % count == 0 for _, a in pairs), first)
        version = [int(number) for number in re.findall(r"\d{1,9}", self.config.get("peft_version", str, ""))]
        if len(readings) > 1 and version < [0, 19, 1]:
            raise self.config.error(
                "peft_version", f"is too old to tell the inputs of {module} from its outputs: {_REMEDY}"
            )
        transposed, stacks = readings[0]
        for stack, pair in zip(stacks, pairs, strict=True):
            scale = self._scale(f"{module}.{stack}", rank=pair[0].shape[1] // count)
            for ending, own in base.stacking.share_out(pair, stack, count, transposed):
                base.merge(f"{module}.{ending}", own, scale)

    def _target(self, module: str) -> str:
        """What `alpha_pattern` is matched against: the module, or its weight if `target_parameters` names that."""
        weight = f"{module}.weight"
        named = any(f".{weight}".endswith(f".{each}") for each in self.config.get("target_parameters", list, []))
        return weight if named else module

    def _pair(self, module: str) -> Pair:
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


class _Base:
    """The base model's tensors, by the names that an adapter has for them."""

    def __init__(self, tensors: Tensors, model: str, adapter: str) -> None:
        self.stacking = Stacking(gpt_oss=any(name.endswith(".experts.gate_up_proj_bias") for name in tensors))
        self.stacking.unstack(tensors)
        self._tensors, self._model, self._adapter = tensors, model, adapter
        self._names = {_unwrapped(name): name for name in tensors}

    def __contains__(self, name: str) -> bool:
        return _unwrapped(name) in self._names

    def __getitem__(self, name: str) -> Stored:
        if name not in self:
            raise ConfigError(f"the adapter {self._adapter} is for another model: {self._model} lacks its {name}")
        return self._tensors[self._names[_unwrapped(name)]]

    def untie(self, name: str, twin: str) -> None:
        if name not in self and twin in self:
            self._names[name], self._tensors[name] = name, self[twin]

    def replace(self, name: str, tensor: StoredTensor) -> None:
        self.require(tensor.shape[1:] == self[name].shape[1:], name)
        self._put(name, tensor.shape, partial(_as_type_of, self[name], tensor))

    def merge(self, name: str, pair: Pair, scale: float, lengths: StoredTensor | None = None) -> None:
        shape, (left, right) = self[name].shape, pair
        self.require((left.shape[0], right.shape[1]) == shape and (not lengths or lengths.shape == shape[:1]), name)
        self._put(name, shape, partial(_merged, self[name], left, right, scale, lengths))

    def shift(self, name: str, change: StoredTensor, scale: float) -> None:
        self.require(change.shape == self[name].shape, name)
        self._put(name, change.shape, partial(_shifted, self[name], change, scale))

    def require(self, fits: bool, name: str) -> None:
        if not fits:
            raise ConfigError(
                f"the adapter {self._adapter} is for another model: "
                f"it does not fit the {list(self[name].shape)} of {name} in {self._model}"
            )

    def _put(self, name: str, shape: tuple[int, ...], read: Callable[[], torch.Tensor]) -> None:
        self._tensors[self._names[_unwrapped(name)]] = StoredTensor(shape, read)


def _unwrapped(name: str) -> str:
    """One spelling for a tensor, whose name differs between a model's files, its memory, and PEFT's wrappers."""
    for spelling, common in _SPELLINGS.items():
        name = name.replace(spelling, common)
    return name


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
