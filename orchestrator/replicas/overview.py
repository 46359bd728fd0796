"""The replicas as an operator sees them."""

from collections.abc import Iterable, Sequence
from dataclasses import astuple, replace
from typing import Any

from draftwire.generation import Acceptance, ReplicaInfo, ReplicaState, ServerInfo
from draftwire.info import ModelInfo
from orchestrator.replicas.identities import ServedModel
from orchestrator.replicas.pool import Replica
from orchestrator.replicas.services import Services


def describe_targets(services: Services, model: ServedModel | None) -> tuple[ReplicaInfo, ...]:
    """All but those of other models. One that has never answered could be any model's."""
    replicas = services.targets.replicas.values()
    if not model:
        return _describe(replicas, ())
    own = [each for each in replicas if not each.info or model.name in services.identities.names_of(each.info)]
    return _describe(own, services.targets_for(model))


def describe_drafters(services: Services, model: ServedModel | None) -> tuple[ReplicaInfo, ...]:
    """Likewise."""
    replicas = services.drafters.replicas.values()
    if not model:
        return _describe(replicas, ())

    def is_anothers(replica: Replica[Any]) -> bool:
        names = {each.name for each in services.models_for(replica)}
        return bool(names) and model.name not in names

    return _describe([each for each in replicas if not is_anothers(each)], services.drafters_for(model))


def want_of_drafter(services: Services, model: ServedModel | None) -> str:
    """Why there is none to ask, if there is none and the target needs one."""
    if model and (model.target.fused_head or services.drafters_for(model)):
        return ""
    if not services.drafters.names:
        return "no drafter is configured"
    if services.drafters.usable():
        return "none of the available drafters is for this model"
    return f"no drafter is available ({services.drafters.problems()})"


def combined(models: Sequence[ServerInfo]) -> ServerInfo:
    """The whole server's, from each model's."""
    if len(models) == 1:
        return replace(models[0], models=tuple(each for each in models if each.names))
    return ServerInfo(
        model=ModelInfo(),
        has_chat_template=all(each.has_chat_template for each in models),
        targets=_once_each(replica for each in models for replica in each.targets),
        drafters=_once_each(replica for each in models for replica in each.drafters),
        running=sum(each.running for each in models),
        waiting=sum(each.waiting for each in models),
        acceptance=Acceptance(*map(sum, zip(*(astuple(each.acceptance) for each in models), strict=True))),
        generated_tokens=sum(each.generated_tokens for each in models),
        target_failovers=sum(each.target_failovers for each in models),
        draft_failovers=sum(each.draft_failovers for each in models),
        models=tuple(models),
    )


def _once_each(replicas: Iterable[ReplicaInfo]) -> tuple[ReplicaInfo, ...]:
    by_address: dict[str, ReplicaInfo] = {}
    for replica in replicas:
        if replica.address not in by_address or replica.state == "serving":
            by_address[replica.address] = replica
    return tuple(by_address.values())


def _describe(replicas: Iterable[Replica[Any]], in_use: Sequence[Replica[Any]]) -> tuple[ReplicaInfo, ...]:
    return tuple(replace(each.describe(), state=_state(each, each in in_use)) for each in replicas)


def _state(replica: Replica[Any], gets_new_streams: bool) -> ReplicaState:
    if replica.problem:
        return "refused" if replica.refused else "unavailable"
    return "serving" if gets_new_streams else "draining"
