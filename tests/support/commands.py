"""The draftwire command in this process, which saves a test the second that it takes to start one."""

import signal
from functools import cache
from unittest import mock

import typer
from typer.testing import CliRunner

from orchestrator.cli import main


@cache
def _command():
    """Building it takes most of an invocation's time."""
    return typer.main.get_command(main.app)


def invoke(*arguments, input=None, **variables):
    with (
        mock.patch.object(signal, "signal"),
        mock.patch.object(main, "configure_logging"),
        mock.patch("typer.testing._get_command", lambda app: _command()),
    ):
        words = list(map(str, arguments))
        return CliRunner().invoke(main.app, words, input=input, env=variables, catch_exceptions=False)


def options_of_up(*arguments, **variables):
    """The stack's and the front's, with which `up` would start the programs; or else its error."""
    with mock.patch("orchestrator.cli.stack.Stack") as stack:
        result = invoke("up", *arguments, **variables)
    return stack.call_args.args[:2] if stack.called else result.stderr
