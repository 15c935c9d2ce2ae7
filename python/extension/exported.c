/* Exported models and their decoders, function for function. _native.pyi has the signatures. */
#include "host.h"
#include "module.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#ifdef __GLIBC__
#include <malloc.h>
#endif

static const char MODEL[] = "tensorweld.model", DECODER[] = "tensorweld.decoder",
                  SAMPLER[] = "tensorweld.sampler", MAPPING[] = "tensorweld.mapping";

static int to_model(PyObject *capsule, void *model) {
    return (*(tw_model **)model = PyCapsule_GetPointer(capsule, MODEL)) != NULL;
}

static int to_decoder(PyObject *capsule, void *decoder) {
    return (*(tw_decoder **)decoder = PyCapsule_GetPointer(capsule, DECODER)) != NULL;
}

static int to_sampler(PyObject *capsule, void *sampler) {
    return (*(tw_sampler **)sampler = PyCapsule_GetPointer(capsule, SAMPLER)) != NULL;
}

/* Models. A model's capsule keeps the files that its weights lie in mapped, as its context. */

static void free_model(PyObject *capsule) {
    tw_model_free(PyCapsule_GetPointer(capsule, MODEL));
    Py_XDECREF((PyObject *)PyCapsule_GetContext(capsule));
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

static bool find_dtype(const char *name, tw_dtype *dtype) {
    for (*dtype = 0; tw_dtype_name(*dtype); ++*dtype)
        if (!strcmp(tw_dtype_name(*dtype), name)) return true;
    PyErr_Format(PyExc_ValueError, "there is no dtype %s", name);
    return false;
}

static void unmap_file(PyObject *capsule) {
    munmap(PyCapsule_GetPointer(capsule, MAPPING), (size_t)PyCapsule_GetContext(capsule));
}

/* A mapping's capsule has its size as its context. */
static PyObject *map_file(PyObject *Py_UNUSED(module), PyObject *args) {
    int file;
    PyObject *number;
    if (!PyArg_ParseTuple(args, "iO!", &file, &PyLong_Type, &number)) return NULL;
    void *size = PyLong_AsVoidPtr(number);
    if (PyErr_Occurred()) return NULL;
    void *data = mmap(NULL, (size_t)size, PROT_READ, MAP_PRIVATE, file, 0);
    if (data == MAP_FAILED) return PyErr_SetFromErrno(PyExc_OSError);
    PyObject *capsule = PyCapsule_New(data, MAPPING, unmap_file);
    if (capsule)
        PyCapsule_SetContext(capsule, size);
    else
        munmap(data, (size_t)size);
    return capsule;
}

static bool read_piece(PyObject *item, PyObject *mappings, tw_tensor *piece) {
    PyObject *mapping;
    Py_ssize_t start, end;
    const char *name;
    tw_dtype dtype;
    if (!PyArg_ParseTuple(item, "Onns", &mapping, &start, &end, &name) || !find_dtype(name, &dtype))
        return false;
    char *data = PyCapsule_GetPointer(mapping, MAPPING);
    if (!data || PySet_Add(mappings, mapping) < 0) return false;
    if (start < 0 || end < start || (size_t)end > (size_t)PyCapsule_GetContext(mapping))
        return PyErr_SetString(PyExc_ValueError, "a weight lies outside its file"), false;
    const int64_t count = (end - start) / (Py_ssize_t)tw_dtype_size(dtype);
    *piece = tw_tensor_dense(data + start, dtype, 1, &count);
    piece->is_mapped = true;
    return true;
}

static PyObject *set_mapped_weight(PyObject *Py_UNUSED(module), PyObject *args) {
    tw_model *model;
    const char *name;
    PyObject *list;
    if (!PyArg_ParseTuple(args, "O&sO!", to_model, &model, &name, &PyList_Type, &list)) return NULL;
    PyObject *capsule = PyTuple_GetItem(args, 0), *mappings = PyCapsule_GetContext(capsule);
    if (!mappings) mappings = PySet_New(NULL);
    if (!mappings) return NULL;
    PyCapsule_SetContext(capsule, mappings);
    const int count = (int)PyList_Size(list);
    tw_tensor *pieces = calloc((size_t)count + 1, sizeof *pieces);
    if (!pieces) return PyErr_NoMemory();
    bool is_read = true;
    for (int i = 0; is_read && i < count; i++)
        is_read = read_piece(PyList_GetItem(list, i), mappings, &pieces[i]);
    tw_error error;
    const bool is_set = is_read && tw_model_set_weight(model, name, pieces, count, &error);
    free(pieces);
    return is_set ? Py_NewRef(Py_None) : is_read ? raise_error(&error) : NULL;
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
    tw_error error;
    tw_report *report = tw_program_report(tw_decoder_program(decoder), tokens, &error);
    char *json = report ? tw_report_json(report, &error) : NULL;
    tw_report_free(report);
    return string_or_error(json, &error);
}

/* Samplers. A sampler's capsule has the size of its vocabulary as its context. */

static void free_sampler(PyObject *capsule) {
    tw_sampler_free(PyCapsule_GetPointer(capsule, SAMPLER));
    Py_XDECREF((PyObject *)PyCapsule_GetContext(capsule));
}

static PyObject *create_sampler(PyObject *Py_UNUSED(module), PyObject *args) {
    long long vocabulary;
    unsigned long long seed;
    if (!PyArg_ParseTuple(args, "LK", &vocabulary, &seed)) return NULL;
    tw_error error;
    tw_sampler *sampler = tw_sampler_create(vocabulary, seed, &error);
    PyObject *capsule =
        sampler ? PyCapsule_New(sampler, SAMPLER, free_sampler) : raise_error(&error);
    if (capsule)
        PyCapsule_SetContext(capsule, Py_NewRef(PyTuple_GetItem(args, 0)));
    else
        tw_sampler_free(sampler);
    return capsule;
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
    return tw_sampler_set(sampler, key, (const void *)values, count, &error) ? Py_NewRef(Py_None)
                                                                             : raise_error(&error);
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
    {"map_file", map_file, METH_VARARGS, NULL},
    {"set_mapped_weight", set_mapped_weight, METH_VARARGS, NULL},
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
    {"trim_heap", trim_heap, METH_NOARGS, NULL},
    {"print_program", print_program, METH_VARARGS, NULL},
    {0},
};
