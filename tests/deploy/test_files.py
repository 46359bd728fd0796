"""The compose files, the Kubernetes manifests and the orchestrator's dependency group."""

import re
import shutil
import subprocess
import sys
import tomllib
from functools import cache
from importlib import metadata

import kubernetes_validate
import pytest
import typer
import yaml

from draft_service.cli import app as draft_app
from orchestrator.cli.main import app as orchestrator_app
from target_service.cli import app as target_app
from target_service.options import TargetOptions
from tests.deploy.compose import ROOT, compose_config

APPS = {"draftwire": orchestrator_app, "draftwire-target": target_app, "draftwire-draft": draft_app}
EXECUTABLES = {"orchestrator": "draftwire", "target": "draftwire-target", "draft": "draftwire-draft"}
OVERRIDES = sorted(path.name.split(".")[1] for path in (ROOT / "deploy").glob("compose.*.yaml"))
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


@cache
def variables_of(executable, subcommand):
    return {parameter.envvar for parameter in typer.main.get_command(APPS[executable]).commands[subcommand].params}


def assert_variables_are_flags(variables, *commands):
    """A misspelt variable would be ignored in silence."""
    known = set().union(*(variables_of(*command) for command in commands))
    assert {name for name in variables if name.startswith("DRAFTWIRE_")} <= known


