/* Whether Python's containers still hold the very objects that they held.
 *
 * A decoder asks this of thousands of them at each token, when they have left the processor's
 * caches. So it compares addresses, and never touches the objects themselves. */
#include "module.h"

enum { AHEAD = 8 };

/* What is left of the expected addresses. Each container's end with a null. */
typedef struct {
    const uintptr_t *next, *end;
} addresses;

static bool comes_next(addresses *expected, const PyObject *object) {
    if (expected->next == expected->end) return false;
    return *expected->next++ == (uintptr_t)object;
}

static bool dict_holds(PyObject *dict, addresses *expected) {
    PyObject *key, *value;
    if (PyDict_Size(dict) == 0) return true; /* as most tables of hooks are */
    for (Py_ssize_t place = 0; PyDict_Next(dict, &place, &key, &value);)
        if (!comes_next(expected, key) || !comes_next(expected, value)) return false;
    return true;
}

static bool iterable_holds(PyObject *iterable, addresses *expected) {
    PyObject *items = PySequence_Tuple(iterable);
    bool same = items != NULL;
    for (Py_ssize_t i = 0; same && i < PyTuple_Size(items); i++)
        same = comes_next(expected, PyTuple_GetItem(items, i));
    Py_XDECREF(items);
    return same;
}

/* The bytes have the addresses of each container's items: of a dict, keys and values in turn. */
static PyObject *still_hold(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *containers;
    const char *bytes;
    Py_ssize_t length;
    if (!PyArg_ParseTuple(args, "O!y#", &PyList_Type, &containers, &bytes, &length)) return NULL;
    const uintptr_t *first = (const void *)bytes;
    addresses expected = {first, first + (size_t)length / sizeof *first};
    const Py_ssize_t count = PyList_Size(containers);
    bool same = true;
    for (Py_ssize_t i = 0; same && i < count; i++) {
        if (i + AHEAD < count) __builtin_prefetch(PyList_GetItem(containers, i + AHEAD));
        PyObject *container = PyList_GetItem(containers, i);
        same = container &&
               (PyDict_Check(container) ? dict_holds : iterable_holds)(container, &expected) &&
               comes_next(&expected, NULL);
    }
    return PyErr_Occurred() ? NULL : PyBool_FromLong(same);
}

PyMethodDef WATCH_METHODS[] = {
    {"still_hold", still_hold, METH_VARARGS, NULL},
    {0},
};
