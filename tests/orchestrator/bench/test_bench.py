import csv
import json

import pytest

from draftwire.client import Chat, Client
from draftwire.errors import ConfigError
from draftwire.process.prompt_file import FilePrompt, read_prompts
from orchestrator.bench.comparison import Comparison, run_pairs
from orchestrator.bench.figures import Figures
from orchestrator.bench.options import BenchOptions
from orchestrator.bench.timing import Sample, _as_chat
from tests.support.cluster import read_trace
from tests.support.commands import invoke

JSONL = '{"category": "qa", "turns": ["Why\u2028é?", "And?"]}\n\n{"prompt": "How?"}\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_prompt_files_as_people_save_them(tmp_path, encoding, newline):
    path = tmp_path / "prompts"
    path.write_text(JSONL, encoding, newline=newline)
    assert read_prompts(path) == [FilePrompt("qa", "Why\u2028é?"), FilePrompt("prompts", "How?")]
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
    figures = Figures.of([Sample("a", 0, 2, 6, chunks=5, prompt_tokens=116, cached_tokens=16, tokens=13, rounds=7)])
    assert (figures.decode_tok_s, figures.prefill_tok_s) == (3, 50)
    assert (figures.tokens_per_chunk, figures.tokens_per_round) == (3, 2)


def test_a_sweep_over_grpc_and_over_http(cluster, tmp_path):
    server = cluster.orchestrator(drafter=cluster.drafter(), http="127.0.0.1:0", num_speculative_tokens=3)
    flags = "--concurrency", "1,8", "--max-tokens", "9", "--ignore-eos", "--json", tmp_path / "out.json"
    for where in (("--server", server.address, "--chart", tmp_path / "chart.png"), ("--url", server.url)):
        result = invoke("bench", *where, *flags)
        assert result.exit_code == 0 and "8 at once" in result.stdout and "translation" in result.stdout
        levels = json.loads((tmp_path / "out.json").read_text())["levels"]
        assert [(level["concurrency"], level["overall"]["tokens"]) for level in levels] == [(1, 54), (8, 72)]
        assert [level["overall"]["tokens_per_round"] for level in levels] == [4, 4] and "a round" in result.stdout
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
    assert "404" in invoke("bench", "--url", f"{server.url}/elsewhere").stderr


SYSTEM, WHY = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}
SHAREGPT = [{"from": "gpt", "value": "Hello"}, {"from": "system", "value": "Be brief."}]
SHAREGPT += [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "So."}, {"from": "human", "value": "And?"}]


@pytest.mark.parametrize(
    "item",
    [
        {"messages": [SYSTEM, WHY, {"role": "assistant", "content": "So."}]},
        [SYSTEM, WHY],
        {"custom_id": "a", "url": "/v1/chat/completions", "body": {"model": "m", "messages": [SYSTEM, WHY]}},
        {"id": "a", "conversations": SHAREGPT},
        {"system": "Be brief.", "conversations": SHAREGPT[2:]},
        {"system": "Be brief.", "prompt": "Why?"},
        {"custom_id": "a", "url": "/v1/messages", "body": {"system": "Be brief.", "messages": [WHY]}},
        {"custom_id": "a", "params": {"system": "Be brief.", "messages": [WHY]}},
        {"custom_id": "a", "url": "/v1/responses", "body": {"instructions": "Be brief.", "input": "Why?"}},
        {"custom_id": "a", "url": "/v1/responses", "body": {"instructions": "Be brief.", "input": [WHY]}},
    ],
)
def test_chats_batch_files_and_sharegpt_in_lines_or_in_an_array(tmp_path, item):
    path, expected = tmp_path / "prompts.json", FilePrompt("prompts", "Why?", {"messages": [SYSTEM, WHY]})
    path.write_text(f"{json.dumps(item)}\n" * 2)
    assert read_prompts(path) == [expected] * 2
    for indent in (None, 2):
        path.write_text(json.dumps([item, {"conversations": []}, item], indent=indent))
        assert read_prompts(path) == [expected] * 2
        path.write_text(json.dumps(item, indent=indent))
        assert read_prompts(path) == [expected]


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.CSV", ";"), ("a.txt", "\t")])
def test_a_table_is_read_by_its_header(tmp_path, name, delimiter):
    rows = [["id", "Prompt", "system", "category"], [1, 'A "b",\nc; d', "", "qa"], [""] * 4, [2, "Why?", "Be brief."]]
    with (tmp_path / name).open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(rows)
    expected = [FilePrompt("qa", 'A "b",\nc; d'), FilePrompt("prompts", "Why?", {"messages": [SYSTEM, WHY]})]
    assert read_prompts(tmp_path / name) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("id,words\n1,Why?\n", 'must name the columns, and one of them "prompt"'),
        ("prompt\nWhy, then?\n", "line 2: it has more cells than the header"),
        ("sep=;\nid;prompt\n1;\n", "line 3: its prompt is empty"),
        ('prompt\n"Why?\n', "line 2: this is not CSV"),
    ],
)
def test_a_table_that_could_be_misread_is_refused(tmp_path, text, cause):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(ConfigError, match=cause):
        read_prompts(tmp_path / "a.csv")


