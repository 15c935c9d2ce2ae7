/* The functions of tensorweld/graph.h, rewrite.h and check.h. They release the GIL, which the
 * callbacks take again. A callback returns a string to refuse, and an exception ends the call. */
#include "module.h"

#include <stdio.h>

/* Steals `result`, unless it is the success that it returns. */
static PyObject *success(PyObject *result, tw_error *error) {
    if (!result) {
        error->status = TW_ERROR_HOST;
        snprintf(error->message, sizeof error->message, "a Python function raised an exception");
    } else if (PyUnicode_Check(result)) {
        PyObject *bytes = PyUnicode_AsEncodedString(result, "utf-8", "replace");
        error->status = bytes ? TW_ERROR_UNSUPPORTED : TW_ERROR_HOST;
        snprintf(error->message, sizeof error->message, "%s", bytes ? PyBytes_AsString(bytes) : "");
        Py_XDECREF(bytes);
        Py_CLEAR(result);
    }
    return result;
}

static PyObject *decoded(const char *text) {
    return text ? PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "replace")
                : Py_NewRef(Py_None);
}

/* Operators and graphs */

static PyObject *describe_operator(int index) {
    tw_operator_info op = tw_operator(index);
    PyObject *parameters = PyList_New(0), *results = PyList_New(0);
    for (int i = 0; parameters && i < op.parameter_count; i++) {
        tw_parameter_info p = tw_operator_parameter(index, i);
        parameters =
            appended(parameters, Py_BuildValue("sssiii", p.name, p.type, p.fallback, p.is_nullable,
                                               p.is_keyword_only, p.column_axis));
    }
    for (int i = 0; results && op.results[i]; i++)
        results = appended(results, PyUnicode_FromString(op.results[i]));
    return Py_BuildValue("NsNzzziii", parameters, op.name, results, op.format, op.plain,
                         op.quantiser, op.is_fused, op.is_collective, op.is_grouped);
}

static PyObject *operators(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    PyObject *list = PyList_New(0);
    for (int i = 0; list && i < tw_operator_count(); i++)
        list = appended(list, describe_operator(i));
    return list;
}

static PyObject *graph_json(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *text;
    Py_ssize_t length;
    if (!PyArg_ParseTuple(args, "s#", &text, &length)) return NULL;
    tw_error error;
    tw_graph *graph = tw_graph_parse(text, (size_t)length, "<graph>", &error);
    char *json = graph ? tw_graph_json(graph, &error) : NULL;
    tw_graph_free(graph);
    return string_or_error(json, &error);
}

/* Rules */

static PyObject *add_rules(PyObject *Py_UNUSED(module), PyObject *args) {
    tw_engine *engine;
    const char *text, *name;
    Py_ssize_t length;
    tw_error error;
    if (!PyArg_ParseTuple(args, "O&s#s", to_engine, &engine, &text, &length, &name)) return NULL;
    return none_or_error(tw_engine_add_rules(engine, text, (size_t)length, name, &error), &error);
}

static PyObject *definitions(PyObject *Py_UNUSED(module), PyObject *args) {
    tw_engine *engine = NULL;
    tw_error error;
    if (!PyArg_ParseTuple(args, "|O&", to_engine, &engine)) return NULL;
    return string_or_error(tw_definitions_json(engine, &error), &error);
}

static PyObject *emit(PyObject *Py_UNUSED(module), PyObject *args) {
    tw_engine *engine = NULL;
    const char *call, *name;
    tw_error error;
    if (!PyArg_ParseTuple(args, "sz|O&", &call, &name, to_engine, &engine)) return NULL;
    return string_or_error(tw_emit_triton(engine, call, name, &error), &error);
}

/* The replacement keeps the texts that it has traced. */
static bool trace(void *replacement, const char *arguments, const char **pattern, const char **made,
                  tw_error *error) {
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *texts = success(PyObject_CallMethod(replacement, "trace", "s", arguments), error);
    bool traced = texts && texts != Py_None && PyArg_ParseTuple(texts, "ss", pattern, made);
    if (PyErr_Occurred()) success(NULL, error);
    Py_XDECREF(texts);
    PyGILState_Release(state);
    return traced;
}

static bool accepts(void *replacement, const char *arguments, const char *match, tw_error *error) {
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *answer =
        success(PyObject_CallMethod(replacement, "accepts", "ss", arguments, match), error);
    bool accepted = answer != NULL;
    Py_XDECREF(answer);
    PyGILState_Release(state);
    return accepted;
}