@pytest.mark.parametrize("overrides", [[], *([name] for name in OVERRIDES), ["nvidia", "tls"]], ids=" ".join)
def test_compose_accepts_every_file(overrides):
    services = compose_config(*overrides, NEURON_IMAGE="neuron", DRAFTWIRE_API_KEY="key")["services"]
    stages = re.findall(r"^FROM .* AS (\S+)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    builders = [service for service in services.values() if "build" in service]
    assert all(service["build"]["target"] in stages for service in builders)
    # Two builds of one name race each other.
    assert sorted(service["image"] for service in builders) == sorted({services[name]["image"] for name in EXECUTABLES})
    for name, executable in EXECUTABLES.items():
        assert_variables_are_flags(services[name]["environment"], ("draftwire", "up"), (executable, "serve"))


def test_the_services_share_an_image_which_has_cuda_only_for_nvidia():
    cpu, cuda = compose_config()["services"], compose_config("nvidia", TORCH_INDEX_URL="mirror")["services"]
    assert cpu["target"]["image"] == cpu["draft"]["image"] != cuda["target"]["image"] == cuda["draft"]["image"]
    assert not cpu["target"]["build"].get("args")
    assert cuda["target"]["build"]["args"] == {"TORCH_BUILD": "cuda", "TORCH_INDEX_URL": "mirror"}


def test_only_the_orchestrator_is_published_and_only_on_loopback():
    services = compose_config()["services"]
    published = [(name, port["host_ip"]) for name, service in services.items() for port in service.get("ports", [])]
    assert published == [("orchestrator", "127.0.0.1")] * 2


def test_the_monitors_are_on_loopback_find_their_files_and_get_the_key_as_a_secret():
    config = compose_config("monitoring", DRAFTWIRE_API_KEY="sesame", PUBLISH_HOST="0.0.0.0")
    services = config["services"]
    for service in (services["prometheus"], services["grafana"]):
        assert [port["host_ip"] for port in service["ports"]] == ["127.0.0.1"]
        assert all((ROOT / mount["source"]).is_file() for mount in service["volumes"] if mount["type"] == "bind")
        assert "sesame" not in str(service)
    assert config["secrets"][services["prometheus"]["secrets"][0]["source"]]["environment"] == "DRAFTWIRE_API_KEY"
    config = compose_config("monitoring", DRAFTWIRE_API_KEY="open sesame", PROMETHEUS_API_KEY="sesame")
    (secret,) = config["services"]["prometheus"]["secrets"]
    assert config["secrets"][secret["source"]]["environment"] == "PROMETHEUS_API_KEY"
    for job in yaml.safe_load((ROOT / "deploy/monitoring/prometheus.yaml").read_text())["scrape_configs"]:
        (discovery,) = job["dns_sd_configs"]
        settings = services[discovery["names"][0]]["environment"]
        assert (
            settings.get("DRAFTWIRE_METRICS_LISTEN", settings.get("DRAFTWIRE_HTTP")) == f"0.0.0.0:{discovery['port']}"
        )


def test_the_hub_token_is_a_secret_and_may_be_absent():
    for variables, source in (({}, "file"), ({"HF_TOKEN": "hf_secret"}, "environment")):
        config = compose_config(**variables)
        for service in (config["services"]["target"], config["services"]["draft"]):
            (secret,) = service["secrets"]
            assert source in config["secrets"][secret["source"]]
            assert service["environment"]["HF_TOKEN_PATH"].endswith(secret["target"])
            assert "hf_secret" not in str(service)
    assert (ROOT / compose_config()["secrets"]["hf_token"]["file"]).read_text() == ""


def test_the_folder_of_models_is_where_a_relative_path_leads_and_is_read_only(tmp_path):
    assert (ROOT / "models").is_dir()
    for variables, folder in (({}, ROOT / "models"), ({"MODELS_DIR": str(tmp_path)}, tmp_path)):
        for service in compose_config(**variables)["services"].values():
            (mount,) = (each for each in service["volumes"] if each["type"] == "bind")
            assert (mount["source"], mount["target"]) == (str(folder), f"{service['working_dir']}/models")
            assert mount["read_only"]


@pytest.mark.parametrize("components", [[], ["nvidia", "tls"]], ids=" ".join)
def test_the_manifests_fit_the_schema_and_each_other(tmp_path, components):
    if not shutil.which("kubectl"):
        pytest.skip("kubectl is not installed")
    shutil.copytree(ROOT / "deploy/kubernetes", tmp_path, dirs_exist_ok=True)
    (tmp_path / "kustomization.yaml").write_text(yaml.dump({"resources": ["base"], "components": components}))
    built = subprocess.run(["kubectl", "kustomize", tmp_path], capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    objects = {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(built.stdout)}
    for each in objects.values():
        kubernetes_validate.validate(each, "1.33", strict=True)

    settings = {}
    for name in ("orchestrator", "target", "draft"):
        pod = objects["Deployment", name]["spec"]["template"]["spec"]
        (container,) = pod["containers"]
        settings[name] = objects["ConfigMap", container["envFrom"][0]["configMapRef"]["name"]]["data"]
        settings[name] |= {variable["name"]: variable.get("value") for variable in container["env"]}
        assert_variables_are_flags(settings[name], container["command"])
        ports = {container[f"{kind}Probe"]["grpc"]["port"] for kind in ("startup", "liveness", "readiness")}
        assert {f"0.0.0.0:{port}" for port in ports} == {settings[name]["DRAFTWIRE_HEALTH_LISTEN"]}
        mounts = {mount["name"] for mount in container.get("volumeMounts", [])}
        assert mounts == {volume["name"] for volume in pod.get("volumes", [])}
        assert ("tls" in mounts) == ("DRAFTWIRE_SSL_CERTFILE" in settings[name]) == ("tls" in components)
    target = objects["Deployment", "target"]["spec"]
    assert target["template"]["spec"]["terminationGracePeriodSeconds"] > TargetOptions().server.drain_seconds + 5
    if "nvidia" in components:
        assert target["template"]["spec"]["containers"][0]["image"] == "draftwire-service-cuda"
        assert settings["target"]["LD_LIBRARY_PATH"] == "/usr/local/nvidia/lib64"
        assert target["strategy"]["rollingUpdate"] == {"maxSurge": 0, "maxUnavailable": 1}
    for name in ("target", "draft"):
        assert objects["Service", name]["spec"]["clusterIP"] == "None"
        listening = settings[name]["DRAFTWIRE_LISTEN"]
        assert settings["orchestrator"][f"DRAFTWIRE_{name.upper()}"] == listening.replace("0.0.0.0", name)


def test_the_orchestrators_group_is_the_start_of_the_dependencies():
    group, dependencies = PROJECT["dependency-groups"]["orchestrator"], PROJECT["project"]["dependencies"]
    assert group == dependencies[: len(group)]
    assert not any(requirement.startswith("torch") for requirement in group)


def test_the_orchestrator_imports_nothing_outside_its_group():
    def names(requirements):
        return {re.split(r"[^\w-]", requirement)[0] for requirement in requirements}

    outside = names(PROJECT["project"]["dependencies"]) - names(PROJECT["dependency-groups"]["orchestrator"])
    owners = metadata.packages_distributions().items()
    absent = [module for module, packages in owners if outside & {name.replace("_", "-") for name in packages}]
    assert "torch" in absent
    modules = "orchestrator.cli.main, orchestrator.server, orchestrator.api.http_server, draftwire.probe"
    modules += ", orchestrator.cli.batch, orchestrator.cli.line_editor, draftwire.process.telemetry.otlp"
    script = f"import sys; sys.modules.update(dict.fromkeys({absent})); import {modules}"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
