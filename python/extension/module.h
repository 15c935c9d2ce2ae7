/* What the files of the extension share. */
#ifndef TW_PYTHON_MODULE_H
#define TW_PYTHON_MODULE_H

#include "host.h"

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
converter to_engine, to_program, to_model, to_tensors;

bool read_integers(PyObject *tuple, int rank, int64_t *integers);
PyObject *list_names(const char *(*name_of)(int index));

/* From a list of pairs of bytes, which they point into. For the caller to free; NULL on failure. */
tw_option *read_options(PyObject *pairs, int *count);

extern PyMethodDef ESTIMATE_METHODS[], GENERATE_METHODS[], MODEL_METHODS[], TOOLKIT_METHODS[],
    WATCH_METHODS[], WEIGHT_METHODS[];

#endif
