/* What a core can do at best: read memory as one stream, and multiply and add in registers. */
#include <stddef.h>

#if defined(__AVX512F__)
enum { BYTES = 64 };
#elif defined(__AVX__)
enum { BYTES = 32 };
#else
enum { BYTES = 16 };
#endif

enum { LINE = 64, LOOKAHEAD = 8192, CHAINS = 12 };

typedef float floats __attribute__((vector_size(BYTES)));
typedef long longs __attribute__((vector_size(BYTES), aligned(1)));

static volatile float sink; /* keeps the compiler from dropping the work */

/* Returns the bytes read. */
double read_memory(const char *start, size_t bytes) {
    longs seen = {0};
    for (const char *line = start; line + LINE <= start + bytes; line += LINE) {
        __builtin_prefetch(line + LOOKAHEAD);
        for (int i = 0; i < LINE; i += BYTES) seen ^= *(const longs *)(line + i);
    }
    for (size_t i = 0; i < BYTES / sizeof(long); i++) sink = seen[i];
    return bytes;
}

/* Returns the float32 operations done. */
double multiply(size_t steps) {
    floats sums[CHAINS], factor = (floats){0} + (sink == 1 ? 0.25f : 0.5f);
    for (int i = 0; i < CHAINS; i++) sums[i] = factor + (float)i;
    for (size_t step = 0; step < steps; step++)
        _Pragma("GCC unroll 16") for (int i = 0; i < CHAINS; i++) sums[i] = sums[i] * factor + factor;
    for (int i = 1; i < CHAINS; i++) sums[0] += sums[i];
    for (size_t i = 0; i < BYTES / sizeof(float); i++) sink = sums[0][i];
    return 2.0 * steps * CHAINS * (BYTES / sizeof(float));
}
