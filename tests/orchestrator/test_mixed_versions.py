"""With services that announce only some of what is new, as older ones do."""

import pytest

from draftwire.rpc.model_service import ModelServicer
from target_service.server import TargetServicer
from tests.orchestrator.test_load import ask_mixed


@pytest.mark.parametrize("lacking", [{"batch"}, {"lead"}, {"batch", "lead"}], ids=["batch", "lead", "both"])
def test_the_output_is_the_same(cluster, monkeypatch, lacking):
    plain = cluster.client()
    expected = [ask_mixed(plain, index) for index in (1, 2, 7)]
    start = TargetServicer.__init__

    def start_older(self):
        start(self)
        self.features -= lacking

    monkeypatch.setattr(TargetServicer, "__init__", start_older)
    if "batch" in lacking:
        monkeypatch.setattr(ModelServicer, "carry_in_batches", lambda *arguments: None)
    client = cluster.client(cluster.target(private=True), cluster.drafter(private=True))
    assert [ask_mixed(client, index) for index in (1, 2, 7)] == expected
    assert client.complete("Hi", max_tokens=20, ignore_eos=True, num_speculative_tokens=3).finish.acceptance.drafts
