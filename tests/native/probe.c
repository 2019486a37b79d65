/* An extension that calls cupy_pools.h the way native libraries do. */
#include <cupy_pools.h>
#include <pthread.h>
#include <signal.h>
#include <sys/wait.h>

void *allocate_per_thread(PyObject *pool, size_t size); /* in another file */

typedef struct {
    PyObject *pool;
    Py_ssize_t size, stream;
    int device, rounds, fills, faults;
    void **addresses;
    pthread_t thread;
} Job;

static PyObject *pool_or_null(PyObject *pool) { return pool == Py_None ? NULL : pool; }

static PyObject *address_or_error(void *address) {
    if (address != NULL) return PyLong_FromVoidPtr(address);
    return PyErr_Format(PyExc_MemoryError, "%s", cupy_pools_last_error());
}

static PyObject *allocate(PyObject *self, PyObject *args, PyObject *keywords) {
    static char *names[] = {"pool", "size", "stream", "device", NULL};
    PyObject *pool;
    unsigned long long size;
    Py_ssize_t stream = 0;
    int device = CUPY_POOLS_CURRENT_DEVICE;
    void *address;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "OK|ni", names, &pool, &size, &stream,
                                     &device))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    address = cupy_pools_allocate(pool_or_null(pool), size, device, (cupy_pools_stream)stream);
    Py_END_ALLOW_THREADS
    return address_or_error(address);
}

static PyObject *deallocate(PyObject *self, PyObject *args) {
    Py_ssize_t address, stream = 0;
    if (!PyArg_ParseTuple(args, "n|n", &address, &stream)) return NULL;
    if (cupy_pools_deallocate((void *)address, (cupy_pools_stream)stream) == 0) Py_RETURN_NONE;
    return PyErr_Format(PyExc_ValueError, "%s", cupy_pools_last_error());
}

static PyObject *last_error(PyObject *self, PyObject *unused) {
    return PyUnicode_FromString(cupy_pools_last_error());
}

static PyObject *per_thread(PyObject *self, PyObject *pool) {
    return address_or_error(allocate_per_thread(pool, 512));
}

static void *work(void *argument) {
    Job *job = argument;
    cupy_pools_stream stream = (cupy_pools_stream)job->stream;
    for (int round = 0; round < job->rounds; round++) {
        Job **memory = cupy_pools_allocate(job->pool, job->size, job->device, stream);
        job->addresses[round] = memory;
        if (memory != NULL && job->fills) {
            *memory = job;
            sched_yield();
            job->faults += *(Job *volatile *)memory != job;
        }
        job->faults += memory == NULL || cupy_pools_deallocate(memory, stream) != 0;
    }
    return NULL;
}

/* Returns each thread's faults, and the addresses that it was given. */
static PyObject *churn(PyObject *self, PyObject *args, PyObject *keywords) {
    static char *names[] = {"pool", "size", "stream", "device", "fills", NULL};
    enum { THREADS = 4, ROUNDS = 50 };
    void *addresses[THREADS][ROUNDS];
    Job jobs[THREADS], job = {.device = CUPY_POOLS_CURRENT_DEVICE, .rounds = ROUNDS};
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "On|nip", names, &job.pool, &job.size,
                                     &job.stream, &job.device, &job.fills))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    for (int i = 0; i < THREADS; i++) {
        jobs[i] = job;
        jobs[i].addresses = addresses[i];
        if (pthread_create(&jobs[i].thread, NULL, work, &jobs[i]) != 0) abort();
    }
    for (int i = 0; i < THREADS; i++) pthread_join(jobs[i].thread, NULL);
    Py_END_ALLOW_THREADS
    PyObject *results = PyList_New(THREADS);
    for (int i = 0; i < THREADS; i++) {
        PyObject *seen = PyList_New(ROUNDS);
        for (int round = 0; round < ROUNDS; round++)
            PyList_SET_ITEM(seen, round, PyLong_FromVoidPtr(addresses[i][round]));
        PyList_SET_ITEM(results, i, Py_BuildValue("iN", jobs[i].faults, seen));
    }
    return results;
}

