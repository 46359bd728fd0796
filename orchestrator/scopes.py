"""Who shares a cache. A hit can be seen from outside, so it would confirm one client's guess at another's text."""

import json
from dataclasses import replace

from draftwire.generation import Request
from orchestrator.replicas.identities import ServedModel


def scoped(request: Request, model: ServedModel, width: str) -> Request:
    """With its whole scope as its `cache_salt`. `width` is --cache-scope.

    The model is part of it, since a drafter may work for several, whose token ids and hidden states differ.
    """
    sharers = {"user": (request.client, request.user), "client": (request.client,), "server": ()}[width]
    salt = json.dumps([model.target.output_fingerprint, sharers, request.cache_salt])
    return replace(request, cache_salt=salt)
