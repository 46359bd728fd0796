"""Time to the first token and decode speed for questions about pictures, beside llama.cpp's server on the same files.

python -m benchmarks.images --peer llama-server --model MODEL.gguf --mmproj MMPROJ.gguf PICTURE...
"""

import argparse
import base64
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.harness import table, take_turns
from benchmarks.peers.llama_server import Peer
from benchmarks.programs import UNCACHED, Programs
from draftwire.process.prompt_file import FilePrompt
from orchestrator.bench.options import BenchOptions
from orchestrator.bench.timing import OpenAiServer, Sample
from orchestrator.options import ServerChoice

_CONTEXT = 4096
_QUESTION = "Describe this picture in detail."


def question_about(picture: Path) -> FilePrompt:
    url = f"data:image/jpeg;base64,{base64.b64encode(picture.read_bytes()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": _QUESTION}]
    return FilePrompt(picture.name, _QUESTION, chat={"messages": [{"role": "user", "content": content}]})


@contextmanager
def servers(peer: Path, model: Path, mmproj: Path) -> Iterator[dict[str, OpenAiServer]]:
    """Neither drafts, and neither keeps a prompt or an image for the next request."""
    llama_cpp = Peer("llama.cpp", peer.absolute(), ())
    with (
        Programs() as programs,
        llama_cpp.serve(model, ["--mmproj", str(mmproj), "--no-cache-prompt"], context=_CONTEXT) as theirs,
    ):
        target = programs.target(f"--model={model}", f"--mmproj={mmproj}", f"--max-model-len={_CONTEXT}", UNCACHED)
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        programs.orchestrator(target.address, "", f"--http={address}")
        urls = {"Draftwire": address, "llama.cpp": theirs.url}
        yield {name: OpenAiServer(url, None, ServerChoice()) for name, url in urls.items()}


def cells(sample: Sample) -> list[str]:
    speed = (sample.tokens - 1) / (sample.last_at - sample.first_at)
    return [str(sample.prompt_tokens), f"{sample.first_at - sample.started:.1f} s", f"{speed:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--peer", "--model", "--mmproj"):
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("pictures", type=Path, nargs="+")
    given = parser.parse_args()
    options = BenchOptions(max_tokens=given.max_tokens, temperature=0, ignore_eos=True)
    prompts = list(map(question_about, given.pictures))
    with servers(given.peer, given.model.absolute(), given.mmproj.absolute()) as running:
        samples = take_turns(list(running), len(prompts), lambda name, turn: running[name].time(options, prompts[turn]))
    rows = [
        [picture.name, name, *cells(own[turn])]
        for turn, picture in enumerate(given.pictures)
        for name, own in samples.items()
    ]
    print(table(["Picture", "Server", "Prompt tokens", "First token", "Tokens a second"], rows))


if __name__ == "__main__":
    main()
