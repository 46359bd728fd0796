"""From a pass's output to tokens: who samples, and the walk along a proposal.

The host and a device round differently. So which of them samples follows from the request and the runner alone, and
never from a round or its proposal.
"""

from collections.abc import Sequence
from dataclasses import replace

from draftwire.engine.runner import Capabilities, Draw, HeldLogits, Output
from draftwire.engine.sampling.sampler import Logits, Sampler, token_logprobs
from draftwire.errors import DraftwireError
from draftwire.sampling import Opening, SamplingParams
from draftwire.tree import ROOT, TokenTree
from draftwire.verdict import TokenLogprobs, Verdict

_GREEDY = SamplingParams(temperature=0)


def walk(
    tree: TokenTree, logits: Logits, sampler: Sampler, drawn: Sequence[int] | None = None, output: Output | None = None
) -> Verdict:
    """Sample at each node, and go on while a child holds the sampled token.

    `logits` are [1 + nodes, vocabulary], the root's first. The proposal decides how far the walk goes, and has no
    say in any token. `drawn` takes the place of the logits when the runner has sampled at every node, and `output`
    has whatever else its draw asked for.
    """
    accepted, tokens, logprobs = [], [], []
    node: int | None = ROOT
    while node is not None and not sampler.finished:
        row = node + 1
        if output and output.held:
            token, report = _draw_held(output.held, row, sampler)
        elif drawn is not None:
            token, report = drawn[row], output.logprobs[row] if output and output.logprobs else None
        else:
            token, report = _sample(logits[row], sampler)
        if token < 0:
            raise DraftwireError("the model's logits are not finite, or every token is ruled out")
        tokens.append(token)
        if report:
            logprobs.append(report)
        sampler.commit(token)
        node = tree.child(node, token)
        if node is not None:
            accepted.append(node)
    return Verdict(tuple(accepted), tuple(tokens), tuple(logprobs))


def choose_draw(capabilities: Capabilities, sampler: Sampler, tree: TokenTree) -> Draw | None:
    """As much of the sampling as this runner can do."""
    if not capabilities.full_sampling:
        return draw_for(sampler.opening, len(sampler.tokens), tree) if capabilities.sampling else None
    if sampler.constraint:  # a mask is worth working out only for the nodes that the walk reaches
        return Draw(sampler.opening.sampling, (), later=True)
    return _reporting_draw(sampler, [(), *tree.paths])


def draw_for(opening: Opening, committed: int, tree: TokenTree) -> Draw | None:
    """For a runner that samples from temperature on: a draw at every node, unless the request ever needs more."""
    params = opening.sampling
    if params.penalized or params.min_tokens or params.logit_bias or opening.constrained or params.logprobs is not None:
        return None
    return Draw(params, [committed + depth for depth in (0, *tree.depths)])


def scoring_draw(capabilities: Capabilities, following: Sequence[int], alternatives: int) -> Draw | None:
    """For rows of a prompt, each of which is followed by one of these tokens."""
    if not capabilities.full_sampling:
        return None
    return Draw(_GREEDY, range(len(following)), logprobs=alternatives, given=following)


def prompt_scores(output: Output, following: Sequence[int], alternatives: int) -> Sequence[TokenLogprobs]:
    if output.logprobs:
        return output.logprobs
    return [token_logprobs(logits, token, alternatives) for logits, token in zip(output.logits, following, strict=True)]


def _sample(logits: Logits, sampler: Sampler) -> tuple[int, TokenLogprobs | None]:
    token, alternatives = sampler.sample(logits), sampler.opening.sampling.logprobs
    return token, None if alternatives is None else token_logprobs(logits, token, alternatives)


def _draw_held(held: HeldLogits, row: int, sampler: Sampler) -> tuple[int, TokenLogprobs | None]:
    allowed = sampler.constraint.allowed() if sampler.constraint else None
    picks = held.draw(row, replace(_reporting_draw(sampler, [()]), allowed=allowed))
    return picks.tokens[0], picks.logprobs[0] if picks.logprobs else None


def _reporting_draw(sampler: Sampler, paths: Sequence[Sequence[int]]) -> Draw:
    draw = sampler.draw(paths)
    return draw if draw.params.logprobs is None else replace(draw, logprobs=draw.params.logprobs)
