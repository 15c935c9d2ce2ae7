/* tensorweld._native: the public C API, function for function. _native.pyi has the signatures.
 *
 * Tensors cross as bytes, each a tw_tensor from describe(), so that Python can keep the
 * descriptions of weights from call to call. Whatever may wait for an engine releases the GIL. */
#include "module.h"

#include <stdlib.h>

/* An engine keeps its transport alive, and a program its engine. */
DEFINE_HANDLE(engine)
DEFINE_HANDLE(program)

static PyObject *option_error;

PyObject *exception_of(const tw_error *error) {
    PyObject *type = PyExc_RuntimeError;
    switch (error->status) {
    case TW_ERROR_INPUT: type = PyExc_ValueError; break;
    case TW_ERROR_OPTION: type = option_error; break;
    case TW_ERROR_INDEX: type = PyExc_IndexError; break;
    case TW_ERROR_UNSUPPORTED: type = PyExc_NotImplementedError; break;
    case TW_ERROR_MEMORY: type = PyExc_MemoryError; break;
    default: break;
    }
    /* This replaces what is not UTF-8. */
    return PyObject_CallFunction(type, "N", PyUnicode_FromFormat("%s", error->message));
}

PyObject *raise_error(const tw_error *error) {
    if (PyErr_Occurred()) return NULL; /* that of a foreign call, or of a signal */
    PyObject *exception = exception_of(error);
    if (exception) PyErr_SetObject((PyObject *)Py_TYPE(exception), exception);
    Py_XDECREF(exception);
    return NULL;
}

PyObject *string_or_error(char *text, const tw_error *error) {
    if (!text) return raise_error(error);
    PyObject *string = PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "replace");
    free(text);
    return string;
}

PyObject *none_or_error(bool succeeded, const tw_error *error) {
    return succeeded ? Py_NewRef(Py_None) : raise_error(error);
}

int to_tensors(PyObject *bytes, void *result) {
    char *data;
    Py_ssize_t size;
    if (PyBytes_AsStringAndSize(bytes, &data, &size) < 0) return 0;
    *(tensor_list *)result = (tensor_list){(void *)data, (int)((size_t)size / sizeof(tw_tensor))};
    return 1;
}

/* Engines */

tw_option *read_options(PyObject *pairs, int *count) {
    *count = (int)PyList_Size(pairs);
    if (*count < 0) return NULL;
    tw_option *options = calloc((size_t)*count + 1, sizeof *options);
    if (!options) return (void *)PyErr_NoMemory();
    for (int i = 0; i < *count; i++) {
        if (PyArg_ParseTuple(PyList_GetItem(pairs, i), "yy", &options[i].key, &options[i].value))
            continue;
        free(options);
        return NULL;
    }
    return options;
}

static PyObject *create_engine(PyObject *Py_UNUSED(module), PyObject *pairs) {
    int count;
    tw_option *options = read_options(pairs, &count);
    if (!options) return NULL;
    tw_error error;
    tw_engine *engine = tw_engine_create(options, count, &error);
    free(options);
    return wrap_engine(engine, NULL, &error);
}

static PyObject *join_ranks(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *capsule, *object;
    tw_engine *engine;
    int rank, size;
    if (!PyArg_ParseTuple(args, "OOii", &capsule, &object, &rank, &size) ||
        !to_engine(capsule, &engine))
        return NULL;
    tw_error error;
    tw_transport transport = python_transport(object, rank, size);
    bool joined;
    WITHOUT_GIL(joined = tw_engine_join(engine, &transport, &error));
    if (!joined) return raise_error(&error);
    PyCapsule_SetContext(capsule, Py_NewRef(object));
    Py_RETURN_NONE;
}

static PyObject *scheme_rotates(PyObject *Py_UNUSED(module), PyObject *name) {
    const char *text = PyBytes_AsString(name);
    return text ? PyBool_FromLong(tw_scheme_rotates(text)) : NULL;
}

static PyObject *engine_facts(PyObject *Py_UNUSED(module), PyObject *capsule) {
    tw_engine *engine;
    if (!to_engine(capsule, &engine)) return NULL;
    return Py_BuildValue("sinn", tw_engine_kernel_set(engine), tw_engine_threads(engine),
                         (Py_ssize_t)tw_engine_packed_bytes(engine),
                         (Py_ssize_t)tw_engine_workspace_bytes(engine));
}

