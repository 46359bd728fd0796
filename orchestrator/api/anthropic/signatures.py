"""A thought that the client asked not to see travels in its block's signature, so that the next turn has it."""

import base64

from draftwire.errors import InvalidRequestError

_PREFIX = "thought:"


def signature_of(thought: str) -> str:
    return _PREFIX + base64.b64encode(thought.encode()).decode()


def thought_in(signature: object, where: str) -> str:
    """Empty for another service's signature, which only that service can read."""
    if not isinstance(signature, str) or not signature.startswith(_PREFIX):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        raise InvalidRequestError(f"{where}: the signature of a thinking block has been changed") from None
