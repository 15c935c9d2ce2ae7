/* What the files of the extension share. */
#ifndef TW_PYTHON_MODULE_H
#define TW_PYTHON_MODULE_H

#include "host.h"

/* These set an exception, and return NULL. */
PyObject *raise_error(const tw_error *error);
PyObject *raise_option_error(PyObject *module, const tw_error *error);

/* Frees `text`. */
PyObject *string_or_error(char *text, const tw_error *error);

typedef struct tensor_list {
    const tw_tensor *items;
    int count;
} tensor_list;

/* Converters for PyArg_ParseTuple. */
int to_engine(PyObject *capsule, void *engine);
int to_program(PyObject *capsule, void *program);
int to_tensors(PyObject *bytes, void *result);

bool read_integers(PyObject *tuple, int rank, int64_t *integers);
PyObject *list_names(const char *(*name_of)(int index));

/* From a list of pairs of bytes, which they point into. For the caller to free; NULL on failure. */
tw_option *read_options(PyObject *pairs, int *count);

extern PyMethodDef ESTIMATE_METHODS[], EXPORTED_METHODS[], TOOLKIT_METHODS[], WATCH_METHODS[],
    WEIGHT_METHODS[];

#endif
