/* Prefetching weights, so that memory is read at an even pace, under the arithmetic.
 *
 * A processor's own prefetcher follows a stream only within a page, and runs few lines ahead of it. So one stream
 * leaves much of a core's bandwidth unused. We read several consecutive pages at once instead, each at that fraction
 * of the pace. They are staggered: the nearest page is almost complete, and the farthest has just begun. */
#pragma once

#include "vector.h"

enum {
    MEMORY_PAGE = 4096,
    MOST_STREAMS = 16,
    LEAST_LEAD = 2048, /* bytes between prefetching a line and reading it */
};

/* Call this each time that up to `bytes` more are read, with the `place` that reading has reached. */
INLINE void prefetch_ahead(const char *place, int bytes) {
    const int lines = divide_up(bytes, MOST_STREAMS * LINE), streams = divide_up(bytes, lines * LINE);
    const uintptr_t lead = (uintptr_t)place + LEAST_LEAD;
    const uint32_t within = lead % MEMORY_PAGE;
    const char *start = (const char *)(lead - within + within / streams);
    UNROLL for (int line = 0; line < lines; line++) UNROLL for (int stream = 1; stream <= streams; stream++)
        __builtin_prefetch(start + stream * (MEMORY_PAGE - MEMORY_PAGE / streams) + line * LINE, 0, 3);
}
