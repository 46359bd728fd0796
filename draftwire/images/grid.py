"""The three coordinates that a RoPE with several axes gives each token. Clients do without this, and its numpy."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from draftwire.images.spans import ImageSpan


def grid_positions(spans: Sequence[ImageSpan], positions: Sequence[int]) -> NDArray[np.intp]:
    """[positions, 3]: each one's time, row and column, which for text are all the same.

    An image's tokens share one time, and the text after it goes on from the image's longer side.
    """
    places, first = np.array(positions), min(positions)
    result, saved = places[:, None].repeat(3, axis=1), 0
    for span in spans:
        own = span.length - max(span.length // span.columns, span.columns)
        if span.stop <= first:
            saved += own
            continue
        inside = (places >= span.start) & (places < span.stop)
        rows, columns = np.divmod(places[inside] - span.start, span.columns)
        result[inside] -= (places[inside] - span.start)[:, None] - np.stack([0 * rows, rows, columns], axis=1)
        result[places >= span.stop] -= own
    result -= saved
    return result
