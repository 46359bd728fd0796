"""From a pass's output to tokens: who samples, and the walk along a proposal."""

from collections.abc import Sequence

from draftwire.engine.runner import Draw
from draftwire.engine.sampling.sampler import Logits, Sampler, token_logprobs
from draftwire.errors import DraftwireError
from draftwire.sampling import Opening
from draftwire.tree import ROOT, TokenTree
from draftwire.verdict import Verdict


def walk(tree: TokenTree, logits: Logits, sampler: Sampler, drawn: Sequence[int] | None = None) -> Verdict:
    """Sample at each node, and go on while a child holds the sampled token.

    `logits` are [1 + nodes, vocabulary], the root's first. The proposal decides how far the walk goes, and has no
    say in any token. `drawn` takes the place of the logits when the runner has sampled at every node.
    """
    accepted, tokens, logprobs = [], [], []
    node: int | None = ROOT
    while node is not None and not sampler.finished:
        tokens.append(token := sampler.sample(logits[node + 1]) if drawn is None else drawn[node + 1])
        if token < 0:
            raise DraftwireError("the model's logits are not finite")
        if (alternatives := sampler.opening.sampling.logprobs) is not None:
            logprobs.append(token_logprobs(logits[node + 1], token, alternatives))
        sampler.commit(token)
        if (node := tree.child(node, token)) is not None:
            accepted.append(node)
    return Verdict(tuple(accepted), tuple(tokens), tuple(logprobs))


def draw_for(opening: Opening, committed: int, tree: TokenTree) -> Draw | None:
    """A draw at every node, unless the host needs the logits: to alter them, or to report them."""
    params = opening.sampling
    too_short = committed - opening.prompt_length < params.min_tokens
    if params.penalized or too_short or params.logit_bias or opening.constrained or params.logprobs is not None:
        return None
    return Draw(params, [committed + depth for depth in (0, *tree.depths)])
