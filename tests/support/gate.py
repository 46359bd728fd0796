import threading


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
