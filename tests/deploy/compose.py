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


def compose_config(*overrides, **variables):
    if not (command := _compose()):
        pytest.skip("Docker Compose is not installed")
    files = ["compose.yaml", *(f"deploy/compose.{name}.yaml" for name in overrides)]
    result = subprocess.run(
        [*command, "--env-file", os.devnull, *(f"--file={file}" for file in files), "config", "--format", "json"],
        cwd=ROOT,
        env={name: os.environ.get(name, "") for name in ("PATH", "HOME")} | variables,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)
