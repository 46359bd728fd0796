"""Reading one of a program's metrics."""

import urllib.request

from prometheus_client.parser import text_string_to_metric_families


def metric(url, name, **labels):
    # Not httpx, which loads every certificate authority for each call.
    with urllib.request.urlopen(f"{url}/metrics", timeout=60) as reply:
        lines = [line for line in reply.read().decode().splitlines() if line.startswith(f"draftwire:{name}{{")]
    samples = (sample for family in text_string_to_metric_families("\n".join(lines)) for sample in family.samples)
    return next(sample.value for sample in samples if labels.items() <= sample.labels.items())
