"""From .env and the shell, through Compose and `up --only`, to the flags that each program ends up with."""

import os
from functools import cache
from unittest import mock

import pytest
import typer

from draft_service.cli import app as draft_app
from draftwire.process.options import DEFAULT_DRAFT, DEFAULT_TARGET
from orchestrator.cli.main import app as orchestrator_app
from target_service.cli import app as target_app
from tests.deploy.compose import compose_config
from tests.support.commands import invoke
from tests.support.models import FIXTURES, copy_model

APPS = {"orchestrator": orchestrator_app, "target_service": target_app, "draft_service": draft_app}


class ReplacedError(Exception):
    """Stands for an exec, which never returns."""


@cache
def command_of(module, name):
    return typer.main.get_command(APPS[module]).commands[name]


def flags_of(service):
    def replace_process(executable, command, environment):
        raise ReplacedError(command, environment)

    with mock.patch.object(os, "execve", replace_process), pytest.raises(ReplacedError) as replaced:
        invoke(*service["command"][1:], **service["environment"])
    command, environment = replaced.value.args
    module, name, *arguments = command[command.index("-m") + 1 :]
    with mock.patch.dict(os.environ, environment, clear=True):
        return command_of(module, name).make_context(name, arguments).params


@pytest.fixture
def services_with(tmp_path):
    def services_with(*overrides, shell=None, **saved):
        (env_file := tmp_path / ".env").write_text("".join(f"{name}={value}\n" for name, value in saved.items()))
        services = compose_config(*overrides, env_file=env_file, **shell or {})["services"]
        return services["orchestrator"], services["target"], services["draft"]

    return services_with


def test_every_variable_of_up_reaches_every_container_unless_compose_sets_it(services_with):
    names = {parameter.envvar for parameter in command_of("orchestrator", "up").params} - {None}
    orchestrator, target, draft = services_with(**dict.fromkeys(names, "127.0.0.2:9"))

    def replaced(service):
        return {name.removeprefix("DRAFTWIRE_") for name in names if service["environment"][name] != "127.0.0.2:9"}

    assert replaced(orchestrator) == {"LISTEN", "HTTP", "HEALTH_LISTEN"}
    assert [(port["host_ip"], port["published"]) for port in orchestrator["ports"]] == [("127.0.0.2", "9")] * 2
    withheld = {"API_KEY", "SSL_CERTFILE", "SSL_KEYFILE", "SSL_CA_CERTS"}
    assert replaced(target) == replaced(draft) == {"LISTEN", "HEALTH_LISTEN", *withheld}


def test_no_container_shows_a_secret_but_the_orchestrator_its_keys(services_with):
    secrets = dict.fromkeys(("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "PROMETHEUS_API_KEY"), "hidden")
    orchestrator, *others = services_with("monitoring", DRAFTWIRE_API_KEY="open sesame", **secrets)
    assert "hidden" not in str([orchestrator, others]) and "sesame" not in str(others)
    assert list(flags_of(orchestrator)["api_key"]) == ["open", "sesame"]


def test_each_program_gets_its_share_and_the_shell_overrules_the_file(services_with):
    services = services_with(
        shell={"DRAFTWIRE_TARGET_MODEL": "models/x.gguf"},
        DRAFTWIRE_TARGET_MODEL="overruled",
        DRAFTWIRE_LORA="models/adapter",
        DRAFTWIRE_REVISION="v2",
        DRAFTWIRE_SERVED_MODEL_NAME="small, my model",
        DRAFTWIRE_KV_CACHE_MEMORY_BYTES="1g",
        DRAFTWIRE_DRAFT_KV_CACHE_MEMORY_BYTES="1m",
        DRAFTWIRE_MAX_NUM_SEQS="3",
    )
    orchestrator, target, draft = map(flags_of, services)
    assert list(orchestrator["served_model_name"]) == ["small", "my model"]
    assert (orchestrator["listen"], list(orchestrator["draft"])) == ("0.0.0.0:50050", ["draft:50052"])
    assert orchestrator["max_num_seqs"] == target["max_num_seqs"] == draft["max_num_seqs"] == 3
    names = "model", "lora", "revision", "kv_cache_memory_bytes", "listen"
    assert [target[name] for name in names] == ["models/x.gguf", "models/adapter", "v2", 10**9, "0.0.0.0:50051"]
    assert [draft[name] for name in names] == ["auto", None, None, 10**6, "0.0.0.0:50052"]
    assert (draft["target_model"], draft["target_revision"]) == ("models/x.gguf", "v2")


def test_with_no_settings_the_default_pair_runs_and_a_target_keeps_its_long_drain(services_with):
    _, target, draft = map(flags_of, services_with())
    assert (target["model"], draft["model"]) == (DEFAULT_TARGET, DEFAULT_DRAFT)
    assert (target["drain_seconds"], target["linger_seconds"], draft["linger_seconds"]) == (600, 30, 30)


def test_a_config_file_is_shared_out_too_and_may_want_no_drafter(services_with, tmp_path):
    (config := tmp_path / "up.yaml").write_text("model: large\ndraft-model: none\nport: 1\ncache-scope: server")
    orchestrator, target, draft = map(flags_of, services_with(DRAFTWIRE_CONFIG=config))
    assert (orchestrator["cache_scope"], orchestrator["http"]) == ("server", "0.0.0.0:8000")
    assert not orchestrator["draft"]
    assert (target["model"], draft["model"]) == ("large", "suffix")


def test_a_fused_head_takes_the_length_of_the_chain_from_the_orchestrator(services_with):
    shell = {"NEURON_IMAGE": "neuron", "DRAFTWIRE_FUSED_DRAFT_MODEL": "head"}
    orchestrator, target, _ = map(flags_of, services_with("neuron", shell=shell, DRAFTWIRE_NUM_SPECULATIVE_TOKENS=3))
    assert (target["device"], target["fused_draft_model"], target["max_speculative_tokens"]) == ("neuron", "head", 3)
    assert not orchestrator["draft"] and orchestrator["num_speculative_tokens"] is None


def test_a_head_names_the_target(services_with, tmp_path):
    head = copy_model(
        FIXTURES / "medusa-original", tmp_path / "head", config={"base_model_name_or_path": "models/large"}
    )
    _, target, _ = services_with(DRAFTWIRE_DRAFT_MODEL=head)
    assert flags_of(target)["model"] == "models/large"
