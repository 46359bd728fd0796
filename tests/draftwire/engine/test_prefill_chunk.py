import pytest

from draftwire.engine.prefill_chunk import PrefillChunk


@pytest.mark.parametrize(
    ("pass_ms", "least", "most"),
    [(lambda rows: max(100, 18 * rows), 8, 16), (lambda rows: 8 + 0.04 * max(rows - 64, 0), 400, 512)],
    ids=["cpu", "gpu"],
)
def test_a_prompt_gets_the_rows_that_make_a_pass_three_times_as_long(pass_ms, least, most):
    chunk = PrefillChunk(2048)
    chunk.observe(2, 0, pass_ms(2))
    for _ in range(20):
        chunk.observe(2, chunk.rows(2), pass_ms(2 + chunk.rows(2)))
    assert least <= chunk.rows(2) <= most


def test_the_short_end_of_a_prompt_does_not_shrink_the_next_ones_share():
    chunk = PrefillChunk(2048)
    chunk.observe(2, 0, 8)
    chunk.observe(2, 20, 8)
    assert chunk.rows(2) == 256
