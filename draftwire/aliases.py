"""Keeps the module paths of earlier releases importable. New code has no use for this file.

To move a public name, add its new module to the old module's row.
"""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

# A released module, and the modules that hold its names now. One that still exists has only lost some.
MOVED = {
    "draft_service.agreement": "draft_service.tree.agreement",
    "draft_service.blend": "draft_service.tree.blend",
    "draft_service.calibration": "draft_service.tree.calibration",
    "draft_service.checkpoints.spec": "draft_service.checkpoints.fields",
    "draft_service.drafter": "draft_service.drafters.base.drafter",
    "draft_service.features": "draft_service.drafters.base.features",
    "draft_service.growth": "draft_service.tree.growth",
    "draft_service.head_parts": "draft_service.drafters.base.head_parts",
    "draft_service.loading": "draft_service.selection",
    "draft_service.neural": "draft_service.drafters.base.neural",
    "draft_service.outcomes": "draft_service.tree.outcomes",
    "draft_service.repeats": "draft_service.tree.repeats",
    "draftwire.address": "draftwire.rpc.address",
    "draftwire.channels": "draftwire.rpc.channels",
    "draftwire.engine.backends": "draftwire.engine.backends.selection draftwire.engine.runners.sizing",
    "draftwire.engine.checkpoint": "draftwire.engine.weights.checkpoint",
    "draftwire.engine.config": "draftwire.engine.models.config draftwire.engine.models.families",
    "draftwire.engine.decoder": "draftwire.engine.models.decoder",
    "draftwire.engine.device_sampler": "draftwire.engine.sampling.device_sampler",
    "draftwire.engine.devices": "draftwire.engine.backends.devices",
    "draftwire.engine.grammar": "draftwire.engine.sampling.grammar",
    "draftwire.engine.hub": "draftwire.engine.weights.hub",
    "draftwire.engine.kernels": "",
    "draftwire.engine.kernels._native": "draftwire.engine.backends.cpu.kernels._native",
    "draftwire.engine.layer": "draftwire.engine.models.layers.layer draftwire.engine.models.layers.loader",
    "draftwire.engine.network": "draftwire.engine.models.network",
    "draftwire.engine.neuron": "",
    "draftwire.engine.neuron.loading": "draftwire.engine.runners.neuron.compilation",
    "draftwire.engine.neuron.plan": "draftwire.engine.runners.neuron.plan",
    "draftwire.engine.neuron.sdk": "draftwire.engine.runners.neuron.sdk",
    "draftwire.engine.noise": "draftwire.engine.sampling.noise",
    "draftwire.engine.ops": "draftwire.engine.models.layers.ops draftwire.engine.models.layers.layout",
    "draftwire.engine.pages": "draftwire.engine.runners.pages draftwire.engine.models.layers.layout",
    "draftwire.engine.parallel": "",
    "draftwire.engine.parallel.follower": "draftwire.engine.runners.parallel.follower",
    "draftwire.engine.parallel.group": "draftwire.engine.runners.parallel.group",
    "draftwire.engine.parallel.leader": "draftwire.engine.runners.parallel.leader",
    "draftwire.engine.parallel.loading": "draftwire.engine.runners.parallel.launch",
    "draftwire.engine.parallel.shards": "draftwire.engine.runners.parallel.shards",
    "draftwire.engine.rope": "draftwire.engine.models.layers.rope",
    "draftwire.engine.runners.cpu": "draftwire.engine.backends.cpu.cpu_backend",
    "draftwire.engine.runners.cpu_cache": "draftwire.engine.backends.cpu.cpu_cache",
    "draftwire.engine.runners.cpu_matrix": "draftwire.engine.backends.cpu.cpu_matrix",
    "draftwire.engine.runners.cpu_memory": "draftwire.engine.backends.cpu.cpu_memory",
    "draftwire.engine.runners.cpu_program": "draftwire.engine.backends.cpu.cpu_program draftwire.engine.backends.cpu.cpu_recorder",
    "draftwire.engine.runners.neuron": "draftwire.engine.runners.neuron.neuron_runner",
    "draftwire.engine.runners.torch": "draftwire.engine.backends.torch.torch_backend draftwire.engine.backends.torch.torch_ops",
    "draftwire.engine.runners.torch_cache": "draftwire.engine.backends.torch.torch_cache",
    "draftwire.engine.runners.torch_steps": "draftwire.engine.backends.torch.torch_steps",
    "draftwire.engine.runners.transformers": "draftwire.engine.runners.transformers.cached draftwire.engine.runners.transformers.module",
    "draftwire.engine.sampler": "draftwire.engine.sampling.sampler",
    "draftwire.engine.settings": "draftwire.engine.weights.settings",
    "draftwire.engine.tensors": "draftwire.engine.state_packing",
    "draftwire.engine.tokenizer": "draftwire.engine.weights.tokenizer",
    "draftwire.engine.transfer": "draftwire.engine.backends.torch.transfer",
    "draftwire.flags": "draftwire.process.flags",
    "draftwire.model_service": "draftwire.rpc.model_service",
    "draftwire.options": "draftwire.process.options",
    "draftwire.outbox": "draftwire.rpc.outbox",
    "draftwire.program": "draftwire.process.program",
    "draftwire.progress": "draftwire.process.progress",
    "draftwire.prompt_file": "draftwire.process.prompt_file",
    "draftwire.ranks": "draftwire.process.ranks",
    "draftwire.reporting": "draftwire.process.reporting",
    "draftwire.security": "draftwire.rpc.security",
    "draftwire.service_metrics": "draftwire.process.service_metrics",
    "draftwire.serving": "draftwire.rpc.serving",
    "draftwire.suffix": "draft_service.tree.suffix_index",
    "orchestrator.api.messages": "orchestrator.api.openai.messages",
    "orchestrator.api.openai.schemas": "orchestrator.api.bodies",
    "orchestrator.api.openai.tool_calls": "orchestrator.text.parsing.parameters",
    "orchestrator.api.replies": "orchestrator.api.openai.replies",
    "orchestrator.api.schemas": "orchestrator.api.openai.schemas orchestrator.api.bodies",
    "orchestrator.api.tool_calls": "orchestrator.api.openai.tool_calls orchestrator.text.parsing.parameters",
    "orchestrator.bench.command": "orchestrator.cli.bench",
    "orchestrator.chat_template": "orchestrator.text.chat.chat_template",
    "orchestrator.cli.options": "orchestrator.bench.options orchestrator.options",
    "orchestrator.draft_connection": "orchestrator.streams.draft_connection",
    "orchestrator.draft_stream": "orchestrator.streams.draft_stream",
    "orchestrator.farewell": "draftwire.rpc.calls",
    "orchestrator.pairing": "orchestrator.replicas.pairing",
    "orchestrator.replicas": "orchestrator.replicas.pool",
    "orchestrator.routing": "orchestrator.replicas.routing",
    "orchestrator.services": "orchestrator.replicas.services",
    "orchestrator.target_stream": "orchestrator.streams.target_stream",
    "orchestrator.text": "orchestrator.text.detokenizer orchestrator.text.stops",
    "orchestrator.text.chat_template": "orchestrator.text.chat.chat_template",
    "orchestrator.text.special_tokens": "draftwire.special_tokens",
    "orchestrator.vocabulary": "orchestrator.text.vocabulary",
}


def _forward(module: ModuleType) -> None:
    def names() -> dict[str, Any]:
        homes = [vars(import_module(home)) for home in MOVED[module.__name__].split()]
        return {
            name: value
            for home in reversed(homes)
            for name, value in home.items()
            if not name.startswith("_") and not isinstance(value, ModuleType)
        }

    def look_up(name: str) -> Any:
        if name == "__all__":
            return [*names(), *(own for own in vars(module) if not own.startswith("_"))]
        if name.startswith("_") or name not in names():
            raise AttributeError(f"module '{module.__name__}' has no attribute '{name}'")
        return names()[name]

    vars(module)["__getattr__"] = look_up


class _RemainingModule(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _forward(module)


class _Finder:
    """Also the loader of the modules that are gone."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in MOVED:
            return None
        spec = PathFinder.find_spec(name, path)
        if not spec or not spec.origin:  # an upgrade may leave an empty folder behind
            return ModuleSpec(name, self, is_package=not MOVED[name])  # type: ignore[arg-type]
        spec.loader = _RemainingModule(name, spec.origin)
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        _forward(module)


def install() -> None:
    sys.meta_path.insert(0, _Finder())
