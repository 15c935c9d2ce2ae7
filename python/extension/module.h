/* What the files of the extension share. */
#ifndef TW_PYTHON_MODULE_H
#define TW_PYTHON_MODULE_H

#include "host.h"

/* Sets the exception that suits the status, and is NULL. */
PyObject *raise_error(const tw_error *error);

/* Frees `text`. */
PyObject *string_or_error(char *text, const tw_error *error);

/* Converters for PyArg_ParseTuple. */
int to_engine(PyObject *capsule, void *engine);
int to_program(PyObject *capsule, void *program);

extern PyMethodDef EXPORTED_METHODS[];

#endif
