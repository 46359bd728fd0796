"""The three programs as real processes, each at an address that it keeps when it is started again."""

from draftwire.errors import DraftwireError
from draftwire.probe import require_serving
from tests.support.cluster import drafter_load, eventually, target_load
from tests.support.models import FIXTURES, TARGET
from tests.support.ports import free_address
from tests.support.processes import ForkedProgram, command

# One drafter that reads tokens alone, and one that reads the target's hidden states.
DRAFTERS = {
    "model": ("--model", TARGET),
    "eagle3": ("--model", FIXTURES / "speculators-eagle3-a", "--target-model", TARGET),
}


def is_serving(address):
    try:
        require_serving(address)
    except DraftwireError:
        return False
    return True


def program_at_free_address(log, executable, *flags, wrapper=None, program=ForkedProgram):
    address = free_address()
    arguments = command(executable, "serve", "--listen", address, *flags)
    return program(log, wrapper.around(arguments) if wrapper else arguments, address)


def target_program(log, *flags, **options):
    return program_at_free_address(log, "draftwire-target", "--model", TARGET, "--threads", 1, *flags, **options)


def draft_program(log, kind, *flags, **options):
    return program_at_free_address(log, "draftwire-draft", *DRAFTERS[kind], "--threads", 1, *flags, **options)


def orchestrator_program(log, targets, drafters, *flags, **options):
    services = [*(f"--target={each.address}" for each in targets), *(f"--draft={each.address}" for each in drafters)]
    return program_at_free_address(log, "draftwire", *services, *flags, **options)


def loads(targets, drafters):
    return [*map(target_load, targets), *map(drafter_load, drafters)]


def bring_up(programs):
    for program in programs:
        program.start()
    for program in programs:
        program.wait_until_ready()
        eventually(lambda program=program: not program.running or is_serving(program.address))
        assert program.running, program.log.read_text()
