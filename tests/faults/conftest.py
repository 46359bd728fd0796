import threading

import pytest


class Gate:
    """A drafter's script that holds every stream at its second round, and so in mid-stream, until it is opened."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def __call__(self, tokens, budget):
        self.reached.set()
        self.opened.wait(300)
        return []

    def wait(self):
        assert self.reached.wait(120)


@pytest.fixture
def gate(cluster):
    gate = Gate()
    gate.flags = {"drafter": cluster.scripted(gate), "num_speculative_tokens": 1, "draft_timeout": 300}
    yield gate
    gate.opened.set()
