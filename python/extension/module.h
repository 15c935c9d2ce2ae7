/* What the files of the extension share. */
#ifndef TW_PYTHON_MODULE_H
#define TW_PYTHON_MODULE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "tensorweld/tensorweld.h"

PyObject *exception_of(const tw_error *error);

/* Sets an exception, and returns NULL. */
PyObject *raise_error(const tw_error *error);

/* Frees `text`. */
PyObject *string_or_error(char *text, const tw_error *error);

PyObject *none_or_error(bool succeeded, const tw_error *error);

/* The program's report for that many tokens, as JSON. */
PyObject *report_of(tw_program *program, int64_t tokens);

/* For whatever may take long, or wait for an engine. */
#define WITHOUT_GIL(statement)                                                                     \
    do {                                                                                           \
        PyThreadState *thread_ = PyEval_SaveThread();                                              \
        statement;                                                                                 \
        PyEval_RestoreThread(thread_);                                                             \
    } while (0)

/* Python holds a tw_KIND in a capsule. to_KIND is its converter. wrap_KIND makes the capsule, which
 * owns the object and keeps `owner` alive as its context; given no object, it raises `error`. */
#define DEFINE_HANDLE(kind)                                                                        \
    converter to_##kind;                                                                           \
    int to_##kind(PyObject *capsule, void *object) {                                               \
        return (*(tw_##kind **)object = PyCapsule_GetPointer(capsule, "tensorweld." #kind)) != 0;  \
    }                                                                                              \
    static void free_##kind(PyObject *capsule) {                                                   \
        tw_##kind##_free(PyCapsule_GetPointer(capsule, "tensorweld." #kind));                      \
        Py_XDECREF((PyObject *)PyCapsule_GetContext(capsule));                                     \
    }                                                                                              \
    static PyObject *wrap_##kind(tw_##kind *object, PyObject *owner, const tw_error *error) {      \
        if (!object) return raise_error(error);                                                    \
        PyObject *capsule = PyCapsule_New(object, "tensorweld." #kind, free_##kind);               \
        if (!capsule) return tw_##kind##_free(object), NULL;                                       \
        PyCapsule_SetContext(capsule, Py_XNewRef(owner));                                          \
        return capsule;                                                                            \
    }

typedef struct tensor_list {
    const tw_tensor *items;
    int count;
} tensor_list;

/* Converters for PyArg_ParseTuple. */
typedef int converter(PyObject *object, void *result);
converter to_engine, to_program, to_model, to_sampler, to_tensors;

bool read_integers(PyObject *tuple, int rank, int64_t *integers);
PyObject *list_names(const char *(*name_of)(int index));

/* From a list of pairs of bytes, which they point into. For the caller to free; NULL on failure. */
tw_option *read_options(PyObject *pairs, int *count);

typedef struct python_host {
    tw_host host;
    PyObject *callback;    /* borrowed; may be NULL */
    PyThreadState *thread; /* saved while the GIL is released */
    void (*openmp)(void (*work)(void *), void *argument, unsigned threads, unsigned flags);
    double last_look; /* for signals */
} python_host;

/* Releases the GIL, which a foreign call takes back while it lasts. If that or a signal handler
 * raises, the exception is set when python_host_leave returns. `openmp` is from find_openmp, or
 * NULL. */
void python_host_enter(python_host *host, PyObject *callback, void *openmp);
void python_host_leave(python_host *host);

/* The entry to the OpenMP runtime that this process has loaded, or NULL. */
void *find_openmp(void);

/* Steals `item`. Without one, it drops the list. */
PyObject *appended(PyObject *list, PyObject *item);

PyObject *lend_memory(void *data, size_t bytes);
PyObject *integer_list(const int64_t *integers, int count);

/* As _native.pyi's LentTensor. `inputs` may be NULL. */
PyObject *lend_tensors(const tw_tensor *tensors, const int *inputs, int count);

/* `object` has the methods of _runtime.ranks.Transport, and must outlive the engine. */
tw_transport python_transport(PyObject *object, int rank, int size);

extern PyMethodDef ARGMAX_METHODS[], ENCODER_METHODS[], ESTIMATE_METHODS[], GENERATE_METHODS[],
    GENERATOR_METHODS[], MODEL_METHODS[], ROUNDING_METHODS[], TOOLKIT_METHODS[], WATCH_METHODS[],
    WEIGHT_METHODS[];

#endif