static PyObject *release_weights(PyObject *Py_UNUSED(module), PyObject *args) {
    tw_engine *engine;
    unsigned long long identity;
    if (!PyArg_ParseTuple(args, "O&K", to_engine, &engine, &identity)) return NULL;
    tw_engine_release_weights(engine, identity);
    Py_RETURN_NONE;
}

static PyObject *calibrate(PyObject *Py_UNUSED(module), PyObject *args) {
    tw_engine *engine;
    int calibrating;
    if (!PyArg_ParseTuple(args, "O&p", to_engine, &engine, &calibrating)) return NULL;
    tw_error error;
    bool changed;
    WITHOUT_GIL(changed = tw_engine_calibrate(engine, calibrating, &error));
    return none_or_error(changed, &error);
}

/* Programs */

static PyObject *compile(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *owner;
    tw_engine *engine;
    const char *text;
    Py_ssize_t length;
    if (!PyArg_ParseTuple(args, "Os#", &owner, &text, &length) || !to_engine(owner, &engine))
        return NULL;
    tw_error error;
    PyThreadState *thread = PyEval_SaveThread();
    tw_graph *graph = tw_graph_parse(text, (size_t)length, "<graph>", &error);
    tw_program *program = graph ? tw_compile(engine, graph, &error) : NULL;
    int outputs = graph ? tw_graph_output_count(graph) : 0;
    tw_graph_free(graph);
    PyEval_RestoreThread(thread);
    const bool calls_back = program && tw_program_needs_host(program);
    PyObject *capsule = wrap_program(program, owner, &error);
    return capsule ? Py_BuildValue("NiN", capsule, outputs, PyBool_FromLong(calls_back)) : NULL;
}

PyObject *report_of(tw_program *program, int64_t tokens) {
    tw_error error;
    tw_report *made;
    WITHOUT_GIL(made = tw_program_report(program, tokens, &error));
    char *json = made ? tw_report_json(made, &error) : NULL;
    tw_report_free(made);
    return string_or_error(json, &error);
}

static PyObject *report(PyObject *Py_UNUSED(module), PyObject *args) {
    tw_program *program;
    long long tokens;
    if (!PyArg_ParseTuple(args, "O&L", to_program, &program, &tokens)) return NULL;
    return report_of(program, tokens);
}

/* For the exporter, which stores what the quantising pass has decided. */
static PyObject *print_program(PyObject *Py_UNUSED(module), PyObject *args) {
    tw_program *program;
    const char *after_pass;
    if (!PyArg_ParseTuple(args, "O&s", to_program, &program, &after_pass)) return NULL;
    tw_error error;
    char *text;
    WITHOUT_GIL(text = tw_program_print(program, 1, after_pass, &error));
    return string_or_error(text, &error);
}

static PyObject *input_use(PyObject *Py_UNUSED(module), PyObject *args) {
    tw_program *program;
    int index;
    if (!PyArg_ParseTuple(args, "O&i", to_program, &program, &index)) return NULL;
    tw_input_use use;
    WITHOUT_GIL(use = tw_program_input_use(program, index));
    return PyLong_FromLong(use);
}

/* Tensors and runs */

bool read_integers(PyObject *tuple, int rank, int64_t *integers) {
    for (int axis = 0; axis < rank; axis++) {
        PyObject *item = PyTuple_GetItem(tuple, axis);
        if (item) integers[axis] = PyLong_AsLongLong(item);
        if (PyErr_Occurred()) return false;
    }
    return true;
}

static PyObject *describe(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *address, *shape, *strides;
    int dtype;
    unsigned long long identity = 0, version = 0;
    if (!PyArg_ParseTuple(args, "OiO!O!|KK", &address, &dtype, &PyTuple_Type, &shape, &PyTuple_Type,
                          &strides, &identity, &version))
        return NULL;
    if (PyTuple_Size(shape) > TW_MAX_RANK)
        return PyErr_Format(PyExc_ValueError, "a tensor has at most %d axes", TW_MAX_RANK);
    tw_tensor tensor = {.data = PyLong_AsVoidPtr(address),
                        .dtype = (tw_dtype)dtype,
                        .rank = (int)PyTuple_Size(shape),
                        .identity = identity,
                        .version = version};
    if (PyErr_Occurred() || !read_integers(shape, tensor.rank, tensor.shape) ||
        !read_integers(strides, tensor.rank, tensor.strides))
        return NULL;
    return PyBytes_FromStringAndSize((const char *)&tensor, sizeof tensor);
}

