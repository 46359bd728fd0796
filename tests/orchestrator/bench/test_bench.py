import json

import pytest

from draftwire.errors import ConfigError
from orchestrator.bench.figures import Figures
from orchestrator.bench.prompts import BenchPrompt, read_prompts
from orchestrator.bench.timing import Sample
from tests.support.processes import error_line, run

JSONL = '{"category": "qa", "turns": ["Why\u2028é?", "And?"]}\n\n{"prompt": "How?"}\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_prompt_files_as_people_save_them(tmp_path, encoding, newline):
    path = tmp_path / "prompts"
    path.write_text(JSONL, encoding, newline=newline)
    assert read_prompts(path) == [BenchPrompt("qa", "Why\u2028é?"), BenchPrompt("prompts", "How?")]
    path.write_text("\nOne é\n  \n{two}\n", encoding, newline=newline)
    assert [prompt.text for prompt in read_prompts(path)] == ["One é", "{two}"]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (JSONL.encode() + b"{oops\n", "line 4: this is not JSON"),
        (JSONL.encode() + b'{"turns": []}\n', "line 4: expected an object"),
        (b"one\ncaf\xe9\n", "line 2: this is not UTF-8"),
        (b"\n \n", "has no prompts"),
    ],
)
def test_a_bad_line_is_named(tmp_path, data, cause):
    (tmp_path / "prompts").write_bytes(data)
    with pytest.raises(ConfigError, match=cause):
        read_prompts(tmp_path / "prompts")


def test_decode_speed_leaves_out_the_first_chunk_and_prefill_the_cached_tokens():
    figures = Figures.of([Sample("a", 0, 2, 6, chunks=5, prompt_tokens=116, cached_tokens=16, tokens=13)])
    assert (figures.decode_tok_s, figures.prefill_tok_s, figures.tokens_per_chunk) == (3, 50, 3)


def test_a_sweep_over_grpc_and_over_http(cluster, tmp_path):
    server = cluster.orchestrator(drafter=cluster.drafter(), http="127.0.0.1:0", num_speculative_tokens=3)
    flags = "--concurrency", "1,8", "--max-tokens", "9", "--ignore-eos", "--json", tmp_path / "out.json"
    for where in (("--server", server.address, "--chart", tmp_path / "chart.png"), ("--url", server.url)):
        result = run("draftwire", "bench", *where, *flags)
        assert result.returncode == 0 and "8 at once" in result.stdout and "translation" in result.stdout
        levels = json.loads((tmp_path / "out.json").read_text())["levels"]
        assert [(level["concurrency"], level["overall"]["tokens"]) for level in levels] == [(1, 54), (8, 72)]
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
    assert "404" in error_line(run("draftwire", "bench", "--url", f"{server.url}/elsewhere"))
