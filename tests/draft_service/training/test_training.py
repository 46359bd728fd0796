"""The train command. Runs here are bounded by counts, or by a clock that the test moves."""

import json
import logging
import math
import re
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from draft_service.options import TrainOptions
from draft_service.training import folder, student
from draft_service.training.command import METHODS, train_head
from draft_service.training.distillation import Distillation
from draft_service.training.text_requests import PromptRequests
from draft_service.training.texts import Batch, Text, Texts, read_texts
from draftwire.engine.loading import load_decoder
from draftwire.engine.scheduler import Scheduler
from draftwire.engine.weights.hub import ModelFiles
from draftwire.engine.weights.tokenizer import load_tokenizer
from draftwire.errors import ConfigError
from draftwire.process.options import CapacityOptions, DeviceOptions
from draftwire.process.prompt_file import FilePrompt
from draftwire.process.reporting import Reporter
from tests.support.families import make_family
from tests.support.models import EOS, TARGET, copy_model, make_model
from tests.support.processes import error_line, run_forked
from tests.support.trained_heads import compare_guesses, greedy_texts, load_student, read_requests

PROMPTS = [[256, *text.encode()] for text in ("Why is the sky blue?", "Name a fruit.", "2 + 2 =", "Tell me a story")]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """A random model whose next token depends mostly on the last, which a head can learn in a second."""
    model = make_model(tmp_path_factory.mktemp("target"), num_hidden_layers=4, intermediate_size=64)
    tensors = load_file(path := Path(model, "model.safetensors"))
    scales = {"o_proj": 0.01, "down_proj": 0.03, "lm_head": 3}
    scaled = {name: each * scales.get(name.split(".")[-2], 1) for name, each in tensors.items()}
    save_file(scaled, path, {"format": "pt"})
    return model


@pytest.fixture
def options(target, tmp_path):
    small = {"max_texts": 16, "max_epochs": 1, "max_model_len": 48, "draft_vocab_size": 200}
    return TrainOptions(target, str(tmp_path / "head"), device="cpu", threads=1, **small)


def train(options, **changes):
    return train_head(replace(options, **changes), Reporter(), folder.time.monotonic())


def record(options):
    return json.loads(Path(options.output, "training.json").read_text())


def after_calls(monkeypatch, owner, name, action):
    """Call `action` with the count so far, after each call of a method."""
    original, calls = getattr(owner, name), []

    def counted(*arguments, **keywords):
        result = original(*arguments, **keywords)
        calls.append(arguments)
        action(len(calls))
        return result

    monkeypatch.setattr(owner, name, counted)
    return calls


def interrupt(monkeypatch, options, owner, name, count):
    def action(calls):
        if calls == count:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        after_calls(patch, owner, name, action)
        train(options)


def serve(cluster, target, head, trace):
    drafter = cluster.drafter(str(head), private=True, enable_prefix_caching=False)
    served = cluster.target(target, enable_prefix_caching=False)
    client = cluster.client(served, drafter, num_speculative_tokens=3, trace=str(trace))
    answers = [client.complete(prompt, temperature=0, max_tokens=32, ignore_eos=True) for prompt in PROMPTS]
    return [answer.token_ids for answer in answers], sum(answer.finish.acceptance.rounds for answer in answers)


@pytest.mark.parametrize("method", METHODS)
def test_training_raises_served_acceptance_and_serving_guesses_as_the_trainer(
    cluster, target, options, tmp_path, monkeypatch, method
):
    monkeypatch.setattr(student, "has_fast_bfloat16", lambda device: False)  # so that no rounding decides a guess
    monkeypatch.setattr(METHODS[method], "learning_rate", 0.0)
    train(options, method=method, output=str(tmp_path / "untrained"))
    monkeypatch.setattr(METHODS[method], "learning_rate", 0.03)
    held_out = train(options, method=method, max_texts=96, max_epochs=8)

    before, rounds_before = serve(cluster, target, tmp_path / "untrained", tmp_path / "unused")
    after, rounds_after = serve(cluster, target, options.output, tmp_path / "trace")
    assert after == before
    assert rounds_after < 0.75 * rounds_before
    assert held_out.by_position[0] > 0.3 and list(held_out.by_position) == sorted(held_out.by_position, reverse=True)

    trained = load_student(Path(options.output))
    capacity = CapacityOptions(enable_prefix_caching=False)
    model = load_decoder(ModelFiles(target), DeviceOptions(device="cpu", threads=1), capacity, drafter=False)
    texts = greedy_texts(model, trained.method.taps, PROMPTS, 32)
    assert [text.following[text.answered].tolist() for text in texts] == after
    for depth in range(3):  # these texts outgrow EAGLE-3's window
        counts = compare_guesses(trained, texts, read_requests(tmp_path / "trace"), depth)
        assert counts.same == counts.guesses > 5


