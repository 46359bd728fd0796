"""The Prometheus metrics of a target or draft service."""

from collections.abc import Callable, Mapping, Sequence

from prometheus_client import CollectorRegistry, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from draftwire.info import Load
from draftwire.process.telemetry.instruments import Counter, Histogram

SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160)

Reading = float | Mapping[tuple[str, ...], float] | None  # by the labels' values, if there are labels; None if unknown


class Metrics(Collector):
    """A registry of its own, in which every name has vLLM's form with our prefix, and vLLM's `model_name` label."""

    def __init__(self) -> None:
        self.model_name: Callable[[], str] = lambda: ""
        self._families: list[Callable[[str], Metric]] = []
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def collect(self) -> list[Metric]:
        model_name = self.model_name()
        return [family(model_name) for family in self._families]

    def counter(self, name: str, help: str, *labels: str) -> Counter:
        counter = Counter()

        def read() -> Reading:
            return {values: each.value for values, each in counter.by_labels.items()} if labels else counter.value

        self.total(name, help, read, *labels)
        return counter

    def total(self, name: str, help: str, read: Callable[[], Reading], *labels: str) -> None:
        """A counter whose value is kept elsewhere."""
        self._add(CounterMetricFamily, name, help, read, labels)

    def gauge(self, name: str, help: str, read: Callable[[], Reading], *labels: str) -> None:
        self._add(GaugeMetricFamily, name, help, read, labels)

    def histogram(self, name: str, help: str, bounds: Sequence[float]) -> Histogram:
        histogram = Histogram(bounds)

        def family(model_name: str) -> Metric:
            metric = HistogramMetricFamily(f"draftwire:{name}", help, labels=["model_name"])
            metric.add_metric([model_name], histogram.buckets(), histogram.sum)
            return metric

        self._families.append(family)
        return histogram

    def seconds(self, name: str, help: str) -> Histogram:
        return self.histogram(f"{name}_seconds", help, SECONDS)

    def cache_gauge(self, load: Callable[[], Load]) -> None:
        def usage() -> float:
            now = load()
            return 1 - now.free_cache_tokens / now.cache_tokens if now.cache_tokens else 0

        self.gauge("kv_cache_usage_perc", "The share of the KV cache that open sequences hold, from 0 to 1.", usage)

    def _add(
        self,
        kind: type[CounterMetricFamily | GaugeMetricFamily],
        name: str,
        help: str,
        read: Callable[[], Reading],
        labels: Sequence[str],
    ) -> None:
        def family(model_name: str) -> Metric:
            metric, reading = kind(f"draftwire:{name}", help, labels=["model_name", *labels]), read()
            if isinstance(reading, Mapping):
                for values, value in reading.items():
                    metric.add_metric([model_name, *values], value)
            elif reading is not None:
                metric.add_metric([model_name], reading)
            return metric

        self._families.append(family)


class ServiceMetrics(Metrics):
    def __init__(self, load: Callable[[], Load]) -> None:
        super().__init__()
        self.gauge("num_open_sequences", "Open sequences.", lambda: load().open_sequences)
        self.gauge("num_waiting_sequences", "Sequences waiting for cache memory.", lambda: load().waiting_sequences)
        self.gauge("num_preemptions", "Times that a sequence lost its cache to another.", lambda: load().preemptions)
        self.cache_gauge(load)
        self._round_time = self.seconds("round_time", "From a round's arrival to its reply.")
        self._nodes = self.counter("tree_nodes", "Nodes proposed or verified.")

    def record_rounds(self, sequences: int, milliseconds: float, nodes: int) -> None:
        self._round_time.observe(milliseconds / 1e3, sequences)
        self._nodes.value += nodes
