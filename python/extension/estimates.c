/* Devices and estimates, function for function. _native.pyi has the signatures. */
#include "module.h"

#include <stdlib.h>

DEFINE_HANDLE(device)
DEFINE_HANDLE(estimator)
DEFINE_HANDLE(serving_engine)

static PyObject *load_device(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *name;
    if (!PyArg_ParseTuple(args, "y", &name)) return NULL;
    tw_error error;
    return wrap_device(tw_device_load(name, &error), NULL, &error);
}

static PyObject *create_estimator(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *path;
    PyObject *pairs;
    int count;
    if (!PyArg_ParseTuple(args, "yO", &path, &pairs)) return NULL;
    tw_option *options = read_options(pairs, &count);
    if (!options) return NULL;
    tw_error error;
    PyThreadState *thread = PyEval_SaveThread();
    tw_graph *graph = tw_graph_load(path, &error);
    tw_estimator *estimator = graph ? tw_estimator_create(graph, options, count, &error) : NULL;
    tw_graph_free(graph);
    PyEval_RestoreThread(thread);
    free(options);
    return wrap_estimator(estimator, NULL, &error);
}

/* Cases */

/* The sizes are for the caller to free, even after a failure. */
static bool read_case(PyObject *args, tw_estimator **estimator, tw_step_case *step) {
    long long batch, tokens, context, value;
    int weighs_fusions;
    PyObject *pairs;
    if (!PyArg_ParseTuple(args, "O&(O&ziiLLLdO!p)", to_estimator, estimator, to_device,
                          &step->device, &step->quantize, &step->tp, &step->ranks_per_host, &batch,
                          &tokens, &context, &step->host_ms, &PyTuple_Type, &pairs,
                          &weighs_fusions))
        return false;
    step->batch = batch;
    step->tokens = tokens;
    step->context = context;
    step->weighs_fusions = weighs_fusions;
    step->size_count = (int)PyTuple_Size(pairs);
    tw_symbol_value *sizes = calloc((size_t)step->size_count + 1, sizeof *sizes);
    step->sizes = sizes;
    if (!sizes) return PyErr_NoMemory() != NULL;
    for (int i = 0; i < step->size_count; i++) {
        if (!PyArg_ParseTuple(PyTuple_GetItem(pairs, i), "sL", &sizes[i].name, &value))
            return false;
        sizes[i].value = value;
    }
    return true;
}

typedef char *answerer(tw_estimator *estimator, const tw_step_case *step, tw_error *error);

static PyObject *answer(PyObject *args, answerer *find) {
    tw_estimator *estimator;
    tw_step_case step = {0};
    PyObject *result = NULL;
    if (read_case(args, &estimator, &step)) {
        tw_error error;
        char *text;
        WITHOUT_GIL(text = find(estimator, &step, &error));
        result = string_or_error(text, &error);
    }
    free((void *)step.sizes);
    return result;
}

/* A line of JSON, and then the lines for people. It frees both. */
static char *joined(char *json, char *lines, tw_error *error) {
    char *both = NULL;
    if (lines && asprintf(&both, "%s\n%s", json, lines) < 0) {
        *error = (tw_error){TW_ERROR_MEMORY, "out of memory"};
        both = NULL;
    }
    free(lines);
    free(json);
    return both;
}

static char *describe_step(tw_estimator *estimator, const tw_step_case *step, tw_error *error) {
    tw_estimate *estimate = tw_estimator_step(estimator, step, error);
    char *json = estimate ? tw_estimate_json(estimate, NULL, error) : NULL;
    char *both = joined(json, json ? tw_estimate_text(estimate, error) : NULL, error);
    tw_estimate_free(estimate);
    return both;
}

static char *describe_rewrites(tw_estimator *estimator, const tw_step_case *step, tw_error *error) {
    tw_report *report = tw_estimator_report(estimator, step, error);
    char *json = report ? tw_report_json(report, error) : NULL;
    tw_report_free(report);
    return json;
}

static PyObject *estimate_step(PyObject *Py_UNUSED(module), PyObject *args) {
    return answer(args, describe_step);
}

static PyObject *estimate_report(PyObject *Py_UNUSED(module), PyObject *args) {
    return answer(args, describe_rewrites);
}

static PyObject *estimate_trace(PyObject *Py_UNUSED(module), PyObject *args) {
    return answer(args, tw_estimator_trace);
}

static PyObject *list_suggestions(const tw_suggestions *found) {
    PyObject *list = PyList_New(0);
    const tw_suggestion *each;
    for (int i = 0; list && (each = tw_suggestion_at(found, i)); i++)
        list = appended(list,
                        Py_BuildValue("ssyidNsss", each->name, each->operators, each->source,
                                      each->count, each->gain_ms, PyBool_FromLong(each->is_proved),
                                      each->rules, each->kernel, each->test));
    return list;
}

static PyObject *suggest(PyObject *Py_UNUSED(module), PyObject *args) {
    tw_estimator *estimator;
    tw_step_case step = {0};
    PyObject *result = NULL;
    if (read_case(args, &estimator, &step)) {
        tw_error error;
        tw_suggestions *found;
        WITHOUT_GIL(found = tw_estimator_suggest(estimator, &step, &error));
        result = found ? list_suggestions(found) : raise_error(&error);
        tw_suggestions_free(found);
    }
    free((void *)step.sizes);
    return result;
}

/* Deployments */

static PyObject *load_serving_engine(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *name = NULL;
    tw_device *device;
    if (!PyArg_ParseTuple(args, "O&|y", to_device, &device, &name)) return NULL;
    tw_error error;
    if (!name) name = tw_usual_serving_engine(device);
    return wrap_serving_engine(tw_serving_engine_load(name, &error), NULL, &error);
}

static PyObject *serve(PyObject *Py_UNUSED(module), PyObject *args) {
    tw_estimator *estimator;
    tw_deployment d = {0};
    long long counts[6];
    double rate;
    if (!PyArg_ParseTuple(args, "O&O&O&(zziiiiiid)(LLLdLLL)", to_estimator, &estimator, to_device,
                          &d.device, to_serving_engine, &d.engine, &d.quantize, &d.kv_cache, &d.tp,
                          &d.dp, &d.ep, &d.pp, &d.prefill_tp, &d.draft_tokens, &d.acceptance,
                          &counts[0], &counts[1], &counts[2], &rate, &counts[3], &counts[4],
                          &counts[5]))
        return NULL;
    const tw_load load = {counts[0], counts[1], counts[2], rate, counts[3], counts[4], counts[5]};
    tw_error error;
    tw_serving *serving;
    WITHOUT_GIL(serving = tw_estimator_serve(estimator, &d, &load, &error));
    char *json = serving ? tw_serving_json(serving, &error) : NULL;
    char *both = joined(json, json ? tw_serving_text(serving, &error) : NULL, &error);
    tw_serving_free(serving);
    return string_or_error(both, &error);
}

PyMethodDef ESTIMATE_METHODS[] = {
    {"load_serving_engine", load_serving_engine, METH_VARARGS, NULL},
    {"serve", serve, METH_VARARGS, NULL},
    {"load_device", load_device, METH_VARARGS, NULL},
    {"create_estimator", create_estimator, METH_VARARGS, NULL},
    {"estimate_step", estimate_step, METH_VARARGS, NULL},
    {"estimate_report", estimate_report, METH_VARARGS, NULL},
    {"estimate_trace", estimate_trace, METH_VARARGS, NULL},
    {"suggest", suggest, METH_VARARGS, NULL},
    {0},
};
