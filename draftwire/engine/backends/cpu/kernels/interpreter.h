/* Runs a program's operations in order. Each isa_*.c file includes this once, naming the function RUN. */
#include "attention.h"
#include "linear.h"

int RUN(const struct op *ops, size_t count, const struct pass *pass) {
    static int (*const kernels[])(const struct op *, const struct pass *) = {
        [LINEAR] = run_linear, [NORM] = run_norm, [CONCAT] = run_concat, [STORE] = run_store, [ATTEND] = run_attend,
    };
    for (size_t i = 0; i < count; i++)
        if (kernels[ops[i].kind](&ops[i], pass)) return -1;
    return 0;
}
