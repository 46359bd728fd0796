"""The commands, as a user runs them."""

import os
import pty
import re
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from draftwire.client import Chat, Client
from orchestrator.cli.options import StackOptions
from orchestrator.cli.stack import _with_our_flags
from tests.support.cluster import eventually, read_trace
from tests.support.commands import invoke
from tests.support.models import FIXTURES, TARGET, copy_model
from tests.support.ports import free_address
from tests.support.processes import command, error_line, is_gone, run, run_forked, serving

SHORT = ("--seed", "3", "--max-tokens", "12", "--top-k", "9")
SAME = {"seed": 3, "max_tokens": 12, "top_k": 9}


def answer(cluster, *turns):
    messages = [{"role": ("user", "assistant")[index % 2], "content": turn} for index, turn in enumerate(turns)]
    return cluster.client().complete(Chat(messages), **SAME).text


def as_read(text):
    return re.sub("\r\n?", "\n", text)


def test_generate_starts_the_programs_and_prints_the_text_alone(cluster, tmp_path):
    stack = "--target-model", TARGET, "--draft-model", TARGET, "--trace", tmp_path / "trace"
    result = run(
        "draftwire", "generate", "Hi", *SHORT, *stack, DRAFTWIRE_NUM_SPECULATIVE_TOKENS="2", DRAFTWIRE_LISTEN="x"
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, as_read(answer(cluster, "Hi")) + "\n", "")
    assert read_trace(tmp_path / "trace")[1]["accepted"] == [0, 1]


def on_a_terminal(*arguments):
    ours, theirs = pty.openpty()
    arguments = command("draftwire", *arguments)
    subprocess.run(arguments, stdout=theirs, check=True, env={**os.environ, "NO_COLOR": "", "COLUMNS": "200"})
    os.close(theirs)
    shown = b""
    with suppress(OSError):
        while data := os.read(ours, 4096):
            shown += data
    os.close(ours)
    return shown


def test_on_a_terminal_the_models_control_characters_are_shown_and_not_obeyed(cluster):
    server, flags = cluster.orchestrator(), ("--seed", 1, "--temperature", 50, "--max-tokens", 400, "--ignore-eos")
    assert "\x1b" in run("draftwire", "generate", "Hi", *flags, "--server", server.address).stdout
    text = on_a_terminal("generate", "Hi", *flags, "--server", server.address).rpartition(b"\r\n\r\n")[0]
    assert rb"\x1b" in text and not re.search(rb"[\x00-\x08\x0e-\x1f]", text.partition(b"\x1b[2m")[0])


def test_on_a_terminal_drafted_text_is_coloured_and_figures_follow(cluster):
    server = cluster.orchestrator(drafter=cluster.drafter(), num_speculative_tokens=3)
    shown = on_a_terminal("generate", "Hi", *SHORT, "--server", server.address)
    assert b"\x1b[36m" in shown.split(b"12 tokens")[0]
    assert re.search(rb"12 tokens, [\d.]+ tokens a second, 3\.67 tokens a round", shown)


def test_chat_remembers_and_clears(cluster):
    server = cluster.orchestrator(drafter=cluster.drafter(), num_speculative_tokens=0)
    typed = "One\nTwo\n/clear\n/drafting 2\nOne\n"
    result = run("draftwire", "chat", *SHORT, "--server", server.address, input=typed)
    assert Client(server.address).info().acceptance.drafts == 4
    first = answer(cluster, "One")
    assert result.stdout == as_read(f"{first}\n{answer(cluster, 'One', first, 'Two')}\n{first}\n")


