"""The replicas as an operator sees them."""

from dataclasses import replace
from typing import Any

from draftwire.generation import ReplicaInfo, ReplicaState
from orchestrator.replicas.pool import Pool, Replica
from orchestrator.replicas.services import Services


def describe_replicas(services: Services, pool: Pool[Any]) -> tuple[ReplicaInfo, ...]:
    model = services.model
    current = services.targets_for(model) if model and pool is services.targets else pool.usable()
    return tuple(replace(each.describe(), state=_state(each, each in current)) for each in pool.replicas.values())


def want_of_drafter(services: Services) -> str:
    """Why there is none to ask, if there is none."""
    if not services.drafters.names:
        return "no drafter is configured"
    return "" if services.drafters.usable() else f"no drafter is available ({services.drafters.problems()})"


def _state(replica: Replica[Any], gets_new_streams: bool) -> ReplicaState:
    if replica.problem:
        return "refused" if replica.refused else "unavailable"
    return "serving" if gets_new_streams else "draining"
