/* Python as the host of a run: it runs foreign calls and signal handlers, and lends PyTorch's
 * threads. */
#ifndef TW_PYTHON_HOST_H
#define TW_PYTHON_HOST_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "tensorweld/tensorweld.h"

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
PyObject *integer_tuple(const int64_t *integers, int count);

/* As _native.pyi's LentTensor. `inputs` may be NULL. */
PyObject *lend_tensors(const tw_tensor *tensors, const int *inputs, int count);

/* `object` has the methods of _runtime.ranks.Transport, and must outlive the engine. */
tw_transport python_transport(PyObject *object, int rank, int size);

#endif
