/* A tw_transport whose functions are the methods of a Python object. */
#include "module.h"

/* [(peer, memory), ...] */
static PyObject *lend_messages(const tw_message *messages, int count) {
    PyObject *list = PyList_New(0);
    for (const tw_message *m = messages; list && m < messages + count; m++)
        list = appended(list, Py_BuildValue("iN", m->peer, lend_memory(m->data, m->bytes)));
    return list;
}

static void *start(void *context, const tw_message *sends, int send_count,
                   const tw_message *receives, int receive_count) {
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *exchange =
        PyErr_Occurred()
            ? NULL
            : PyObject_CallMethod(context, "start", "NN", lend_messages(sends, send_count),
                                  lend_messages(receives, receive_count));
    if (exchange == Py_None) Py_CLEAR(exchange);
    PyGILState_Release(state);
    return exchange;
}

static bool finish(void *context, void *exchange, double seconds) {
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *result =
        PyErr_Occurred() ? NULL : PyObject_CallMethod(context, "finish", "Od", exchange, seconds);
    bool completed = result == Py_True;
    Py_XDECREF(result);
    Py_DECREF((PyObject *)exchange);
    PyGILState_Release(state);
    return completed;
}

tw_transport python_transport(PyObject *object, int rank, int size) {
    return (tw_transport){rank, size, object, start, finish};
}
