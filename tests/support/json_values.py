"""Arbitrary JSON for property tests, leaning towards the words that our parsers look for."""

import json

from hypothesis import strategies as st

WORDS = (
    "role content type text function name arguments tool_calls user assistant $ref $defs # #/$defs/a #/0 a 1 <|eos|>"
)

words = st.sampled_from(WORDS.split()) | st.text(max_size=4)
scalars = st.none() | st.booleans() | st.integers(-2, 300) | st.integers() | st.floats() | words | st.just(10**400)
json_values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3), max_leaves=8
)
json_texts = json_values.map(json.dumps)
