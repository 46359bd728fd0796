"""The draftwire command in this process, which saves a test the second that it takes to start one."""

import signal
import sys
from unittest import mock

from typer.testing import CliRunner

from orchestrator.cli import main


def invoke(*arguments, input=None, **variables):
    arguments = list(map(str, arguments))
    with (
        mock.patch.object(sys, "argv", ["draftwire", *arguments]),
        mock.patch.object(signal, "signal"),
        mock.patch.object(main, "configure_logging"),
    ):
        return CliRunner().invoke(main.app, arguments, input=input, env=variables, catch_exceptions=False)
