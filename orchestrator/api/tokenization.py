# ruff: noqa: RUF012  (pydantic copies a default)
"""vLLM's /tokenize and /detokenize."""

from draftwire.errors import require, require_at_most
from draftwire.generation import Prompt
from draftwire.limits import MAX_READ_TOKENS
from draftwire.tree import validate_tokens
from orchestrator.api.bodies import Items, Json, Strict
from orchestrator.api.openai.messages import chat_request
from orchestrator.api.openai.schemas import ChatBody
from orchestrator.replicas.identities import ServedModel


class TokenizeBody(ChatBody):
    messages: Items[Json] = []
    prompt: str | None = None
    return_token_strs: bool = False

    def as_prompt(self) -> Prompt:
        require((self.prompt is None) == bool(self.messages), "give either prompt or messages")
        return chat_request(self).prompt if self.prompt is None else self.prompt

    def answer(self, prompt: Prompt, model: ServedModel) -> Json:
        tokens = tokenize(prompt, model, self.add_special_tokens)
        pieces = list(map(model.vocabulary.tokenizer.id_to_token, tokens)) if self.return_token_strs else None
        context = model.target.model.max_model_len
        return {"count": len(tokens), "max_model_len": context, "tokens": tokens, "token_strs": pieces}


class DetokenizeBody(Strict):
    model: str | None = None
    tokens: Items[int]

    def answer(self, model: ServedModel) -> Json:
        require_at_most(_most_tokens(model), self.tokens, "tokens")
        validate_tokens(self.tokens, model.target.model.vocab_size, "tokens")
        return {"prompt": model.vocabulary.decode(self.tokens)}


def tokenize(prompt: Prompt, model: ServedModel, add_special_tokens: bool | None = None) -> list[int]:
    """Past the context too, since whether a prompt fits is what a client wants to find out."""
    return model.vocabulary.encode(prompt, _most_tokens(model), add_special_tokens)


def _most_tokens(model: ServedModel) -> int:
    return max(model.target.model.max_model_len, MAX_READ_TOKENS)
