/* Whether Python's containers still hold the very objects that they held.
 *
 * A decoder asks this of thousands of them at each token, when they have left the processor's
 * caches. So it compares addresses, and never touches the objects themselves. */
#include "module.h"

static bool dict_holds(PyObject *dict, PyObject *contents) {
    if (2 * PyDict_Size(dict) != PyTuple_Size(contents)) return false;
    PyObject *key, *value;
    for (Py_ssize_t place = 0, i = 0; PyDict_Next(dict, &place, &key, &value); i += 2)
        if (key != PyTuple_GetItem(contents, i) || value != PyTuple_GetItem(contents, i + 1))
            return false;
    return true;
}

static bool iterable_holds(PyObject *iterable, PyObject *contents) {
    PyObject *items = PySequence_Tuple(iterable);
    bool same = items && PyTuple_Size(items) == PyTuple_Size(contents);
    for (Py_ssize_t i = 0; same && i < PyTuple_Size(items); i++)
        same = PyTuple_GetItem(items, i) == PyTuple_GetItem(contents, i);
    Py_XDECREF(items);
    return same;
}

/* For each container, `contents` has a tuple of its items; for a dict, of keys and values in turn.
 */
static PyObject *still_hold(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *containers, *contents;
    if (!PyArg_ParseTuple(args, "O!O!", &PyList_Type, &containers, &PyList_Type, &contents))
        return NULL;
    bool same = true;
    for (Py_ssize_t i = 0; same && i < PyList_Size(containers); i++) {
        PyObject *container = PyList_GetItem(containers, i), *held = PyList_GetItem(contents, i);
        same = held && (PyDict_Check(container) ? dict_holds : iterable_holds)(container, held);
    }
    return PyErr_Occurred() ? NULL : PyBool_FromLong(same);
}

PyMethodDef WATCH_METHODS[] = {
    {"still_hold", still_hold, METH_VARARGS, NULL},
    {0},
};
