/* Exported models and their decoders, function for function. _native.pyi has the signatures. */
#include "host.h"
#include "module.h"

#include <stdlib.h>
#ifdef __GLIBC__
#include <malloc.h>
#endif

static const char MODEL[] = "tensorweld.model", DECODER[] = "tensorweld.decoder";

static int to_model(PyObject *capsule, void *model) {
    return (*(tw_model **)model = PyCapsule_GetPointer(capsule, MODEL)) != NULL;
}

static int to_decoder(PyObject *capsule, void *decoder) {
    return (*(tw_decoder **)decoder = PyCapsule_GetPointer(capsule, DECODER)) != NULL;
}

/* Models */

static void free_model(PyObject *capsule) {
    tw_model_free(PyCapsule_GetPointer(capsule, MODEL));
}

static PyObject *load_model(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *path;
    if (!PyArg_ParseTuple(args, "y", &path)) return NULL;
    tw_error error;
    PyThreadState *thread = PyEval_SaveThread();
    tw_model *model = tw_model_load(path, &error);
    PyEval_RestoreThread(thread);
    PyObject *capsule = model ? PyCapsule_New(model, MODEL, free_model) : raise_error(&error);
    if (!capsule) tw_model_free(model);
    return capsule;
}

static PyObject *extra_file(PyObject *Py_UNUSED(module), PyObject *args) {
    tw_model *model;
    const char *name;
    if (!PyArg_ParseTuple(args, "O&s", to_model, &model, &name)) return NULL;
    tw_error error;
    size_t length;
    char *data = tw_model_extra_file(model, name, &length, &error);
    if (!data) return error.status ? raise_error(&error) : Py_NewRef(Py_None);
    PyObject *bytes = PyBytes_FromStringAndSize(data, (Py_ssize_t)length);
    free(data);
    return bytes;
}

/* Decoders. A decoder's capsule keeps its engine's and its model's alive, as its context. */

static void free_decoder(PyObject *capsule) {
    tw_decoder_free(PyCapsule_GetPointer(capsule, DECODER));
    Py_XDECREF((PyObject *)PyCapsule_GetContext(capsule));
}

static PyObject *create_decoder(PyObject *Py_UNUSED(module), PyObject *args) {
    tw_engine *engine;
    tw_model *model;
    if (!PyArg_ParseTuple(args, "O&O&", to_engine, &engine, to_model, &model)) return NULL;
    tw_error error;
    PyThreadState *thread = PyEval_SaveThread();
    tw_decoder *decoder = tw_decoder_create(engine, model, &error);
    PyEval_RestoreThread(thread);
    PyObject *capsule =
        decoder ? PyCapsule_New(decoder, DECODER, free_decoder) : raise_error(&error);
    if (capsule)
        PyCapsule_SetContext(capsule, Py_NewRef(args));
    else
        tw_decoder_free(decoder);
    return capsule;
}

static PyObject *reset_decoder(PyObject *Py_UNUSED(module), PyObject *args) {
    tw_decoder *decoder;
    long long batch;
    tw_error error;
    if (!PyArg_ParseTuple(args, "O&L", to_decoder, &decoder, &batch)) return NULL;
    return tw_decoder_reset(decoder, batch, &error) ? Py_NewRef(Py_None) : raise_error(&error);
}

static PyObject *step_decoder(PyObject *Py_UNUSED(module), PyObject *args) {
    tw_decoder *decoder;
    const char *bytes;
    Py_ssize_t length;
    if (!PyArg_ParseTuple(args, "O&y#", to_decoder, &decoder, &bytes, &length)) return NULL;
    int64_t count = length / (Py_ssize_t)sizeof(int64_t) / tw_decoder_describe(decoder).batch;
    tw_error error;
    python_host python;
    python_host_enter(&python, NULL, NULL);
    tw_decoder_set_host(decoder, &python.host);
    bool ran = tw_decoder_step(decoder, (const void *)bytes, count, &error);
    tw_decoder_set_host(decoder, NULL);
    python_host_leave(&python);
    return ran ? Py_NewRef(Py_None) : raise_error(&error);
}

