"""The Prometheus metrics of a target or draft service."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, start_http_server

from draftwire.errors import ConfigError
from draftwire.info import Load
from draftwire.process.options import TlsOptions
from draftwire.rpc.address import Address
from draftwire.rpc.security import warn_if_exposed

SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160)


class Metrics:
    """A registry of its own, in which every name has vLLM's form with our prefix."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)

    def counter(self, name: str, help: str, *labels: str) -> Counter:
        return Counter(f"draftwire:{name}", help, labels, registry=self.registry)

    def seconds(self, name: str, help: str) -> Histogram:
        return Histogram(f"draftwire:{name}_seconds", help, buckets=SECONDS, registry=self.registry)

    def gauge(self, name: str, help: str, read: Callable[[], float]) -> None:
        Gauge(f"draftwire:{name}", help, registry=self.registry).set_function(read)

    def cache_gauge(self, load: Callable[[], Load]) -> None:
        def usage() -> float:
            now = load()
            return 1 - now.free_cache_tokens / now.cache_tokens if now.cache_tokens else 0

        self.gauge("kv_cache_usage_perc", "The share of the KV cache that open sequences hold, from 0 to 1.", usage)


class ServiceMetrics(Metrics):
    def __init__(self, load: Callable[[], Load]) -> None:
        super().__init__()
        self.gauge("num_open_sequences", "Open streams.", lambda: load().open_sequences)
        self.gauge("num_waiting_sequences", "Streams waiting for cache memory.", lambda: load().waiting_sequences)
        self.gauge("num_preemptions", "Times that a sequence lost its cache to another.", lambda: load().preemptions)
        self.cache_gauge(load)
        self._round_time = self.seconds("round_time", "From a round's arrival to its reply.")
        self._nodes = self.counter("tree_nodes", "Nodes proposed or verified.")

    def record_round(self, milliseconds: float, nodes: int) -> None:
        self._round_time.observe(milliseconds / 1e3)
        self._nodes.inc(nodes)

    @contextmanager
    def served(self, listen: str, tls: TlsOptions) -> Iterator[None]:
        address = Address.parse(listen)
        try:
            server, _ = start_http_server(
                address.port,
                address.host,
                self.registry,
                certfile=tls.ssl_certfile,
                keyfile=tls.ssl_keyfile,
                client_cafile=tls.ssl_ca_certs,
                client_auth_required=bool(tls.ssl_ca_certs),
            )
        except OSError as error:
            raise ConfigError(f"cannot listen on {address}: {error.strerror}") from None
        warn_if_exposed(address, tls)
        try:
            yield
        finally:
            server.shutdown()
            server.server_close()
