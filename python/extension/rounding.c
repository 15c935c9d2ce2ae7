/* Calibrating int4, function for function. _native.pyi has the signatures. */
#include "module.h"

static PyObject *rounding_applies(PyObject *Py_UNUSED(module), PyObject *capsule) {
    tw_engine *engine;
    return to_engine(capsule, &engine) ? PyBool_FromLong(tw_rounding_applies(engine)) : NULL;
}

static PyObject *rounding_next(PyObject *Py_UNUSED(module), PyObject *capsule) {
    tw_engine *engine;
    if (!to_engine(capsule, &engine)) return NULL;
    tw_error error;
    tw_rounding_run run;
    bool done;
    WITHOUT_GIL(done = tw_rounding_next(engine, &run, &error));
    return done ? PyLong_FromLong(run) : raise_error(&error);
}

static PyObject *rounding_progress(PyObject *Py_UNUSED(module), PyObject *capsule) {
    tw_engine *engine;
    return to_engine(capsule, &engine) ? PyFloat_FromDouble(tw_rounding_progress(engine)) : NULL;
}

static PyObject *with_file(PyObject *args, bool (*use)(tw_engine *, const char *, tw_error *)) {
    tw_engine *engine;
    const char *path;
    if (!PyArg_ParseTuple(args, "O&y", to_engine, &engine, &path)) return NULL;
    tw_error error;
    bool done;
    WITHOUT_GIL(done = use(engine, path, &error));
    return none_or_error(done, &error);
}

static PyObject *save_rounding(PyObject *Py_UNUSED(module), PyObject *args) {
    return with_file(args, tw_rounding_save);
}

static PyObject *load_rounding(PyObject *Py_UNUSED(module), PyObject *args) {
    return with_file(args, tw_rounding_load);
}

static PyObject *weight_digest(PyObject *Py_UNUSED(module), PyObject *bytes) {
    tensor_list tensors;
    if (!to_tensors(bytes, &tensors)) return NULL;
    uint64_t digest = 0;
    if (tensors.count > 0) WITHOUT_GIL(digest = tw_weight_digest(tensors.items));
    return PyLong_FromUnsignedLongLong(digest);
}

static PyObject *model_digests(PyObject *Py_UNUSED(module), PyObject *capsule) {
    tw_model *model;
    if (!to_model(capsule, &model)) return NULL;
    PyObject *list = PyList_New(0);
    for (int i = 0; list && tw_model_input_name(model, i); i++) {
        const tw_tensor *weight = tw_model_tensor(model, i);
        if (!weight || !weight->data) continue;
        uint64_t digest;
        WITHOUT_GIL(digest = tw_weight_digest(weight));
        list = appended(
            list, Py_BuildValue("sK", tw_model_input_name(model, i), (unsigned long long)digest));
    }
    return list;
}

PyMethodDef ROUNDING_METHODS[] = {
    {"rounding_applies", rounding_applies, METH_O, NULL},
    {"rounding_next", rounding_next, METH_O, NULL},
    {"rounding_progress", rounding_progress, METH_O, NULL},
    {"save_rounding", save_rounding, METH_VARARGS, NULL},
    {"load_rounding", load_rounding, METH_VARARGS, NULL},
    {"weight_digest", weight_digest, METH_O, NULL},
    {"model_digests", model_digests, METH_O, NULL},
    {0},
};