@pytest.mark.parametrize("bfloat16", [False, True])
def test_a_step_follows_the_gradient_of_the_cross_entropy(options, monkeypatch, bfloat16):
    monkeypatch.setattr(student, "has_fast_bfloat16", lambda device: bfloat16)
    monkeypatch.setattr("draft_service.training.distillation._LOGIT_ROWS", 7)
    train(options)
    head = load_student(Path(options.output))
    torch.manual_seed(0)
    texts = [Text(torch.randn(n, len(head.method.taps), 48), torch.randint(256, (n,)), torch.ones(n)) for n in (9, 14)]

    loss = 0
    for text in texts:  # alone, so that nothing can cross from one to the next
        wanted = (text.states[:, -1] @ head.output.float().T).softmax(1)
        for depth, states in enumerate(head.states(Batch([text], head.device), 3)):
            logits = (states[: -1 - depth] @ head.output.T).float()
            loss += 0.7**depth * torch.nn.functional.cross_entropy(logits, wanted[1 + depth :], reduction="sum")
    expected = torch.autograd.grad(loss, list(head.trained.values()))

    monkeypatch.setattr(torch.optim.AdamW, "zero_grad", lambda self: None)
    monkeypatch.setattr(torch.optim.Muon, "zero_grad", lambda self: None)
    Distillation(head).step(Batch(texts, head.device), 3, 0.0)
    found = [each.grad for each in head.trained.values()]
    for ours, theirs in zip(found, expected, strict=True):
        assert torch.cosine_similarity(ours.flatten(), theirs.flatten(), 0) > (0.99 if bfloat16 else 0.99999)


