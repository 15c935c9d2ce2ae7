/* Decoders, samplers, and the rules of a step on PyTorch's tensors, function for function.
 * _native.pyi has the signatures. */
#include "module.h"

/* A decoder keeps its engine and its model alive. A sampler keeps the size of its vocabulary. */
DEFINE_HANDLE(decoder)
DEFINE_HANDLE(sampler)

/* Decoders */

static PyObject *create_decoder(PyObject *Py_UNUSED(module), PyObject *args) {
    tw_engine *engine;
    tw_model *model;
    if (!PyArg_ParseTuple(args, "O&O&", to_engine, &engine, to_model, &model)) return NULL;
    tw_error error;
    tw_decoder *decoder;
    WITHOUT_GIL(decoder = tw_decoder_create(engine, model, &error));
    return wrap_decoder(decoder, args, &error);
}

static PyObject *reset_decoder(PyObject *Py_UNUSED(module), PyObject *args) {
    tw_decoder *decoder;
    long long batch;
    tw_error error;
    if (!PyArg_ParseTuple(args, "O&L", to_decoder, &decoder, &batch)) return NULL;
    return none_or_error(tw_decoder_reset(decoder, batch, &error), &error);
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
    return none_or_error(ran, &error);
}

static PyObject *decoder_logits(PyObject *Py_UNUSED(module), PyObject *args) {
    tw_decoder *decoder;
    long long sequence;
    if (!PyArg_ParseTuple(args, "O&L", to_decoder, &decoder, &sequence)) return NULL;
    const float *logits = tw_decoder_logits(decoder, sequence);
    Py_ssize_t bytes = tw_decoder_describe(decoder).vocabulary * (Py_ssize_t)sizeof *logits;
    return PyBytes_FromStringAndSize((const char *)logits, logits ? bytes : 0);
}

static PyObject *decoder_facts(PyObject *Py_UNUSED(module), PyObject *capsule) {
    tw_decoder *decoder;
    if (!to_decoder(capsule, &decoder)) return NULL;
    const tw_decoder_info info = tw_decoder_describe(decoder);
    return Py_BuildValue("LLn", (long long)info.vocabulary, (long long)info.max_length,
                         (Py_ssize_t)info.cache_bytes);
}

static PyObject *decoder_report(PyObject *Py_UNUSED(module), PyObject *args) {
    tw_decoder *decoder;
    long long tokens;
    if (!PyArg_ParseTuple(args, "O&L", to_decoder, &decoder, &tokens)) return NULL;
    return report_of(tw_decoder_program(decoder), tokens);
}

/* Samplers */

static PyObject *create_sampler(PyObject *Py_UNUSED(module), PyObject *args) {
    long long vocabulary;
    unsigned long long seed;
    if (!PyArg_ParseTuple(args, "LK", &vocabulary, &seed)) return NULL;
    tw_error error;
    tw_sampler *sampler = tw_sampler_create(vocabulary, seed, &error);
    return wrap_sampler(sampler, PyTuple_GetItem(args, 0), &error);
}

static Py_ssize_t bytes_of_logits(PyObject *sampler) {
    return PyLong_AsSsize_t(PyCapsule_GetContext(sampler)) * (Py_ssize_t)sizeof(float);
}

static PyObject *set_sampler(PyObject *Py_UNUSED(module), PyObject *args) {
    tw_sampler *sampler;
    const char *key, *values;
    Py_ssize_t bytes;
    if (!PyArg_ParseTuple(args, "O&sy#", to_sampler, &sampler, &key, &values, &bytes)) return NULL;
    tw_error error;
    const int64_t count = bytes / (Py_ssize_t)sizeof(double);
    return none_or_error(tw_sampler_set(sampler, key, (const void *)values, count, &error), &error);
}

