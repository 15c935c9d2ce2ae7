/* Calling tensorweld/_stdlib_files.py, from threads that may or may not hold Python's lock. */
#ifndef TW_PYTHON_STDLIB_CALLS_H
#define TW_PYTHON_STDLIB_CALLS_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>

/* These count, so they need not nest. */
void hold_python(void);
void release_python(void);

/* Calls one of the module's functions. `format` is Py_BuildValue's, of a tuple. */
PyObject *call_stdlib(const char *function, const char *format, ...);

/* Clears the exception, if there is one, and writes its message to `text`, which may be NULL. */
void take_exception(char *text, size_t capacity);

#endif