static PyObject *describe_outputs(PyObject *Py_UNUSED(module), PyObject *args) {
    tw_program *program;
    tensor_list inputs;
    int count;
    if (!PyArg_ParseTuple(args, "O&O&i", to_program, &program, to_tensors, &inputs, &count))
        return NULL;
    tw_tensor *outputs = calloc((size_t)count + 1, sizeof *outputs);
    if (!outputs) return PyErr_NoMemory();
    tw_error error;
    int64_t tokens = 0;
    bool described;
    WITHOUT_GIL(described = tw_program_describe(program, inputs.items, inputs.count, outputs,
                                                &tokens, &error));

    PyObject *list = described ? PyList_New(0) : raise_error(&error);
    for (int i = 0; list && i < count; i++)
        list = appended(list, Py_BuildValue("iN", (int)outputs[i].dtype,
                                            integer_list(outputs[i].shape, outputs[i].rank)));
    free(outputs);
    return Py_BuildValue("NL", list, (long long)tokens);
}

static PyObject *openmp_entry(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    return PyLong_FromVoidPtr(find_openmp());
}

static PyObject *run(PyObject *Py_UNUSED(module), PyObject *args) {
    tw_program *program;
    tensor_list inputs, outputs;
    PyObject *callback, *openmp;
    if (!PyArg_ParseTuple(args, "O&O&O&OO!", to_program, &program, to_tensors, &inputs, to_tensors,
                          &outputs, &callback, &PyLong_Type, &openmp))
        return NULL;
    tw_error error;
    python_host python;
    python_host_enter(&python, callback, PyLong_AsVoidPtr(openmp));
    bool ran = tw_program_run(program, inputs.items, inputs.count, outputs.items, outputs.count,
                              &python.host, &error);
    python_host_leave(&python);
    return none_or_error(ran, &error);
}

/* The module */

PyObject *list_names(const char *(*name_of)(int index)) {
    PyObject *names = PyList_New(0);
    for (int i = 0; names && name_of(i); i++)
        names = appended(names, PyUnicode_FromString(name_of(i)));
    return names;
}

static const char *dtype_name(int index) {
    return tw_dtype_name((tw_dtype)index);
}

static PyObject *build_facts(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    return Py_BuildValue("sNN", tw_version(), list_names(tw_available_kernel_set),
                         list_names(dtype_name));
}

static PyMethodDef METHODS[] = {
    {"build_facts", build_facts, METH_NOARGS, NULL},
    {"create_engine", create_engine, METH_O, NULL},
    {"join_ranks", join_ranks, METH_VARARGS, NULL},
    {"scheme_rotates", scheme_rotates, METH_O, NULL},
    {"engine_facts", engine_facts, METH_O, NULL},
    {"release_weights", release_weights, METH_VARARGS, NULL},
    {"calibrate", calibrate, METH_VARARGS, NULL},
    {"input_use", input_use, METH_VARARGS, NULL},
    {"compile", compile, METH_VARARGS, NULL},
    {"report", report, METH_VARARGS, NULL},
    {"print_program", print_program, METH_VARARGS, NULL},
    {"describe", describe, METH_VARARGS, NULL},
    {"describe_outputs", describe_outputs, METH_VARARGS, NULL},
    {"openmp_entry", openmp_entry, METH_NOARGS, NULL},
    {"run", run, METH_VARARGS, NULL},
    {0},
};

static PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, .m_name = "tensorweld._native",
                             .m_methods = METHODS};

PyMODINIT_FUNC PyInit__native(void);

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&MODULE);
    if (!module) return NULL;
    option_error = PyErr_NewException("tensorweld.OptionError", PyExc_ValueError, NULL);
    if (PyModule_AddObjectRef(module, "OptionError", option_error) < 0 ||
        PyModule_AddFunctions(module, MODEL_METHODS) < 0 ||
        PyModule_AddFunctions(module, ROUNDING_METHODS) < 0 ||
        PyModule_AddFunctions(module, GENERATE_METHODS) < 0 ||
        PyModule_AddFunctions(module, GENERATOR_METHODS) < 0 ||
        PyModule_AddFunctions(module, ARGMAX_METHODS) < 0 ||
        PyModule_AddFunctions(module, ENCODER_METHODS) < 0 ||
        PyModule_AddFunctions(module, ESTIMATE_METHODS) < 0 ||
        PyModule_AddFunctions(module, TOOLKIT_METHODS) < 0 ||
        PyModule_AddFunctions(module, WATCH_METHODS) < 0 ||
        PyModule_AddFunctions(module, WEIGHT_METHODS) < 0)
        Py_CLEAR(module);
    return module;
}
