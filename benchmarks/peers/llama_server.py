"""The `llama-server` of llama.cpp or of its fork ik_llama.cpp: its set-ups, and running one on loopback."""

import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import httpx

from draftwire.engine.backends.devices import usable_cores
from draftwire.process.prompt_file import FilePrompt
from orchestrator.bench.options import BenchOptions
from orchestrator.bench.timing import OpenAiServer, Sample
from orchestrator.options import ServerChoice

START_SECONDS = 300


@dataclass(frozen=True)
class Setup:
    name: str
    flags: str
    draft_precision: str = ""  # of the draft model, if there is one
    long: bool = False  # for long prompts alone, so the trial's short ones cannot judge it

    @property
    def plain(self) -> bool:
        return "--spec-type" not in self.flags


# "3 at 0.4" is a chain of up to 3 tokens, which ends where the drafter gives its choice a chance under 0.4.
_IK_DRAFT = "--spec-type draft:n_max=3,p_min=0.4"
_IK_LOOKUP = "--spec-type ngram-simple:n_max=4,ngram_size_n=3,ngram_size_m=4"
_DRAFT = "--spec-draft-n-max 3 --spec-draft-p-min 0.5"
_LOOKUP = "--spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 4"
# No set-up for long prompts has a draft model, whose own prefill would take longer than its drafts save.
SETUPS = {
    "ik_llama.cpp": (
        Setup("plain", "-rtr"),
        Setup("plain, not repacked", ""),
        Setup("lookup", f"-rtr {_IK_LOOKUP}"),
        Setup("Q8_0 draft, 3 at 0.4", f"-rtr {_IK_DRAFT}", "q8_0"),
        Setup("lookup, then Q4_0 draft, 3 at 0.4", f"-rtr {_IK_LOOKUP} {_IK_DRAFT}", "q4_0"),
        Setup("lookup, no flash attention", f"-rtr {_IK_LOOKUP} -fa off", long=True),
    ),
    # With one cache for all streams, they share a pass whichever of them have finished.
    "llama.cpp": (
        Setup("plain", "-kvu"),
        Setup("lookup", f"-kvu --spec-type ngram-simple {_LOOKUP}"),
        Setup("Q4_0 draft, 3 at 0.5", f"-kvu --spec-type draft-simple {_DRAFT}", "q4_0"),
        Setup("lookup, no flash attention", f"-kvu --spec-type ngram-simple {_LOOKUP} -fa off", long=True),
    ),
}


class Server:
    def __init__(self, url: str, log: Path) -> None:
        self.url, self.log = url, log
        self._api = OpenAiServer(url, "target", ServerChoice())

    def time(self, options: BenchOptions, prompt: FilePrompt) -> Sample:
        """The prompt is text to continue, so the chat template is the caller's to apply."""
        return self._api.time(replace(options, raw=True), prompt, cache_prompt=False)

    def close(self) -> None:
        self._api.http.close()


@dataclass(frozen=True)
class Peer:
    name: str
    program: Path
    setups: Sequence[Setup]
    drafts_for_streams: bool = True  # ik_llama.cpp will not start with drafting and several streams

    @contextmanager
    def serve(self, model: Path, flags: Sequence[str], *, context: int, streams: int = 1) -> Iterator[Server]:
        """`context` is the most tokens in each stream."""
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        settings = {
            "--model": model,
            "--host": "127.0.0.1",
            "--port": port,
            "--threads": usable_cores(),
            "--parallel": streams,
            "--ctx-size": context * streams,
            "--batch-size": max(context, 2048),  # ik_llama.cpp's drafter takes a prompt in one batch
            "--cache-ram": 0,  # or it would spend time on saving each prompt's cache
        }
        command = [str(self.program), *(str(word) for pair in settings.items() for word in pair), *flags]
        with tempfile.TemporaryDirectory() as folder:
            url, log = f"http://127.0.0.1:{port}", Path(folder, "output")
            with log.open("w") as output, subprocess.Popen(command, cwd=folder, stdout=output, stderr=output) as child:
                try:
                    if not _becomes_healthy(child, url):
                        last_words = log.read_text(errors="replace")[-2000:]
                        raise SystemExit(
                            f"{self.name} did not start (exit status {child.poll()}): {' '.join(command)}\n{last_words}"
                        )
                    with closing(Server(url, log)) as server:
                        yield server
                finally:
                    child.kill()

    def require_kernels(self, kernels: str, model: Path) -> None:
        """No flag holds a peer to AVX2, so it has to be a build for that. Its verbose log says what it is."""
        with self.serve(model, ["--verbose"], context=256) as server:
            has_avx512 = "AVX512 = 1" in server.log.read_text(errors="replace")
        if has_avx512 and kernels != "avx512":
            raise SystemExit(f"{self.program} uses AVX-512, so it is no match for --kernels {kernels}")
        if kernels == "avx512" and not has_avx512:
            raise SystemExit(f"{self.program} was built without AVX-512, so it is no match for --kernels avx512")


def identify(programs: Sequence[Path]) -> list[Peer]:
    peers: list[Peer] = []
    for program in programs:
        try:
            usage = subprocess.run([program.absolute(), "--help"], capture_output=True, text=True).stdout
        except OSError as error:
            raise SystemExit(f"cannot run {program}: {error.strerror}") from None
        if "--spec-type" not in usage:
            raise SystemExit(f"{program} is not a llama-server, or is too old to have --spec-type")
        project = "ik_llama.cpp" if "--run-time-repack" in usage else "llama.cpp"
        name = project
        if any(peer.name == project for peer in peers):
            name = f"{project} (peer {len(peers) + 1})"
        peers.append(Peer(name, program.absolute(), SETUPS[project], drafts_for_streams=project == "llama.cpp"))
    return peers


def find_tool(name: str, peers: Sequence[Peer]) -> Path | None:
    """Another of llama.cpp's programs, beside the first server that has it."""
    beside = (peer.program.with_name(name) for peer in peers)
    return next(filter(Path.is_file, beside), None)


def _becomes_healthy(child: "subprocess.Popen[bytes]", url: str) -> bool:
    deadline = time.monotonic() + START_SECONDS
    with httpx.Client(base_url=url) as http:
        while child.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if http.get("/health").is_success:
                    return True
            time.sleep(0.05)
    return False