static PyObject *clean_up_after_error(PyObject *self, PyObject *pool) {
    PyErr_SetString(PyExc_KeyError, "pending");
    void *address = cupy_pools_allocate(pool, 512, CUPY_POOLS_CURRENT_DEVICE, NULL);
    if (cupy_pools_allocate(pool, (size_t)-1, CUPY_POOLS_CURRENT_DEVICE, NULL) != NULL ||
        cupy_pools_deallocate(address, NULL) != 0 || cupy_pools_deallocate(address, NULL) != -1)
        PyErr_SetString(PyExc_AssertionError, "a call had the wrong result");
    return NULL;
}

static PyObject *deallocate_interrupted(PyObject *self, PyObject *address) {
    raise(SIGINT);
    return PyLong_FromLong(cupy_pools_deallocate(PyLong_AsVoidPtr(address), NULL));
}

/* Returns whether a child that Python knows nothing of was turned away. */
static PyObject *fork_natively(PyObject *self, PyObject *pool) {
    void *address = cupy_pools_allocate(pool, 512, CUPY_POOLS_CURRENT_DEVICE, NULL);
    int status = -1;
    pid_t child = fork();
    if (child == 0)
        _exit(cupy_pools_allocate(pool, 512, CUPY_POOLS_CURRENT_DEVICE, NULL) != NULL ||
              cupy_pools_deallocate(address, NULL) != 0);
    waitpid(child, &status, 0);
    cupy_pools_deallocate(address, NULL);
    return PyBool_FromLong(status == 0);
}

static Job lingering;
static char *kept;

static void *work_until_refused(void *unused) {
    void *address;
    while ((address = cupy_pools_allocate(lingering.pool, 512, -1, NULL)) != NULL)
        cupy_pools_deallocate(address, NULL);
    printf("thread: %s\n", cupy_pools_last_error());
    return NULL;
}

static void after_python(void) {
    pthread_join(lingering.thread, NULL);
    printf("kept: %s\n", kept);
    printf("deallocate: %d\n", cupy_pools_deallocate(kept, NULL));
    printf("refused: %d\n", cupy_pools_allocate(lingering.pool, 512, -1, NULL) == NULL);
}

static PyObject *outlive_python(PyObject *self, PyObject *pool) {
    lingering.pool = pool;
    kept = strcpy(cupy_pools_allocate(pool, 512, -1, NULL), "intact");
    if (pthread_create(&lingering.thread, NULL, work_until_refused, NULL) != 0) abort();
    atexit(after_python);
    Py_RETURN_NONE;
}

#define WITH_KEYWORDS(name) \
    {#name, (PyCFunction)(void (*)(void))name, METH_VARARGS | METH_KEYWORDS, NULL}

static PyMethodDef methods[] = {
    WITH_KEYWORDS(allocate),
    WITH_KEYWORDS(churn),
    {"deallocate", deallocate, METH_VARARGS, NULL},
    {"last_error", last_error, METH_NOARGS, NULL},
    {"per_thread", per_thread, METH_O, NULL},
    {"clean_up_after_error", clean_up_after_error, METH_O, NULL},
    {"deallocate_interrupted", deallocate_interrupted, METH_O, NULL},
    {"fork_natively", fork_natively, METH_O, NULL},
    {"outlive_python", outlive_python, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "probe", .m_methods = methods};

PyMODINIT_FUNC PyInit_probe(void) {
    /* Before the import, a call must fail and say why. */
    void *early = cupy_pools_allocate(NULL, 1, CUPY_POOLS_CURRENT_DEVICE, NULL);
    const char *why = early == NULL ? cupy_pools_last_error() : "";
    PyObject *made = cupy_pools_import() < 0 ? NULL : PyModule_Create(&module);
    if (made != NULL) PyModule_AddStringConstant(made, "early_error", why);
    return made;
}
