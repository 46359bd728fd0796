"""A case, and the servers on loopback that it is aimed at."""

from collections.abc import Callable
from dataclasses import dataclass

import httpx

from benchmarks.isolation.bystander import SECONDS, Bystander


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
        url = f"http://{self.http}{route}"
        return str(httpx.post(url, content=content, timeout=5 * SECONDS, trust_env=False).status_code)
