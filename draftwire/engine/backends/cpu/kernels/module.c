/* The Python face of the kernels. It takes raw addresses, so its one caller, cpu_program.py, checks shapes. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <string.h>

#include "program.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

typedef unsigned long long address;
#define POINTER(value) ((void *)(uintptr_t)(value))

struct instruction_set {
    const char *name;
    int (*run)(const struct op *, size_t, const struct pass *);
};

static struct instruction_set supported[4]; /* the fastest first */
static int supported_count;

static void detect(void) {
    supported_count = 0;
#if defined(__x86_64__)
    unsigned eax, ebx, ecx = 0, edx;
    __get_cpuid(1, &eax, &ebx, &ecx, &edx);
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && ecx & bit_F16C) {
        if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
            __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni"))
            supported[supported_count++] = (struct instruction_set){"avx512", run_avx512};
#if defined(HAS_AVXVNNI)
        if (__get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax & bit_AVXVNNI)
            supported[supported_count++] = (struct instruction_set){"avxvnni", run_avxvnni};
#endif
        supported[supported_count++] = (struct instruction_set){"avx2", run_avx2};
    }
#elif defined(__aarch64__) && defined(__linux__)
#if defined(HAS_I8MM) && defined(HWCAP2_I8MM)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP && getauxval(AT_HWCAP2) & HWCAP2_I8MM)
        supported[supported_count++] = (struct instruction_set){"i8mm", run_i8mm};
#endif
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) supported[supported_count++] = (struct instruction_set){"dotprod", run_dotprod};
#elif defined(__ARM_FEATURE_DOTPROD)
    supported[supported_count++] = (struct instruction_set){"dotprod", run_dotprod};
#endif
    supported[supported_count++] = (struct instruction_set){"portable", run_portable};
}

static PyObject *instruction_sets(PyObject *module, PyObject *unused) {
    PyObject *names = PyList_New(supported_count);
    for (int i = 0; names && i < supported_count; i++) PyList_SetItem(names, i, PyUnicode_FromString(supported[i].name));
    return names;
}

static void close_pool(PyObject *capsule) { pool_destroy(PyCapsule_GetPointer(capsule, "pool")); }

static PyObject *create_pool(PyObject *module, PyObject *args) {
    int threads;
    if (!PyArg_ParseTuple(args, "i", &threads)) return NULL;
    if (threads < 1) return PyErr_Format(PyExc_ValueError, "a pool needs at least one thread, not %d", threads);
    struct pool *pool = pool_create(threads);
    return pool ? PyCapsule_New(pool, "pool", close_pool) : PyErr_NoMemory();
}

static PyObject *bind_worker(PyObject *module, PyObject *args) {
    PyObject *capsule;
    int worker;
    const char *mask;
    Py_ssize_t mask_bytes;
    if (!PyArg_ParseTuple(args, "Oiy#", &capsule, &worker, &mask, &mask_bytes)) return NULL;
    struct pool *pool = PyCapsule_GetPointer(capsule, "pool");
    return pool ? PyBool_FromLong(pool_bind(pool, worker, mask, mask_bytes)) : NULL;
}

enum field_type { INTEGER, REAL, ADDRESS };