def test_an_agents_turns_in_any_dialect_are_sent_as_the_same_chat(tmp_path):
    call, schema = {"name": "look", "arguments": '{"at": 1}'}, {"type": "object"}
    thought = {"type": "thinking", "thinking": "Hmm."}
    use = {
        "role": "assistant",
        "content": [thought, {"type": "tool_use", "id": "1", "name": "look", "input": {"at": 1}}],
    }
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "blue"}]}
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Why?"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hmm."}]},
        {"type": "function_call", "call_id": "1", **call},
        {"type": "function_call_output", "call_id": "1", "output": "blue"},
    ]
    bodies = {
        "/v1/messages": {"messages": [WHY, use, result], "tools": [{"name": "look", "input_schema": schema}]},
        "/v1/responses": {"input": items, "tools": [{"type": "function", "name": "look", "parameters": schema}]},
    }
    (tmp_path / "a.json").write_text(json.dumps([{"url": url, "body": body} for url, body in bodies.items()]))
    first, second = map(_as_chat, read_prompts(tmp_path / "a.json"))
    assert first == second and first.tools[0].parameters == schema
    assert [message["content"] for message in first.messages] == ["Why?", "", "blue"]
    assert first.messages[1]["tool_calls"][0]["function"] == call


def test_a_comparison_takes_turns_and_finds_a_token_that_differs():
    order, salts = [], set()

    def timer(options, prompt, cache_salt, num_speculative_tokens=None):
        plain = num_speculative_tokens == 0
        order.append("p" if plain else "d")
        salts.add(cache_salt)
        tokens = [1, 2, 3 if plain or prompt.text == "same" else 4]
        return Sample(prompt.category, 0, 1, 5 if plain else 2, chunks=3, tokens=3, token_ids=tokens, rounds=2)

    prompts = [FilePrompt("a", "same"), FilePrompt("b", "other")]
    level = Comparison.of(1, run_pairs(timer, BenchOptions(repeats=2), prompts, 1))
    assert ("".join(order), len(salts)) == ("pddpdppd", 8)
    assert (level.overall.speedup, level.total_speedup, level.overall.drafted.tokens_per_round) == (4, 2.5, 2)
    assert [contrast.same for contrast in level.categories.values()] == [2, 0]
    assert {(each.prompt, each.token) for each in level.differences} == {(2, 3)}


def test_compare_runs_the_users_prompts_both_ways_and_leaves_out_one_that_is_too_long(cluster, tmp_path, caplog):
    server = cluster.orchestrator(drafter=cluster.drafter(), http="127.0.0.1:0", trace=str(tmp_path / "trace"))
    lines = [{"category": "chat", "messages": [SYSTEM, WHY]}, {"prompt": "x" * 3000}, {"body": {"prompt": "Raw"}}]
    (tmp_path / "prompts").write_text("\n".join(map(json.dumps, lines)))
    flags = "--compare", "--prompts", tmp_path / "prompts", "--max-tokens", 9, "--ignore-eos", "--concurrency", "1,2"
    for where in (("--server", server.address), ("--url", server.url, "--chart", tmp_path / "chart.svg")):
        result = invoke("bench", *where, *flags, "--num-speculative-tokens", 3, "--json", tmp_path / "out.json")
        assert result.exit_code == 0 and result.stdout.count("Every request had the same tokens") == 2
        for level in json.loads((tmp_path / "out.json").read_text())["comparisons"]:
            overall = level["overall"]
            assert list(level["categories"]) == ["chat", "prompts"]
            assert (overall["same"], overall["drafted"]["tokens_per_round"], overall["acceptance"]) == (2, 4, 1)
            assert overall["plain"]["tokens"] == overall["drafted"]["tokens"] == 18
    assert "left out 1 of 3 prompts, such as number 2" in caplog.text and (tmp_path / "chart.svg").exists()
    chat_length = Client(server.address).complete(Chat([SYSTEM, WHY]), max_tokens=1).finish.usage.prompt_tokens
    starts = list({line["request"]: line["committed"] for line in reversed(read_trace(tmp_path / "trace"))}.values())
    assert (starts.count(chat_length), starts.count(len("Raw"))) == (9, 8)
    plain_server = cluster.orchestrator()
    assert "--compare needs a drafter" in invoke("bench", "--compare", "--server", plain_server.address).stderr
