"""`up --only`, which gives a container one of the three programs, with its share of the settings of all."""

import logging
import os
from contextlib import closing
from typing import NoReturn

from draftwire.process.flags import flag_names, variable_for
from draftwire.process.reporting import Reporter
from draftwire.process.supervisor import Supervisor
from orchestrator.cli.options import StackOptions
from orchestrator.cli.programs import ANY_PORT, Programs, serve_command
from orchestrator.options import ServiceOptions

log = logging.getLogger(__name__)


def become(role: str, programs: Programs, reporter: Reporter) -> NoReturn:
    """Replace this process with that program, which finds its addresses and TLS files in the environment."""
    # These have been shared out, and would mean something else to the program.
    shared_out = {variable_for(name) for name in (*flag_names(StackOptions), "config")}
    environment = {name: value for name, value in os.environ.items() if name not in shared_out}
    environment |= programs.service_variables()

    if role == "orchestrator":
        command = programs.orchestrator(ServiceOptions())
        environment |= programs.orchestrator_variables()
        if not programs.has_drafter:
            environment.pop(variable_for("draft"), None)
    elif role == "target":
        command = programs.target(_target_model(programs, reporter))
    elif programs.has_drafter:
        command = programs.draft()
    else:
        # A container that ended would be restarted for ever, so the smallest drafter idles in it.
        log.info("no drafter is wanted, so the orchestrator will not use this one")
        command = serve_command("draft", "--model=suffix")
    os.execve(command[0], command, environment)


def _target_model(programs: Programs, reporter: Reporter) -> str | None:
    """The two services never talk to each other, so a drafter is started here just to read its checkpoint."""
    if not programs.drafter_names_target:
        return programs.options.target_model
    with closing(Supervisor(reporter)) as supervisor:
        supervisor.start("draft", [*programs.draft(), ANY_PORT], programs.service_variables())
        return supervisor.wait_for("draft", "names_target")