#define FIELD(name) \
    {#name, offsetof(struct op, name), _Generic((struct op){0}.name, int: INTEGER, float: REAL, default: ADDRESS)}

static const struct field {
    const char *name;
    size_t offset;
    enum field_type type;
} fields[] = {
    FIELD(weights), FIELD(bias), FIELD(format), FIELD(gated), FIELD(eps), FIELD(query_norm), FIELD(key_norm),
    FIELD(expert_scales),
    FIELD(cache), FIELD(heads), FIELD(window), FIELD(mask), FIELD(scale), FIELD(cap), FIELD(alpha), FIELD(limit),
    FIELD(first), FIELD(width), FIELD(query_rotary), FIELD(key_rotary), FIELD(unrotated), FIELD(experts), FIELD(chosen),
    FIELD(inner), FIELD(groups), FIELD(kept_groups), FIELD(sigmoid), FIELD(normalize), FIELD(history), FIELD(key_heads),
    FIELD(key_size), FIELD(value_size), FIELD(down_format), FIELD(strips), FIELD(strip_bytes),
    FIELD(up_format), FIELD(first_item), FIELD(first_column), FIELD(dilation), FIELD(block), FIELD(channel_bias),
    FIELD(skips),
};

static PyObject *encode(PyObject *module, PyObject *args, PyObject *keywords) {
    struct op op = {0};
    int kind;
    if (!PyArg_ParseTuple(args, "iiiiii", &kind, &op.source, &op.result, &op.other, &op.inputs, &op.outputs)) return NULL;
    op.kind = kind;
    Py_ssize_t unknown = keywords ? PyDict_Size(keywords) : 0;
    for (const struct field *field = fields; unknown && field < fields + sizeof fields / sizeof *fields; field++) {
        PyObject *value = PyDict_GetItemString(keywords, field->name);
        if (!value) continue;
        void *place = (char *)&op + field->offset;
        if (field->type == INTEGER) *(int *)place = PyLong_AsLong(value);
        else if (field->type == REAL) *(float *)place = PyFloat_AsDouble(value);
        else memcpy(place, &(void *){PyLong_AsVoidPtr(value)}, sizeof(void *));
        if (PyErr_Occurred()) return NULL;
        unknown--;
    }
    if (unknown) return PyErr_Format(PyExc_TypeError, "not all of %R are fields of an operation", keywords);
    return PyBytes_FromStringAndSize((const char *)&op, sizeof op);
}

static PyObject *run(PyObject *module, PyObject *args) {
    struct pass pass = {0};
    PyObject *pool;
    int set, failed;
    const char *program;
    Py_ssize_t program_bytes;
    address buffers, caches = 0, segments = 0, tables = 0, positions = 0, rotations = 0, recurrences = 0;
    if (!PyArg_ParseTuple(args, "Oiy#iK|K(KiKKKi)(Kii)", &pool, &set, &program, &program_bytes, &pass.rows, &buffers,
                          &caches, &segments, &pass.segment_count, &tables, &positions, &rotations,
                          &pass.rotation_width, &recurrences, &pass.history, &pass.columns))
        return NULL;
    if (!(pass.pool = PyCapsule_GetPointer(pool, "pool"))) return NULL;
    if (set < 0 || set >= supported_count) return PyErr_Format(PyExc_ValueError, "no instruction set %d", set);
    if (pass.rows < 1) Py_RETURN_NONE;
    pass.buffers = POINTER(buffers);
    pass.caches = POINTER(caches);
    pass.segments = POINTER(segments);
    pass.tables = POINTER(tables);
    pass.positions = POINTER(positions);
    pass.rotations = POINTER(rotations);
    pass.recurrences = POINTER(recurrences);
    Py_BEGIN_ALLOW_THREADS
    pool_lock(pass.pool);
    failed = supported[set].run((const struct op *)program, program_bytes / sizeof(struct op), &pass);
    pool_unlock(pass.pool);
    Py_END_ALLOW_THREADS
    if (failed) return PyErr_NoMemory();
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"instruction_sets", instruction_sets, METH_NOARGS, NULL},
    {"create_pool", create_pool, METH_VARARGS, NULL},
    {"bind_worker", bind_worker, METH_VARARGS, NULL},
    {"encode", (PyCFunction)(void (*)(void))encode, METH_VARARGS | METH_KEYWORDS, NULL},
    {"run", run, METH_VARARGS, NULL},
    {0},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    detect();
    PyObject *module = PyModule_Create(&definition);
#define EXPORT(name) (PyModule_AddIntConstant(module, #name, name) == 0)
    if (module && !(EXPORT(STRIP) && EXPORT(GROUP) && EXPORT(PAGE) && EXPORT(FLOAT32) && EXPORT(FLOAT16) &&
                    EXPORT(BFLOAT16) && EXPORT(INT8) && EXPORT(INT4) && EXPORT(CAUSAL) && EXPORT(BLOCK_CAUSAL) &&
                    EXPORT(IMAGE_FULL) && EXPORT(ACTIVATE) && EXPORT(CLAMP) && EXPORT(GELU) &&
                    EXPORT(BLOCK_FULL) && EXPORT(LINEAR) && EXPORT(NORM) && EXPORT(CONCAT) && EXPORT(STORE) &&
                    EXPORT(ATTEND) && EXPORT(COLUMNS) && EXPORT(ADD) && EXPORT(SCALE) && EXPORT(GATE) &&
                    EXPORT(EXPERTS) && EXPORT(DELTA_RULE) && EXPORT(SILU) && EXPORT(GELU_TANH) &&
                    EXPORT(CLAMPED_SILU) && EXPORT(SIGMOID) && EXPORT(BLOCK) && EXPORT(FLOAT8) &&
                    EXPORT(MXFP4) && EXPORT(NVFP4) && EXPORT(IQ4_NL) && EXPORT(IQ4_XS) && EXPORT(IQ3_S) &&
                    EXPORT(MEAN) && EXPORT(CONVOLVE) && EXPORT(HIDE_BLOCKS) && EXPORT(IDENTITY) && EXPORT(RELU) &&
                    EXPORT(SIGMOID_OF_ROOT) && EXPORT(EACH_HEAD) &&
                    EXPORT(GROUPED) && EXPORT(K_QUANT) && EXPORT(SPAN) && EXPORT(EMBED)))
        Py_CLEAR(module);
    return module;
}