def test_the_command_saves_each_method_in_its_format(options, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("\r\n".join(f"Prompt {n}" for n in range(9)), "utf-16")
    flags = f"--target-model {options.target_model} --prompts {prompts} --max-texts 9 --max-epochs 1 --threads 1"
    result = run_forked("draftwire-draft", "train", "--output", options.output, "--max-model-len", 48, *flags.split())
    assert re.search(r"acceptance by position is [\d.]+%, [\d.]+%, [\d.]+%", result.stdout), result.stderr
    train(options, method="medusa", output=str(tmp_path / "medusa"), draft_vocab_size=1000)
    for head, key, kind in (("head", "speculators_model_type", "eagle3"), ("medusa", "model_type", "medusa")):
        assert {path.name for path in (tmp_path / head).iterdir()} == {
            "config.json",
            "model.safetensors",
            "training.json",
        }
        assert json.loads((tmp_path / head / "config.json").read_text())[key] == kind


def test_the_torch_runner_writes_the_same_texts(target, options, monkeypatch, tmp_path):
    interrupt(monkeypatch, options, Distillation, "step", 1)
    interrupt(monkeypatch, replace(options, output=str(tmp_path / "torch"), runner="torch"), Distillation, "step", 1)
    native, through_torch = (Texts(tmp_path / name / "unfinished").training for name in ("head", "torch"))
    assert len(native) > 8
    for ours, theirs in zip(read_texts(native), read_texts(through_torch), strict=True):
        assert ours.following.tolist() == theirs.following.tolist()
        torch.testing.assert_close(ours.states, theirs.states, atol=1e-4, rtol=1e-4)


def test_invented_prompts_are_user_turns_and_answers_follow_the_template(options, monkeypatch):
    interrupt(monkeypatch, options, Distillation, "step", 1)
    tokenizer = Tokenizer.from_file(f"{TARGET}/tokenizer.json")
    user, assistant = map(tokenizer.token_to_id, ("<|user|>", "<|assistant|>"))
    prompts = [
        text.following[~text.answered].tolist()
        for text in read_texts(Texts(Path(options.output, "unfinished")).training)
    ]
    assert all(prompt[0] == user and prompt[-2:] == [EOS, assistant] and prompt.count(EOS) == 1 for prompt in prompts)
    assert len(set(map(tuple, prompts))) == len(prompts) > 8


@pytest.mark.parametrize("template", [None, "{{ messages[0].content }}", "User: {{ messages[0].content }}"])
@pytest.mark.parametrize("prompts", [None, "One\nTwo\nThree"])
def test_a_target_without_turns_still_trains(target, options, tmp_path, template, prompts):
    path = Path(model := copy_model(target, tmp_path / "base"), "chat_template.jinja")
    path.write_text(template) if template else path.unlink()
    (tmp_path / "prompts").write_text(prompts or "")
    assert train(options, target_model=model, prompts=prompts and str(tmp_path / "prompts")).chains > 0


def test_held_out_prompts_are_never_trained_on_and_long_ones_are_cut(caplog):
    prompts = [FilePrompt("", f"{n} " + "word " * n) for n in range(20)]
    requests = PromptRequests(load_tokenizer(ModelFiles(TARGET)), prompts, 64, seed=0)
    turns = {held: [requests[n].turns[0] for n in range(200) if requests[n].held_out == held] for held in (False, True)}
    training, held_out = ({turn.given for turn in each} for each in turns.values())
    assert (len(training), len(held_out), len(training | held_out)) == (17, 3, 20)
    assert max(map(len, training)) == 32 and len({given[-2:] for given in training}) == 1
    assert caplog.text.count("prompts are cut to 28 tokens") == 1
    greedy = [turn.given for turn in turns[False] if turn.sampling.temperature == 0]
    assert len(greedy) == len(set(greedy)) > 0


def test_the_budget_is_kept_over_attempts(options, monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(folder, "time", clock)

    def tick(calls):
        clock.now += 1

    passes = after_calls(monkeypatch, Scheduler, "run", tick)
    steps = after_calls(monkeypatch, Distillation, "step", tick)
    options = replace(options, minutes=3, max_texts=None, max_epochs=1000, max_num_seqs=16)
    interrupt(monkeypatch, options, Distillation, "step", 40)
    lost = len(passes) + len(steps) - record(options)["seconds"]
    clock.now += 1000
    train(options)
    assert len(passes) == 90 and 0 <= lost <= 30
    assert 178 <= record(options)["seconds"] == len(passes) + len(steps) - lost <= 180


def test_the_disk_limit_ends_the_writing(options, monkeypatch):
    options = replace(options, max_texts=None, max_disk_gb=0.0005, max_num_seqs=2)
    interrupt(monkeypatch, options, Distillation, "step", 1)
    texts = Texts(Path(options.output, "unfinished"))
    assert 5e5 <= texts.bytes <= 5e5 + 2 * max(path.stat().st_size for path in texts.training)


def test_an_interrupted_run_resumes_where_it_was(options, monkeypatch, caplog):
    options = replace(options, max_epochs=4, max_num_seqs=2)
    scratch = Path(options.output, "unfinished")
    interrupt(monkeypatch, options, Texts, "add", 5)
    first = {path: path.stat().st_mtime_ns for path in scratch.iterdir()}
    (scratch / "text-00000099.safetensors.partial").write_text("cut off")
    interrupt(monkeypatch, options, Distillation, "step", 40)
    assert len(first) == 5 and all(path.stat().st_mtime_ns == written for path, written in first.items())
    assert 12 <= len(Texts(scratch)) <= 16 and not Path(options.output, "config.json").exists()

    with pytest.raises(ConfigError, match="unfinished run whose --method is eagle3, not medusa"):
        train(options, method="medusa")
    saved = load_file(scratch / "weights.safetensors")["fc.weight"].clone()
    monkeypatch.setattr(METHODS["eagle3"], "learning_rate", 0.0)
    passes = after_calls(monkeypatch, Scheduler, "run", int)
    steps = after_calls(monkeypatch, Distillation, "step", int)
    with caplog.at_level(logging.INFO):
        train(options)
    assert "resuming" in caplog.text and not passes and 24 <= len(steps) <= 33
    assert torch.equal(load_file(Path(options.output, "model.safetensors"))["fc.weight"], saved)


def test_a_failed_save_leaves_no_model_and_can_be_resumed(options, monkeypatch):
    def full_disk(tensors, path, metadata):
        save_file(tensors, path, metadata)
        if path.name.startswith("model."):
            raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(ConfigError, match=r"cannot write .*No space left"):
        patch.setattr(folder, "save_file", full_disk)
        train(options)
    assert not {"model.safetensors", "config.json"} & {path.name for path in Path(options.output).iterdir()}
    train(options)
    assert record(options)["finished"]


@pytest.mark.parametrize("name", ["config.json", "notes.txt", "training.json"])
def test_a_foreign_folder_is_left_alone(options, name):
    Path(options.output).mkdir()
    Path(options.output, name).write_text("{}")
    with pytest.raises(ConfigError, match="is not empty, and train did not make it"):
        train(options)
    assert [(path.name, path.read_text()) for path in Path(options.output).iterdir()] == [(name, "{}")]


def test_a_finished_or_busy_folder_is_refused(options):
    with folder.open_run(options.output, {}, time.monotonic()), pytest.raises(ConfigError, match="another run"):
        train(options)
    train(options)
    with pytest.raises(ConfigError, match="holds a finished head"):
        train(options)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"target_model": None}, "needs --target-model and --output"),
        ({"target_model": "./missing"}, "model folder ./missing does not exist"),
        ({"output": __file__}, "is a file"),
        ({"output": f"{__file__}/head"}, "cannot use --output"),
        ({"minutes": 0}, "--minutes must be above 0"),
        ({"minutes": math.nan}, "--minutes must be above 0"),
        ({"minutes": 1e-9}, "too few to train on and to hold out: raise --minutes"),
        ({"prompts": "missing.jsonl"}, "cannot read missing.jsonl"),
        ({"device": "abacus"}, "cannot use --device abacus"),
    ],
)
def test_bad_flags_are_refused_by_name(options, changes, cause):
    with pytest.raises(ConfigError, match=cause):
        train(options, **changes)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("same\nsame\n", "two different prompts"),
        ('{"prompt": "a"}\n{"text": "b"}', "line 2"),
        ('{"prompt": "a"}\n{"prompt": "cut \\ud83d"}', "lone surrogate"),
    ],
)
def test_a_bad_prompt_file_is_refused_before_a_folder_is_made(options, tmp_path, text, cause):
    (path := tmp_path / "prompts").write_text(text)
    with pytest.raises(ConfigError, match=cause):
        train(options, prompts=str(path))
    assert not Path(options.output).exists()