static PyObject *decoder_logits(PyObject *Py_UNUSED(module), PyObject *args) {
    tw_decoder *decoder;
    long long sequence;
    if (!PyArg_ParseTuple(args, "O&L", to_decoder, &decoder, &sequence)) return NULL;
    const float *logits = tw_decoder_logits(decoder, sequence);
    Py_ssize_t bytes = tw_decoder_describe(decoder).vocabulary * (Py_ssize_t)sizeof *logits;
    return PyBytes_FromStringAndSize((const char *)logits, logits ? bytes : 0);
}

static PyObject *sample(PyObject *Py_UNUSED(module), PyObject *args) {
    tw_decoder *decoder;
    long long sequence, top_k;
    unsigned long long seed;
    tw_sampling s;
    if (!PyArg_ParseTuple(args, "O&L(dLddd)K", to_decoder, &decoder, &sequence, &s.temperature,
                          &top_k, &s.top_p, &s.min_p, &s.repetition_penalty, &seed))
        return NULL;
    s.top_k = top_k;
    s.seed = seed;
    tw_error error;
    long long token = tw_decoder_sample(decoder, sequence, &s, &error);
    return error.status ? raise_error(&error)
                        : Py_BuildValue("LK", token, (unsigned long long)s.seed);
}

static PyObject *cache_bytes(PyObject *Py_UNUSED(module), PyObject *capsule) {
    tw_decoder *decoder;
    if (!to_decoder(capsule, &decoder)) return NULL;
    return PyLong_FromSize_t(tw_decoder_describe(decoder).cache_bytes);
}

static PyObject *decoder_report(PyObject *Py_UNUSED(module), PyObject *args) {
    tw_decoder *decoder;
    long long tokens;
    if (!PyArg_ParseTuple(args, "O&L", to_decoder, &decoder, &tokens)) return NULL;
    tw_error error;
    tw_report *report = tw_program_report(tw_decoder_program(decoder), tokens, &error);
    char *json = report ? tw_report_json(report, &error) : NULL;
    tw_report_free(report);
    return string_or_error(json, &error);
}

/* Parsing a tokenizer leaves as much again in freed blocks. */
static PyObject *trim_heap(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
#ifdef __GLIBC__
    malloc_trim(0);
#endif
    Py_RETURN_NONE;
}

/* For the exporter, which stores what the quantising pass has decided. */
static PyObject *print_program(PyObject *Py_UNUSED(module), PyObject *args) {
    tw_program *program;
    const char *after_pass;
    if (!PyArg_ParseTuple(args, "O&s", to_program, &program, &after_pass)) return NULL;
    tw_error error;
    PyThreadState *thread = PyEval_SaveThread();
    char *text = tw_program_print(program, 1, after_pass, &error);
    PyEval_RestoreThread(thread);
    return string_or_error(text, &error);
}

PyMethodDef EXPORTED_METHODS[] = {
    {"load_model", load_model, METH_VARARGS, NULL},
    {"extra_file", extra_file, METH_VARARGS, NULL},
    {"create_decoder", create_decoder, METH_VARARGS, NULL},
    {"reset_decoder", reset_decoder, METH_VARARGS, NULL},
    {"step_decoder", step_decoder, METH_VARARGS, NULL},
    {"decoder_logits", decoder_logits, METH_VARARGS, NULL},
    {"sample", sample, METH_VARARGS, NULL},
    {"cache_bytes", cache_bytes, METH_O, NULL},
    {"decoder_report", decoder_report, METH_VARARGS, NULL},
    {"trim_heap", trim_heap, METH_NOARGS, NULL},
    {"print_program", print_program, METH_VARARGS, NULL},
    {0},
};
