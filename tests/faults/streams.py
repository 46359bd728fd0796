"""Seeded requests that run in the background while something is done to their services."""

import random
import threading

from draftwire.errors import DraftwireError


def seeded_request(seed, prompt_tokens, max_tokens):
    """A prompt and its options. The penalty makes each token depend on state that a new target must rebuild."""
    prompt = random.Random(seed).choices(range(256), k=prompt_tokens)
    sampling = {"seed": seed, "temperature": 0.8, "repetition_penalty": 1.1}
    return prompt, {"max_tokens": max_tokens, "ignore_eos": True, **sampling}


class Stream:
    def __init__(self, client, request):
        self.request = request
        self.chunks = []
        self.error = None
        self._thread = threading.Thread(target=self._read, args=(client,), daemon=True)
        self._thread.start()

    @property
    def tokens(self):
        return [token for chunk in list(self.chunks) for token in chunk.token_ids]

    @property
    def running(self):
        return self._thread.is_alive()

    def wait(self):
        self._thread.join()
        return self

    def expected(self, reference):
        prompt, options = self.request
        return reference.complete(prompt, **options)

    def assert_undisturbed(self, reference):
        expected = self.expected(reference)
        assert self.wait().error is None, repr(self.error)
        assert self.tokens == expected.token_ids
        assert "".join(chunk.text for chunk in self.chunks) == expected.text

    def _read(self, client):
        prompt, options = self.request
        try:
            for chunk in client.generate(prompt, timeout=120, **options):
                self.chunks.append(chunk)
        except DraftwireError as error:
            self.error = error
