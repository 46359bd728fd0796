"""The dashboard's and the alerts' queries, on a real Prometheus that scrapes the three programs."""

import json
import math
import re
import shutil
import subprocess
from contextlib import contextmanager, suppress

import httpx
import pytest
import yaml

from draftwire.client import Client
from draftwire.errors import InvalidRequestError, UnavailableError
from tests.deploy.compose import ROOT
from tests.support.cluster import ANY_PORT, eventually
from tests.support.ports import free_address

FILES = ROOT / "deploy/monitoring"
DASHBOARD = json.loads((FILES / "dashboard.json").read_text())
ALERTS = yaml.safe_load((FILES / "alerts.yaml").read_text())
KEY = "sesame"
# What vLLM's own dashboard reads.
VLLM_SERIES = """
    e2e_request_latency_seconds_bucket inter_token_latency_seconds_bucket time_to_first_token_seconds_bucket
    prompt_tokens_total generation_tokens_total num_requests_running num_requests_waiting kv_cache_usage_perc
    request_prompt_tokens_bucket request_generation_tokens_bucket request_success_total request_queue_time_seconds_sum
    request_prefill_time_seconds_sum request_decode_time_seconds_sum request_max_num_generation_tokens_sum
    request_time_per_output_token_seconds_bucket
"""


@contextmanager
def prometheus(folder, addresses):
    """With the shipped settings, but on loopback, in a hurry, and with alerts that fire at once."""
    config = yaml.safe_load((FILES / "prometheus.yaml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "500ms"}
    for job in config["scrape_configs"]:
        (name,) = job.pop("dns_sd_configs")[0]["names"]
        job["static_configs"] = [{"targets": [addresses[name]]}]
    config["scrape_configs"][0]["authorization"]["credentials_file"] = "key"
    (folder / "key").write_text(KEY)
    (folder / "prometheus.yml").write_text(yaml.dump(config))
    (folder / "alerts.yaml").write_text(re.sub(r"for: \w+", "for: 0s", (FILES / "alerts.yaml").read_text()))
    address = free_address()
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(["prometheus", f"--web.listen-address={address}"], cwd=folder, stderr=log) as process,
        httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=60) as http,
    ):

        def is_ready():
            assert process.poll() is None, (folder / "log").read_text()
            with suppress(httpx.TransportError):
                return http.get("/-/ready").is_success

        def query(expression):
            reply = http.get("/api/v1/query", params={"query": expression}).json()
            assert reply["status"] == "success", (expression, reply)
            return [each for each in reply["data"]["result"] if not math.isnan(float(each["value"][1]))]

        try:
            eventually(is_ready, 120)
            yield query
        finally:
            process.kill()


@pytest.mark.skipif(not shutil.which("prometheus"), reason="Prometheus is not installed")
def test_every_query_has_data_and_the_loss_of_the_target_raises_its_alerts(cluster, tmp_path):
    addresses = {"target": free_address(), "draft": free_address()}
    target = cluster.target(private=True, metrics_listen=addresses["target"])
    drafter = cluster.drafter(private=True, metrics_listen=addresses["draft"])
    server = cluster.orchestrator(target, drafter, http=ANY_PORT, api_key=KEY, served_model_name="tiny")
    client = Client(server.address, api_key=KEY)
    panels = [
        each["expr"].replace("$model_name", "tiny").replace("$__rate_interval", "10m")
        for panel in DASHBOARD["panels"]
        for each in panel.get("targets", ())
    ]
    alerts = [rule["expr"] for rule in ALERTS["groups"][0]["rules"]]
    selectors = [each for alert in alerts for each in re.findall(r"\b(?:draftwire:\w+|up\b)(?:\{.*?\})?", alert)]
    vllms = [f'draftwire:{name}{{model_name="tiny"}}' for name in VLLM_SERIES.split()]
    variable = re.fullmatch(r"label_values\((.*), (.*)\)", DASHBOARD["templating"]["list"][1]["query"])
    empty = [*panels, *selectors, *vllms, f'{variable[1]}{{{variable[2]}="tiny"}}']

    with prometheus(tmp_path, addresses | {"orchestrator": server.url.removeprefix("http://")}) as query:

        def firing():
            return {each["metric"]["alertname"] for each in query('ALERTS{alertstate="firing"}')}

        eventually(lambda: len(query("up == 1")) == 3, 120)  # a rate needs a sample from before the requests
        for length in (None, 3):
            client.complete("Hello", max_tokens=16, ignore_eos=True, num_speculative_tokens=length)
        with pytest.raises(InvalidRequestError):
            client.complete("Hello", max_tokens=-5)

        def all_have_data():
            if client.info().speedup is None:
                client.complete("Hello", max_tokens=16, ignore_eos=True)
            while empty and query(empty[-1]):
                empty.pop()
            return not empty

        with suppress(AssertionError):
            eventually(all_have_data, 60)
        assert not empty[-1:]
        assert query('draftwire:num_open_sequences{job="draftwire-target", model_name!=""}')

        outage = {"DraftwireNoTarget", "DraftwireReplicaOutOfUse", "DraftwireRequestsFailing"}
        eventually(lambda: not firing() & {*outage, "DraftwireNoOrchestrator"}, 60)
        target.stop()
        eventually(lambda: client.info().targets[0].problem, 60)
        with pytest.raises(UnavailableError):
            client.complete("Hello")
        eventually(lambda: firing() >= outage, 60)
        for alert in alerts:
            query(alert)