/* The caller keeps the replacement alive for as long as the engine. */
static PyObject *add_replacement(PyObject *Py_UNUSED(module), PyObject *args) {
    enum { MOST = 32 };
    const char *patterns[MOST];
    tw_scalar scalars[MOST];
    tw_engine *engine;
    tw_replacement made = {
        .patterns = patterns, .scalars = scalars, .trace = trace, .accepts = accepts};
    long long first, last;
    PyObject *texts, *numbers;
    if (!PyArg_ParseTuple(args, "O&OsiLLO!sO!", to_engine, &engine, &made.context, &made.name,
                          &made.level, &first, &last, &PyList_Type, &texts, &made.example,
                          &PyList_Type, &numbers))
        return NULL;
    if (PyList_Size(texts) > MOST || PyList_Size(numbers) > MOST)
        return PyErr_Format(PyExc_ValueError, "a pattern has at most %d scalars", MOST);
    for (; made.pattern_count < PyList_Size(texts); made.pattern_count++)
        if (!PyArg_Parse(PyList_GetItem(texts, made.pattern_count), "s",
                         &patterns[made.pattern_count]))
            return NULL;
    for (tw_scalar *next = scalars; made.scalar_count < PyList_Size(numbers); next++)
        if (!PyArg_ParseTuple(PyList_GetItem(numbers, made.scalar_count++), "sd", &next->name,
                              &next->example))
            return NULL;
    made.first_token = first;
    made.last_token = last;
    tw_error error;
    return none_or_error(tw_engine_add_replacement(engine, &made, &error), &error);
}

static PyObject *allow_strides(PyObject *Py_UNUSED(module), PyObject *args) {
    tw_engine *engine;
    const char *name;
    tw_error error;
    if (!PyArg_ParseTuple(args, "O&s", to_engine, &engine, &name)) return NULL;
    return none_or_error(tw_engine_allow_strides(engine, name, &error), &error);
}

/* Rewriting */

static PyObject *pass_names(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    return list_names(tw_pass_name);
}

static PyObject *edit(PyObject *Py_UNUSED(module), PyObject *args) {
    tw_engine *engine;
    tw_edit_request request = {0};
    Py_ssize_t length;
    long long tokens;
    int wants_page, users_only;
    PyObject *pairs;
    if (!PyArg_ParseTuple(args, "O&s#LzpO!p", to_engine, &engine, &request.text, &length, &tokens,
                          &request.before_pass, &wants_page, &PyTuple_Type, &pairs, &users_only))
        return NULL;
    enum { MOST = 256 };
    tw_missing_operator missing[MOST];
    tw_edit_limits limits = {missing, 0, users_only};
    if (PyTuple_Size(pairs) > MOST)
        return PyErr_Format(PyExc_ValueError, "at most %d operators can be ruled out", MOST);
    for (tw_missing_operator *next = missing; limits.missing_count < PyTuple_Size(pairs); next++)
        if (!PyArg_ParseTuple(PyTuple_GetItem(pairs, limits.missing_count++), "ss", &next->name,
                              &next->reason))
            return NULL;
    request.length = (size_t)length;
    request.tokens = tokens;
    request.wants_page = wants_page;
    tw_error error;
    PyThreadState *thread = PyEval_SaveThread();
    tw_edits *edits = tw_engine_edit_within(engine, &request, &limits, &error);
    char *report = edits ? tw_report_json(tw_edits_report(edits), &error) : NULL;
    PyEval_RestoreThread(thread);
    PyObject *result =
        report ? Py_BuildValue("NNN", decoded(tw_edits_json(edits)),
                               string_or_error(report, &error), decoded(tw_edits_html(edits)))
               : raise_error(&error);
    tw_edits_free(edits);
    return result;
}

static PyObject *page(PyObject *Py_UNUSED(module), PyObject *args) {
    tw_program *program;
    long long tokens;
    if (!PyArg_ParseTuple(args, "O&L", to_program, &program, &tokens)) return NULL;
    tw_error error;
    char *html;
    WITHOUT_GIL(html = tw_program_html(program, tokens, &error));
    return string_or_error(html, &error);
}

/* Checking */

/* The host keeps the strings that it has returned. */
static const char *signature(void *host, const char *name) {
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *text = PyErr_Occurred() ? NULL : PyObject_CallMethod(host, "signature", "s", name);
    const char *found = text && text != Py_None ? PyUnicode_AsUTF8AndSize(text, NULL) : NULL;
    Py_XDECREF(text);
    PyGILState_Release(state);
    return found;
}

