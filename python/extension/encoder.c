/* Encoders, function for function. _native.pyi has the signatures. */
#include "module.h"

/* An encoder keeps its engine and its model alive. */
DEFINE_HANDLE(encoder)

static PyObject *create_encoder(PyObject *Py_UNUSED(module), PyObject *args) {
    tw_engine *engine;
    tw_model *model;
    if (!PyArg_ParseTuple(args, "O&O&", to_engine, &engine, to_model, &model)) return NULL;
    tw_error error;
    tw_encoder *encoder;
    WITHOUT_GIL(encoder = tw_encoder_create(engine, model, &error));
    const long long width = encoder ? tw_encoder_width(encoder) : 0;
    return Py_BuildValue("NL", wrap_encoder(encoder, args, &error), width);
}

static PyObject *embed(PyObject *Py_UNUSED(module), PyObject *args) {
    tw_encoder *encoder;
    const char *tokens, *lengths;
    Py_ssize_t token_bytes, length_bytes;
    if (!PyArg_ParseTuple(args, "O&y#y#", to_encoder, &encoder, &tokens, &token_bytes, &lengths,
                          &length_bytes))
        return NULL;
    const int64_t count = length_bytes / (Py_ssize_t)sizeof(int64_t);
    PyObject *rows = PyBytes_FromStringAndSize(NULL, count * tw_encoder_width(encoder) *
                                                         (Py_ssize_t)sizeof(float));
    if (!rows) return NULL;
    void *embeddings = PyBytes_AsString(rows);
    tw_error error;
    python_host python;
    python_host_enter(&python, NULL, NULL);
    const bool ran = tw_encoder_embed(encoder, (const void *)tokens, (const void *)lengths, count,
                                      embeddings, &python.host, &error);
    python_host_leave(&python);
    if (ran) return rows;
    Py_DECREF(rows);
    return none_or_error(false, &error);
}

static PyObject *encoder_report(PyObject *Py_UNUSED(module), PyObject *args) {
    tw_encoder *encoder;
    long long tokens;
    if (!PyArg_ParseTuple(args, "O&L", to_encoder, &encoder, &tokens)) return NULL;
    return report_of(tw_encoder_program(encoder), tokens);
}

PyMethodDef ENCODER_METHODS[] = {
    {"create_encoder", create_encoder, METH_VARARGS, NULL},
    {"embed", embed, METH_VARARGS, NULL},
    {"encoder_report", encoder_report, METH_VARARGS, NULL},
    {0},
};
