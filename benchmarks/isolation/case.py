"""A case, and the servers on loopback that it is aimed at."""

from collections.abc import Callable
from dataclasses import dataclass

import httpx

from benchmarks.isolation.bystander import SECONDS, Bystander

_HTTP = httpx.Client(headers={"connection": "close"}, timeout=5 * SECONDS, trust_env=False)


@dataclass(frozen=True)
class Case:
    name: str
    run: Callable[[], str]  # gives the outcome, such as a status
    expected: str


@dataclass(frozen=True)
class Servers:
    model: str
    special_token: int
    target: str
    drafter: str
    metrics: str
    grpc: str
    http: str
    bystander: Bystander

    def post(self, route: str, content: bytes) -> str:
        """On a new connection."""
        return str(_HTTP.post(f"http://{self.http}{route}", content=content).status_code)
