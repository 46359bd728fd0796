"""Whatever remembers text does so for one scope, within which no reuse is lost."""

import secrets
from types import SimpleNamespace

import httpx
import pytest

from draftwire.client import Client
from draftwire.engine.runners.paged import PagedRunner
from draftwire.errors import FatalRequestError
from draftwire.sampling import Opening, SamplingParams
from orchestrator.fatal_requests import FatalRequests
from orchestrator.replicas.routing import Router
from tests.support.cluster import ANY_PORT, drafter_load, eventually
from tests.support.models import FIXTURES

KEYS = ["first-key", "second-key"]


def opening(salt):
    return Opening(tuple(range(64)), 64, SamplingParams(), frozenset(), 100, cache_salt=salt)


@pytest.mark.parametrize(
    ("scope", "shared"),
    [("user", {"same"}), ("client", {"same", "user"}), ("server", {"same", "user", "key"})],
)
def test_a_guess_at_a_prompt_is_confirmed_only_within_its_scope(cluster, scope, shared):
    server, prompt = cluster.orchestrator(api_key=KEYS, cache_scope=scope), secrets.token_hex(24)

    def cached(key=KEYS[0], **options):
        with Client(server.address, api_key=key) as client:
            return client.complete(prompt, max_tokens=1, **{"user": "ann", **options}).finish.usage.cached_tokens

    assert not cached()
    guesses = {"user": cached(user="bob"), "key": cached(KEYS[1]), "salt": cached(cache_salt="x"), "same": cached()}
    assert {name for name, tokens in guesses.items() if tokens} == shared


def test_one_machine_shares_its_cache_between_the_apis_and_with_no_other(cluster):
    server, prompt = cluster.orchestrator(http=ANY_PORT), secrets.token_hex(24)

    def cached(address):
        with httpx.Client(transport=httpx.HTTPTransport(local_address=address), timeout=60) as http:
            reply = http.post(f"{server.url}/v1/completions", json={"prompt": prompt, "max_tokens": 1})
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    Client(server.address).complete(prompt, max_tokens=1)
    assert (cached("127.0.0.2"), cached("127.0.0.1")) == (0, 32)


def test_stored_outputs_are_drafted_for_the_same_user_and_model_alone(cluster, other_model):
    drafter = cluster.drafter("suffix", private=True, suffix_store_tokens=1000)
    client = cluster.client([cluster.target(), cluster.target(other_model)], drafter, num_speculative_tokens=4)
    first, second = (part.model.name for part in client.info().models)

    def complete(prompt="Hi", **options):
        result = client.complete(prompt, seed=1, max_tokens=40, ignore_eos=True, **{"model": first, **options})
        eventually(lambda: not drafter_load(drafter).open_sequences)
        return result

    unaided = complete(model=second, user="carol").finish.acceptance
    accepted = [complete(user=user).finish.acceptance.accepted_tokens for user in ("ann", "bob", "ann")]
    assert accepted[0] == accepted[1] < 10 and accepted[2] > 20
    assert complete(model=second, user="ann").finish.acceptance == unaided


def test_recurrent_states_are_scoped_too(cluster):
    client, prompt = cluster.client(cluster.target(str(FIXTURES / "mtp-qwen3-5"))), secrets.token_hex(24)
    usages = [client.complete(prompt, max_tokens=1, user=user).finish.usage for user in ("ann", "bob", "ann")]
    assert [usage.cached_tokens for usage in usages] == [0, 0, 32]


def test_a_draft_models_prefixes_are_scoped_too(cluster, monkeypatch):
    reused, open_sequence = [], PagedRunner.open

    def spy(runner, sequence, *arguments):
        open_sequence(runner, sequence, *arguments)
        reused.append(runner.length(sequence))

    client, prompt = cluster.client(drafter=cluster.drafter(), num_speculative_tokens=2), secrets.token_hex(24)
    monkeypatch.setattr(PagedRunner, "open", spy)
    for user in ("ann", "bob", "ann"):
        client.complete(prompt, max_tokens=4, ignore_eos=True, user=user)
    assert [tokens > 0 for tokens in reused] == [False] * 4 + [True] * 2  # each request opens one on either service


def test_a_guess_is_not_routed_to_the_replica_that_has_the_prompt():
    router, first, second = Router(), SimpleNamespace(address="1", load=0), SimpleNamespace(address="2", load=1)
    assert router.choose([first, second], opening(b"a")) is first
    first.load = 2
    assert [router.choose([first, second], opening(salt)) for salt in (b"b", b"a")] == [second, first]


def test_a_fatal_request_is_refused_only_in_its_own_scope():
    fatal = FatalRequests()
    own, guess = (SimpleNamespace(opening=lambda salt=salt: opening(salt)) for salt in (b"a", b"b"))
    fatal.add(own)
    fatal.check(guess)
    with pytest.raises(FatalRequestError):
        fatal.check(own)
