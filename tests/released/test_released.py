"""Programs written against a release keep working. `check.py --record COMMIT` records another release."""

import subprocess
import sys
from pathlib import Path

import pytest


def test_every_released_name_flag_and_field_holds():
    result = subprocess.run([sys.executable, Path(__file__).with_name("check.py")], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_released_path_gives_the_very_same_objects():
    from draftwire.options import DEFAULT_TARGET, DeviceOptions

    from draftwire.process import options
    from orchestrator.text import StopStrings, stops

    assert DeviceOptions is options.DeviceOptions and DEFAULT_TARGET == options.DEFAULT_TARGET
    assert StopStrings is stops.StopStrings


def test_a_released_path_takes_a_star_import_and_lacks_what_it_never_had():
    names = {}
    exec("from orchestrator.replicas import *", names)
    assert "Pool" in names
    with pytest.raises(ImportError):
        from draftwire.options import Abacus  # noqa: F401
