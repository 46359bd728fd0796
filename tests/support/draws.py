"""Draws as the services make them."""

from dataclasses import replace
from types import SimpleNamespace

from draftwire.engine.sampling.penalties import Penalties, draws_for
from draftwire.sampling import Opening, SamplingParams


def sampled_sequence(tokens=(1, 2), prompt_length=None, stop=(), bad_words=(), **params):
    opening = Opening(tuple(tokens), prompt_length or len(tokens), SamplingParams(**params), frozenset(stop), 999)
    opening = replace(opening, bad_words=bad_words)
    return SimpleNamespace(opening=opening, tokens=tokens, penalties=Penalties.of(opening, tokens))


def draws_after(sequences, paths=((),)):
    """For each sequence in turn, a draw after each of the paths. Each draw has a row of its own."""
    owners, all_paths = [each for each in sequences for _ in paths], list(paths) * len(sequences)
    return draws_for(owners, range(len(owners)), list(map(len, all_paths)), all_paths.__getitem__)
