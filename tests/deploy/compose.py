"""The compose files, as Compose itself reads them."""

import json
import os
import shutil
import subprocess
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@cache
def _compose():
    for command in (["docker-compose"], ["docker", "compose"]):
        if shutil.which(command[0]) and subprocess.run([*command, "version"], capture_output=True).returncode == 0:
            return command
    return None


def compose_config(*overrides, env_file=os.devnull, **variables):
    """`variables` are the shell's, and `env_file` takes the place of .env."""
    if not (command := _compose()):
        pytest.skip("Docker Compose is not installed")
    files = ["compose.yaml", *(f"deploy/compose.{name}.yaml" for name in overrides)]
    shell = {name: os.environ.get(name, "") for name in ("PATH", "HOME")} | variables
    result = subprocess.run(
        [*command, *(f"--file={file}" for file in files), "config", "--format", "json"],
        cwd=ROOT,
        env=shell | {"COMPOSE_ENV_FILES": str(env_file)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    config = json.loads(result.stdout)
    for service in config["services"].values():  # a variable that Compose found no value for stays unset
        given = service.get("environment", {})
        service["environment"] = {name: value for name, value in given.items() if value is not None}
    return config