static PyObject *choose_token(PyObject *Py_UNUSED(module), PyObject *args) {
    tw_sampler *sampler;
    const char *logits, *tokens;
    Py_ssize_t bytes, token_bytes;
    long long prompt_length;
    if (!PyArg_ParseTuple(args, "O&y#y#L", to_sampler, &sampler, &logits, &bytes, &tokens,
                          &token_bytes, &prompt_length))
        return NULL;
    tw_error error = {TW_ERROR_INPUT, "the logits are not of the sampler's vocabulary"};
    int64_t token = TW_NO_TOKEN;
    if (bytes == bytes_of_logits(PyTuple_GetItem(args, 0)))
        token = tw_sampler_choose(sampler, (const void *)logits, (const void *)tokens,
                                  token_bytes / (Py_ssize_t)sizeof token, prompt_length, &error);
    return error.status ? raise_error(&error) : PyLong_FromLongLong(token);
}

static PyObject *sampler_probabilities(PyObject *Py_UNUSED(module), PyObject *capsule) {
    tw_sampler *sampler;
    if (!to_sampler(capsule, &sampler)) return NULL;
    PyObject *bytes = PyBytes_FromStringAndSize(NULL, bytes_of_logits(capsule));
    if (bytes) tw_sampler_probabilities(sampler, (void *)PyBytes_AsString(bytes));
    return bytes;
}

/* Steps on a KV cache whose buffers PyTorch owns */

static PyObject *cache_capacity(PyObject *Py_UNUSED(module), PyObject *args) {
    long long length, capacity;
    if (!PyArg_ParseTuple(args, "LL", &length, &capacity)) return NULL;
    return PyLong_FromLongLong(tw_kv_capacity(length, capacity));
}

static PyObject *move_cache(PyObject *Py_UNUSED(module), PyObject *args) {
    tensor_list to, from;
    long long length;
    int threads;
    PyObject *openmp;
    if (!PyArg_ParseTuple(args, "O&O&LiO!", to_tensors, &to, to_tensors, &from, &length, &threads,
                          &PyLong_Type, &openmp))
        return NULL;
    tw_error error;
    python_host python;
    python_host_enter(&python, NULL, PyLong_AsVoidPtr(openmp));
    bool moved = tw_kv_move(to.items, from.items, length, &python.host, threads, &error);
    python_host_leave(&python);
    return none_or_error(moved, &error);
}

static PyObject *fill_mask(PyObject *Py_UNUSED(module), PyObject *args) {
    tensor_list mask, is_token;
    long long first, length;
    if (!PyArg_ParseTuple(args, "O&LLO&", to_tensors, &mask, &first, &length, to_tensors,
                          &is_token))
        return NULL;
    const tw_step_context context = {.length = length,
                                     .first_visible = first,
                                     .is_token = is_token.count ? is_token.items->data : NULL};
    tw_step_fill(&context, "attention_mask", mask.items);
    Py_RETURN_NONE;
}

static PyObject *chunk_end(PyObject *Py_UNUSED(module), PyObject *args) {
    long long tokens, start, longest;
    if (!PyArg_ParseTuple(args, "LLL", &tokens, &start, &longest)) return NULL;
    return PyLong_FromLongLong(tw_step_chunk_end(tokens, start, longest, true));
}

PyMethodDef GENERATE_METHODS[] = {
    {"create_decoder", create_decoder, METH_VARARGS, NULL},
    {"reset_decoder", reset_decoder, METH_VARARGS, NULL},
    {"step_decoder", step_decoder, METH_VARARGS, NULL},
    {"decoder_logits", decoder_logits, METH_VARARGS, NULL},
    {"decoder_facts", decoder_facts, METH_O, NULL},
    {"decoder_report", decoder_report, METH_VARARGS, NULL},
    {"create_sampler", create_sampler, METH_VARARGS, NULL},
    {"set_sampler", set_sampler, METH_VARARGS, NULL},
    {"choose_token", choose_token, METH_VARARGS, NULL},
    {"sampler_probabilities", sampler_probabilities, METH_O, NULL},
    {"cache_capacity", cache_capacity, METH_VARARGS, NULL},
    {"move_cache", move_cache, METH_VARARGS, NULL},
    {"fill_mask", fill_mask, METH_VARARGS, NULL},
    {"chunk_end", chunk_end, METH_VARARGS, NULL},
    {0},
};