def test_the_command_fails_with_one_line(tmp_path):
    (tmp_path / "thesis.tex").touch()
    assert "is not empty" in error_line(
        run_forked("draftwire-draft", "train", "--target-model", TARGET, "--output", tmp_path)
    )


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5_moe"])
def test_a_head_trains_and_drafts_for_the_text_model_inside_another(cluster, options, tmp_path_factory, family):
    model = make_family(family, tmp_path_factory)
    train(options, target_model=model)
    target, request = cluster.target(model, private=True), {"seed": 1, "max_tokens": 20, "ignore_eos": True}
    drafted = cluster.client(target, cluster.drafter(options.output, private=True), num_speculative_tokens=2)
    result = drafted.complete(PROMPTS[0], **request)
    assert result.token_ids == cluster.client(target).complete(PROMPTS[0], **request).token_ids
    assert result.finish.acceptance.draft_tokens > 10


def test_a_special_tokens_spelling_in_a_prompt_stays_text():
    (turn,) = PromptRequests(load_tokenizer(ModelFiles(TARGET)), [FilePrompt("", "a<|eos|>")] * 2, 64, 0)[0].turns
    assert turn.given == (256, 259, *b"a<|eos|>", EOS, 260)


def test_a_prompts_system_message_is_kept_and_a_long_chat_keeps_its_question():
    bundle = load_tokenizer(ModelFiles(TARGET))
    messages = [{"role": "system", "content": "Always be brief. " * 4}, {"role": "user", "content": "Why?"}]
    prompts = [FilePrompt("", "Why?", {"messages": messages})] * 2
    whole, cut = (PromptRequests(bundle, prompts, longest, 0)[0].turns[0].given for longest in (256, 32))
    assert b"Always be brief. " * 4 in bytes(token % 256 for token in whole)
    assert cut == whole[:1] + whole[-15:]


def test_a_finished_run_leaves_only_the_head_even_if_it_was_stopped_at_its_end(options):
    train(options, max_texts=4)
    head = ["config.json", "model.safetensors", "training.json"]
    assert sorted(path.name for path in Path(options.output).iterdir()) == head
    Path(options.output, "unfinished").mkdir()
    with pytest.raises(ConfigError, match="holds a finished head"):
        train(options)
    assert sorted(path.name for path in Path(options.output).iterdir()) == head