static bool read_types(PyObject *types, const tw_foreign_call *call, tw_tensor *results,
                       tw_error *error) {
    bool fits = PyList_Size(types) == call->result_count;
    for (int i = 0; fits && i < call->result_count; i++) {
        int dtype;
        PyObject *shape;
        fits = PyArg_ParseTuple(PyList_GetItem(types, i), "iO!", &dtype, &PyTuple_Type, &shape) &&
               dtype >= 0 && PyTuple_Size(shape) <= TW_MAX_RANK;
        if (fits)
            results[i] = (tw_tensor){.dtype = (tw_dtype)dtype, .rank = (int)PyTuple_Size(shape)};
        fits = fits && read_integers(shape, results[i].rank, results[i].shape);
    }
    if (fits) return true;
    error->status = PyErr_Occurred() ? TW_ERROR_HOST : TW_ERROR_UNSUPPORTED;
    snprintf(error->message, sizeof error->message,
             "%s does not return %d tensors of the IR's types", call->name, call->result_count);
    return false;
}

/* Without `results`, it runs the call. */
static bool describe(void *host, const tw_foreign_call *call, tw_tensor *results, tw_error *error) {
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *answer = NULL;
    if (!PyErr_Occurred())
        answer = PyObject_CallMethod(
            host, results ? "describe" : "call", "sNNNN", call->name, decoded(call->arguments),
            lend_tensors(call->operands, NULL, call->operand_count),
            integer_list(call->integers, call->integer_count),
            lend_tensors(call->results, NULL, results ? 0 : call->result_count));
    answer = success(answer, error);
    bool done = answer && (!results || read_types(answer, call, results, error));
    Py_XDECREF(answer);
    PyGILState_Release(state);
    return done;
}

static bool run_call(void *host, const tw_foreign_call *call, tw_error *error) {
    return describe(host, call, NULL, error);
}

typedef struct checking {
    tw_check_host host;
    tw_check_settings settings;
} checking;

static int to_checking(PyObject *tuple, void *result) {
    checking *c = result;
    *c = (checking){{NULL, signature, describe, run_call}, {.host = &c->host}};
    int builtin = 0;
    unsigned long long seed = 0;
    int parsed = PyArg_ParseTuple(tuple, "OpziKd", &c->host.context, &builtin, &c->settings.rule,
                                  &c->settings.trials, &seed, &c->settings.tolerance);
    c->settings.builtin = builtin;
    c->settings.seed = seed;
    return parsed;
}

/* Frees the check. */
static PyObject *findings_of(tw_check *check, tw_error *error) {
    PyObject *result =
        check && !PyErr_Occurred()
            ? Py_BuildValue("NN", string_or_error(tw_check_json(check, error), error),
                            string_or_error(tw_check_text(check, error), error))
            : raise_error(error);
    tw_check_free(check);
    return result;
}

static PyObject *check_rules(PyObject *Py_UNUSED(module), PyObject *args) {
    tw_engine *engine;
    checking c;
    int proves;
    if (!PyArg_ParseTuple(args, "O&O&p", to_engine, &engine, to_checking, &c, &proves)) return NULL;
    tw_error error;
    tw_check *check;
    WITHOUT_GIL(check = (proves ? tw_prove_rules : tw_check_rules)(engine, &c.settings, &error));
    return findings_of(check, &error);
}

static PyObject *check_graph(PyObject *Py_UNUSED(module), PyObject *args) {
    tw_engine *engine;
    const char *text;
    Py_ssize_t length;
    tensor_list inputs;
    checking c;
    if (!PyArg_ParseTuple(args, "O&s#O&O&", to_engine, &engine, &text, &length, to_tensors, &inputs,
                          to_checking, &c))
        return NULL;
    tw_error error;
    PyThreadState *thread = PyEval_SaveThread();
    tw_graph *graph = tw_graph_parse(text, (size_t)length, "<graph>", &error);
    tw_check *check =
        graph ? tw_check_graph(engine, graph, inputs.items, inputs.count, &c.settings, &error)
              : NULL;
    tw_graph_free(graph);
    PyEval_RestoreThread(thread);
    return findings_of(check, &error);
}

PyMethodDef TOOLKIT_METHODS[] = {
    {"operators", operators, METH_NOARGS, NULL},
    {"graph_json", graph_json, METH_VARARGS, NULL},
    {"add_rules", add_rules, METH_VARARGS, NULL},
    {"definitions", definitions, METH_VARARGS, NULL},
    {"emit", emit, METH_VARARGS, NULL},
    {"add_replacement", add_replacement, METH_VARARGS, NULL},
    {"allow_strides", allow_strides, METH_VARARGS, NULL},
    {"pass_names", pass_names, METH_NOARGS, NULL},
    {"edit", edit, METH_VARARGS, NULL},
    {"page", page, METH_VARARGS, NULL},
    {"check_rules", check_rules, METH_VARARGS, NULL},
    {"check_graph", check_graph, METH_VARARGS, NULL},
    {0},
};
