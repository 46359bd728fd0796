"""The chat command, on a terminal."""

import os
import pty
import select
import subprocess
import sys

from draftwire.generation import Chunk, Part
from orchestrator.cli import conversation
from orchestrator.cli.options import OutputFlags
from tests.support.cluster import eventually
from tests.support.processes import command

PROMPTED = b"\x1b[?2004h"  # with which each prompt asks the terminal to mark pastes


def test_a_paste_is_one_message_and_can_be_recalled(cluster, tmp_path, caplog):
    caplog.set_level("INFO")
    ours, theirs = pty.openpty()
    arguments = command("draftwire", "chat", "--max-tokens", 2, "--server", cluster.orchestrator().address)
    environment = {**os.environ, "TERM": "xterm", "XDG_STATE_HOME": str(tmp_path), "PROMPT_TOOLKIT_NO_CPR": "1"}
    shown = bytearray()

    def prompts():
        while select.select([ours], [], [], 0)[0]:
            shown.extend(os.read(ours, 4096))
        return shown.count(PROMPTED)

    marked, unmarked, up = b"\x1b[200~One\r\rtwo\r\x1b[201~three\r", b"Four\rfive\r", b"\x1b[A"
    with subprocess.Popen(arguments, stdin=theirs, stdout=theirs, stderr=theirs, env=environment) as process:
        try:
            typed = [marked, b"/clear\r", unmarked, b"/clear\r", up * 2 + b"\r", b"/help\r", b"/claer\r", b"\x04"]
            for count, keys in enumerate(typed, 1):
                eventually(lambda count=count: prompts() == count, 60)
                os.write(ours, keys)
            assert process.wait(60) == 0
        finally:
            process.kill()
    os.close(ours)
    os.close(theirs)
    lengths = [record.args[1] for record in caplog.records if "prompt tokens" in record.msg]
    assert [length - lengths[1] + len("Four\nfive") for length in lengths] == [len("One\n\ntwo\nthree"), 9, 9]
    assert b"Start the conversation over" in shown and b"there is no command /claer" in shown
    history = tmp_path / "draftwire/chat_history"
    assert "+Four\n+five\n" in history.read_text() and history.stat().st_mode & 0o777 == 0o600


def test_the_system_message_can_be_set_shown_and_removed(monkeypatch, capsys):
    sent = []
    monkeypatch.setattr(conversation, "_answer", lambda client, chat, *_: sent.append(chat.messages) or "Yes")
    talk = conversation._Conversation(None, OutputFlags(system="First"), {})
    for line in ("A", "/system Be\n  brief", "B", "/clear", "/system", "C", "/system none", "D"):
        talk.take(line, interactive=True)
    assert [[message["content"] for message in messages] for messages in sent] == [
        ["First", "A"],
        ["Be\n  brief", "A", "Yes", "B"],
        ["Be\n  brief", "C"],
        ["C", "Yes", "D"],
    ]
    assert sent[1][0]["role"] == "system" and capsys.readouterr().out == "Be\n  brief\n"


def test_thinking_is_dimmed_and_not_part_of_the_answer(capsys, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    for stream in (sys.stdout, sys.stderr):
        monkeypatch.setattr(stream, "isatty", lambda: True)
    chunks = [Chunk(0, "", (1,), parts=(Part("reasoning", "Hmm"),)), Chunk(0, "Yes", (2,))]
    assert conversation._show(chunks) == "Yes"
    assert capsys.readouterr() == ("Yes\n", "\x1b[2mHmm\x1b[0m\n\n")
