/* The command as a module, since it needs Python to read files. */
#include "calls.h"

int command_main(int argc, char **argv); /* the main of src/cli, as CMake renames it */

/* Takes the arguments as a list of bytes. The command writes into them, so it gets copies. */
static PyObject *run(PyObject *Py_UNUSED(module), PyObject *words) {
    const Py_ssize_t count = PyList_Size(words);
    if (count < 0) return NULL;
    char **argv = (char **)calloc((size_t)count + 1, sizeof *argv);
    int argc = 0;
    while (argv && argc < count) {
        const char *word = PyBytes_AsString(PyList_GetItem(words, argc));
        argv[argc] = word ? strdup(word) : NULL;
        if (!argv[argc]) break;
        argc++;
    }
    PyObject *status = NULL;
    if (argv && argc == count) {
        PyThreadState *thread = PyEval_SaveThread();
        const int code = command_main(argc, argv);
        PyEval_RestoreThread(thread);
        status = PyLong_FromLong(code);
    }
    while (argc > 0)
        free(argv[--argc]);
    free((void *)argv);
    return status || PyErr_Occurred() ? status : PyErr_NoMemory();
}

static PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, .m_name = "tensorweld._command",
                             .m_methods = (PyMethodDef[]){{"run", run, METH_O, NULL}, {0}}};

PyMODINIT_FUNC PyInit__command(void);

PyMODINIT_FUNC PyInit__command(void) {
    return PyModule_Create(&MODULE);
}
