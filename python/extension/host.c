/* Python as the host of a run: it runs foreign calls and signal handlers, and lends PyTorch's
 * threads. */
#include "module.h"

#include <dlfcn.h>
#include <time.h>

PyObject *appended(PyObject *list, PyObject *item) {
    if (!item || PyList_Append(list, item) < 0) Py_CLEAR(list);
    Py_XDECREF(item);
    return list;
}

PyObject *integer_list(const int64_t *integers, int count) {
    PyObject *list = PyList_New(0);
    for (int i = 0; list && i < count; i++)
        list = appended(list, PyLong_FromLongLong(integers[i]));
    return list;
}

PyObject *lend_memory(void *data, size_t bytes) {
    enum { WRITABLE = 0x200 }; /* PyBUF_WRITE, which the stable ABI names only from 3.11 on */
    return PyMemoryView_FromMemory(data, (Py_ssize_t)bytes, WRITABLE);
}

/* (memory, dtype, shape, strides, the input that it lies in or -1) */
static PyObject *lend_tensor(const tw_tensor *tensor, int input) {
    return Py_BuildValue("NiNNi",
                         lend_memory(tensor->data, tensor->data ? tw_tensor_span(tensor) : 0),
                         (int)tensor->dtype, integer_list(tensor->shape, tensor->rank),
                         integer_list(tensor->strides, tensor->rank), input);
}

PyObject *lend_tensors(const tw_tensor *tensors, const int *inputs, int count) {
    PyObject *list = PyList_New(0);
    for (int i = 0; list && i < count; i++)
        list = appended(list, lend_tensor(&tensors[i], inputs ? inputs[i] : -1));
    return list;
}

static bool call_python(void *context, const tw_foreign_call *call) {
    python_host *host = context;
    PyEval_RestoreThread(host->thread);
    PyObject *result = PyObject_CallFunction(
        host->callback, "NNNN",
        call->number < 0 ? Py_BuildValue("ss", call->name, call->arguments)
                         : PyLong_FromLong(call->number),
        lend_tensors(call->operands, call->operand_inputs, call->operand_count),
        integer_list(call->integers, call->integer_count),
        lend_tensors(call->results, NULL, call->result_count));
    bool succeeded = result != NULL;
    Py_XDECREF(result);
    host->thread = PyEval_SaveThread();
    return succeeded;
}

static void fork_with_openmp(void *context, int threads, void (*work)(void *), void *argument) {
    ((python_host *)context)->openmp(work, argument, (unsigned)threads, 0);
}

static double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

/* Taking the GIL may mean waiting for another thread, so it is done seldom. */
static bool has_raising_signal(void *context) {
    static const double INTERVAL = 0.1;
    python_host *host = context;
    if (seconds_now() < host->last_look + INTERVAL) return false;
    PyEval_RestoreThread(host->thread);
    const bool raised = PyErr_CheckSignals() != 0;
    host->thread = PyEval_SaveThread();
    host->last_look = seconds_now();
    return raised;
}

void *find_openmp(void) {
    return dlsym(RTLD_DEFAULT, "GOMP_parallel"); /* GNU's, LLVM's and Intel's all have it */
}

void python_host_enter(python_host *host, PyObject *callback, void *openmp) {
    const tw_host functions = {host, callback ? call_python : NULL,
                               openmp ? fork_with_openmp : NULL, has_raising_signal};
    *host = (python_host){functions, callback, .last_look = seconds_now()};
    memcpy(&host->openmp, &openmp, sizeof openmp);
    host->thread = PyEval_SaveThread();
}

void python_host_leave(python_host *host) {
    PyEval_RestoreThread(host->thread);
}
