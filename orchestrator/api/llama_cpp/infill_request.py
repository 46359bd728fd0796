# ruff: noqa: RUF012  (pydantic copies a default)
"""The body of llama.cpp's /infill, as its editor plug-ins send it."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import Field

from draftwire.generation import Infill, Request, SourceFile
from orchestrator.api.bodies import Body, Items, Json, Strict

# The steps that `samplers` may leave out, with the values at which they do nothing.
_OFF: dict[str, Json] = {
    "temperature": {"temperature": 1.0},
    "top_k": {"top_k": 0},
    "top_p": {"top_p": 1.0},
    "min_p": {"min_p": 0.0},
    "penalties": {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0},
}
# llama.cpp's `infill` step keeps only the few tokens that are nearly as likely as the best, and so does this.
_INFILL_MIN_P = 0.5

# The last four do nothing at the only values that their fields may have here.
Step = Literal["temperature", "top_k", "top_p", "min_p", "penalties", "infill", "dry", "top_n_sigma", "typ_p", "xtc"]


class ExtraFile(Strict):
    ignored = frozenset({"time"})  # at which the plug-in picked it

    text: str
    filename: str = "tmp"


class InfillBody(Body):
    ignored = Body.ignored | {"t_max_prompt_ms", "n_cache_reuse", "n_keep", "sse_ping_interval"}
    synonyms = Body.synonyms | {"n_cmpl": "n"}

    input_prefix: str
    input_suffix: str
    input_extra: Items[ExtraFile] = []
    prompt: str = ""  # the cursor's line, up to the cursor
    n_indent: int = Field(0, ge=0, lt=2**31)
    t_max_predict_ms: int = Field(0, lt=2**31)
    samplers: Items[Step] | None = None
    return_tokens: bool = False
    response_fields: Items[str] = Field([], max_length=64)

    def requests(self) -> list[Request]:
        infill = Infill(
            prefix=self.input_prefix + self.prompt,
            suffix=self.input_suffix,
            files=[SourceFile(file.filename, file.text) for file in self.input_extra],
            min_indent=self.n_indent,
            max_milliseconds=max(self.t_max_predict_ms, 0),
        )
        request = self.request(infill, self.max_tokens, logprobs=None)
        return [
            replace(
                request,
                sampling=self._with_steps(request.sampling),
                echo=self.max_tokens == 0,  # a plug-in sends its files ahead like that, to have them in the cache
                truncate_prompt_tokens=self.truncate_prompt_tokens or -1,
            )
        ]

    def _with_steps(self, given: Any) -> Any:
        if self.samplers is None:
            return given
        sampling = dict(given)
        for step, neutral in _OFF.items():
            if step not in self.samplers:
                sampling |= neutral
        if "infill" in self.samplers:
            sampling["min_p"] = max(sampling.get("min_p", 0.0), _INFILL_MIN_P)
        return sampling