def test_with_no_template_generate_completes_raw_text(cluster, tmp_path):
    copy_model(TARGET, tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    server = cluster.orchestrator(cluster.target(str(tmp_path), private=True))
    result = run("draftwire", "generate", "-", *SHORT, "--server", server.address, input="Hi")
    assert result.stdout == as_read(cluster.client().complete("Hi", **SAME).text) + "\n"


def test_status_lists_the_services(cluster):
    server = cluster.orchestrator(drafter=cluster.drafter())
    lines = invoke("status", "--server", server.address).stdout.splitlines()
    assert re.match(f"target +{cluster.target().address} .* serving", lines[-2])
    assert re.match(f"draft +{cluster.drafter().address} .* serving", lines[-1])


def test_status_counts_every_round(cluster):
    reference = cluster.client().complete("Hi", seed=1, max_tokens=41, ignore_eos=True).token_ids
    drafter = cluster.scripted(lambda tokens, budget: reference[1:4] if len(tokens) == 3 else [])
    server = cluster.orchestrator(drafter=drafter, num_speculative_tokens=3)
    Client(server.address).complete("Hi", seed=1, max_tokens=41, ignore_eos=True)
    status = invoke("status", "--server", server.address).stdout
    assert f"{41 / 38:.2f} tokens a round, over all 38" in status and "in 3% of the rounds, 100% of 3" in status


def test_up_serves_until_ctrl_c_and_leaves_no_child(tmp_path):
    flags = "--target-model", TARGET, "--draft-model", TARGET, "--listen", "127.0.0.1:0"
    with serving(tmp_path / "log", "draftwire", "up", *flags) as (up, address):
        children = psutil.Process(up.pid).children()
        assert len(children) == 3
        assert Client(address).complete("Hi", **SAME).finish.usage.completion_tokens == 12
        up.send_signal(signal.SIGINT)
        assert up.wait(120) == 0
        assert all(map(is_gone, children))
    assert "Traceback" not in (tmp_path / "log").read_text()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_parent_that_ends_during_start_up_leaves_no_child(number):
    arguments = command(
        "draftwire", "chat", "--target-model", TARGET, "--draft-model", TARGET
    )  # it never ends by itself
    with psutil.Popen(arguments, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as parent:
        eventually(lambda: len(parent.children()) == 3, 60)
        children = parent.children()
        parent.send_signal(number)
        eventually(lambda: all(map(is_gone, children)))
        assert parent.stderr.read() == b""


def test_serve_waits_for_its_target_says_so_and_exits_cleanly(cluster, tmp_path):
    address = free_address()
    arguments = command("draftwire", "serve", "--listen", "127.0.0.1:0", "--target", address)
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as serve:
        try:
            assert f"target {address} is not available, retrying" in serve.stderr.readline()
            cluster.target(private=True, listen=address)
            assert any("serving" in line for line in serve.stderr)
        finally:
            serve.terminate()
    assert serve.returncode == 0


def test_a_mismatched_pair_gets_one_line(cluster, other_model):
    head = cluster.drafter(str(FIXTURES / "speculators-eagle3-b"))
    services = "--target", cluster.target(other_model).address, "--draft", head.address
    assert "width 32" in error_line(run("draftwire", "serve", "--listen", "127.0.0.1:0", *services))


def test_the_port_of_another_program_is_named(cluster):
    for server, program in ((cluster.target(), "a target service"), (cluster.drafter(), "a draft service")):
        assert (
            f"{server.address} is {program}, not an orchestrator" in invoke("status", "--server", server.address).stderr
        )


def test_a_services_complaint_names_the_flag_that_was_typed():
    message = "--lora needs --dtype float32, --no-norm-output and --max-model-len 8, unlike --target-model"
    assert _with_our_flags(message, "draft", StackOptions()) == (
        "--draft-lora needs --draft-dtype float32, --no-draft-norm-output and --max-model-len 8, unlike --target-model"
    )
    assert _with_our_flags(message, "target", StackOptions(lora="a")).startswith("--lora needs --target-dtype")


def test_the_orchestrators_image_says_to_give_a_server(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    result = invoke("generate", "Hi")
    assert result.exit_code == 1 and "give --server ADDR" in result.stderr


def test_each_mistake_gets_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        busy, dead = (f"127.0.0.1:{each.getsockname()[1]}" for each in (taken, closed))
        for arguments, cause in [
            (("draftwire", "generate", ""), "the prompt is empty"),
            (("draftwire", "generate", "Hi", "--top-p", "2"), "top_p must be from 0 to 1"),
            (("draftwire", "generate", "Hi", "--server", dead), f"cannot reach {dead}"),
            (("draftwire", "generate", "Hi", "--server", "nonsense"), "HOST:PORT"),
            (
                ("draftwire", "generate", "Hi", "--server", dead, "--draft-model", "none"),
                "--draft-model sets up a server",
            ),
            (("draftwire", "generate", "Hi", "--target-model", "./absent"), "./absent does not exist"),
            (("draftwire", "serve", "--target", dead, dead, "--listen", busy), "Address already in use"),
            (
                ("draftwire", "up", "--target-model", TARGET, "--draft-model", "suffix", "--listen", busy),
                "Address already in use",
            ),
            (("draftwire-target", "serve", "--model", TARGET, "--listen", busy), "Address already in use"),
            (("draftwire-draft", "serve", "--model", TARGET, "--listen", busy), "Address already in use"),
        ]:
            assert cause in error_line(run_forked(*arguments))


@pytest.mark.parametrize(
    ("modules", "unwanted"),
    [
        ("orchestrator.cli.main, target_service.cli, draft_service.cli", {"grpc", "numpy", "torch", "fastapi"}),
        (
            "orchestrator.server, orchestrator.cli.bench",
            {"torch", "draftwire.engine", "target_service", "draft_service"},
        ),
        ("draftwire.client", {"torch", "numpy", "orchestrator"}),
        ("target_service.target, target_service.server", {"orchestrator", "draft_service"}),
    ],
)
def test_what_each_part_imports(modules, unwanted):
    script = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not unwanted & set(loaded)
