#include "calls.h"

static _Thread_local int holds;
static _Thread_local PyGILState_STATE state_before;

void hold_python(void) {
    if (holds++ == 0) state_before = PyGILState_Ensure();
}

void release_python(void) {
    if (--holds == 0) PyGILState_Release(state_before);
}

PyObject *call_stdlib(const char *function, const char *format, ...) {
    static PyObject *module;
    if (!module) module = PyImport_ImportModule("tensorweld._stdlib_files");
    va_list values;
    va_start(values, format);
    PyObject *arguments = module ? Py_VaBuildValue(format, values) : NULL;
    va_end(values);
    PyObject *callable = arguments ? PyObject_GetAttrString(module, function) : NULL;
    PyObject *result = callable ? PyObject_CallObject(callable, arguments) : NULL;
    Py_XDECREF(callable);
    Py_XDECREF(arguments);
    return result;
}

void take_exception(char *text, size_t capacity) {
    if (!PyErr_Occurred()) return;
    const bool interrupted = PyErr_ExceptionMatches(PyExc_KeyboardInterrupt);
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    PyObject *message = text ? PyObject_Str(value) : NULL;
    const char *words = message ? PyUnicode_AsUTF8AndSize(message, NULL) : NULL;
    if (text) snprintf(text, capacity, "%s", words && *words ? words : "it cannot be read");
    PyErr_Clear();
    Py_XDECREF(message);
    Py_XDECREF(type);
    Py_XDECREF(value);
    Py_XDECREF(traceback);
    if (interrupted) PyErr_SetInterrupt(); /* for the Python code that is waiting for us */
}
