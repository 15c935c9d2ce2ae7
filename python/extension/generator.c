/* Generators and lookups, function for function. _native.pyi has the signatures. */
#include "module.h"

/* A generator keeps its arguments alive: the engine, the model, the draft and the relay. */
DEFINE_HANDLE(generator)
DEFINE_HANDLE(lookup)

static int64_t integer_count(Py_ssize_t bytes) {
    return bytes / (Py_ssize_t)sizeof(int64_t);
}

/* An exception stays set, and so is what the step raises. */
static bool relay(void *callable, const int64_t *message, int64_t count) {
    const PyGILState_STATE state = PyGILState_Ensure();
    PyObject *result = PyObject_CallFunction(callable, "y#", (const char *)message,
                                             (Py_ssize_t)count * (Py_ssize_t)sizeof *message);
    const bool is_sent = result != NULL;
    Py_XDECREF(result);
    PyGILState_Release(state);
    return is_sent;
}

static PyObject *create_generator(PyObject *Py_UNUSED(module), PyObject *args) {
    tw_engine *engine;
    tw_model *model;
    tw_generator_settings s = {0};
    unsigned long long cache_bytes, prefix_bytes;
    int forgets, is_int8, looks_up;
    PyObject *draft, *callable;
    if (!PyArg_ParseTuple(args, "O&O&KKppiipOO", to_engine, &engine, to_model, &model, &cache_bytes,
                          &prefix_bytes, &forgets, &is_int8, &s.max_batch, &s.chunk_tokens,
                          &looks_up, &draft, &callable) ||
        (draft != Py_None && !to_generator(draft, &s.draft)))
        return NULL;
    s.cache_bytes = cache_bytes;
    s.prefix_bytes = prefix_bytes;
    s.forgets_prefixes = forgets;
    s.int8_cache = is_int8;
    s.looks_up = looks_up;
    s.relay = callable == Py_None ? NULL : relay;
    s.relay_context = callable;
    tw_error error;
    tw_generator *generator;
    WITHOUT_GIL(generator = tw_generator_create(engine, model, &s, &error));
    return wrap_generator(generator, args, &error);
}

/* The callable fills the memory that it is lent. Its exception must not end the others' step. */
static bool constrain(void *pair, int64_t previous, uint8_t *allowed) {
    const PyGILState_STATE state = PyGILState_Ensure();
    PyObject *callable = PyTuple_GetItem(pair, 0);
    PyObject *memory = lend_memory(allowed, PyLong_AsSize_t(PyTuple_GetItem(pair, 1)));
    PyObject *result = PyObject_CallFunction(callable, "LN", (long long)previous, memory);
    const bool is_known = result == Py_True;
    if (!result) PyErr_WriteUnraisable(callable);
    Py_XDECREF(result);
    PyGILState_Release(state);
    return is_known;
}

/* Returns the number, and an object that must live for as long as the request. */
static PyObject *submit_request(PyObject *Py_UNUSED(module), PyObject *args) {
    tw_generator *generator;
    tw_request r = {0};
    const char *prompt, *is_token, *stops, *source;
    Py_ssize_t prompt_bytes, flag_count, stop_bytes, source_bytes;
    long long most, rows;
    int logprobs, scores_prompt;
    PyObject *sampler, *callable;
    if (!PyArg_ParseTuple(args, "O&y#y#Ly#OsipOy#L", to_generator, &generator, &prompt,
                          &prompt_bytes, &is_token, &flag_count, &most, &stops, &stop_bytes,
                          &sampler, &r.salt, &logprobs, &scores_prompt, &callable, &source,
                          &source_bytes, &rows) ||
        (sampler != Py_None && !to_sampler(sampler, &r.sampler)))
        return NULL;
    r.prompt = (const void *)prompt;
    r.prompt_length = integer_count(prompt_bytes);
    r.is_token = flag_count == r.prompt_length ? (const void *)is_token : NULL;
    r.max_new_tokens = most;
    r.stop_tokens = (const void *)stops;
    r.stop_token_count = (int)integer_count(stop_bytes);
    r.wants_logprobs = logprobs >= 0;
    r.top_logprobs = logprobs > 0 ? logprobs : 0;
    r.scores_prompt = scores_prompt;
    const int64_t shape[] = {rows ? rows : integer_count(source_bytes),
                             rows ? source_bytes / (Py_ssize_t)sizeof(float) / rows : 0};
    const tw_tensor given =
        tw_tensor_dense((void *)source, rows ? TW_F32 : TW_I64, rows ? 2 : 1, shape);
    r.source = source_bytes ? &given : NULL;
    const long long mask_bytes = (tw_generator_describe(generator).vocabulary + 7) / 8;
    PyObject *kept = Py_BuildValue("OLO", callable, mask_bytes, sampler);
    if (!kept) return NULL;
    r.constrain = callable == Py_None ? NULL : constrain;
    r.context = kept;
    tw_error error;
    const long long number = tw_generator_submit(generator, &r, &error);
    PyObject *result = number ? Py_BuildValue("LO", number, kept) : raise_error(&error);
    if (!result) tw_generator_cancel(generator, number);
    Py_DECREF(kept);
    return result;
}

static PyObject *cancel_request(PyObject *Py_UNUSED(module), PyObject *args) {
    tw_generator *generator;
    long long number;
    if (!PyArg_ParseTuple(args, "O&L", to_generator, &generator, &number)) return NULL;
    return PyBool_FromLong(tw_generator_cancel(generator, number));
}

static PyObject *event_tuple(const tw_event *event) {
    PyObject *top = PyList_New(0), *failure = NULL;
    for (int i = 0; top && i < event->top_count; i++)
        top = appended(top, Py_BuildValue("Lf", (long long)event->top[i].token,
                                          (double)event->top[i].logprob));
    if (event->error) failure = exception_of(event->error);
    return Py_BuildValue("LiNLfNN", (long long)event->chosen.token, (int)event->finish,
                         PyBool_FromLong(event->is_of_prompt), (long long)event->reused_tokens,
                         (double)event->chosen.logprob, top,
                         event->error ? failure : Py_NewRef(Py_None));
}

/* Events go straight to their requests' lists, so that no signal can come between and lose one. */
static PyObject *step_generator(PyObject *Py_UNUSED(module), PyObject *args) {
    tw_generator *generator;
    PyObject *lists;
    if (!PyArg_ParseTuple(args, "O&O!", to_generator, &generator, &PyDict_Type, &lists))
        return NULL;
    tw_error error;
    python_host python;
    python_host_enter(&python, NULL, NULL);
    const bool ran = tw_generator_step(generator, &python.host, &error);
    python_host_leave(&python);
    if (!ran) return raise_error(&error);
    PyObject *type, *raised, *traceback; /* a signal's, within a draft's step */
    PyErr_Fetch(&type, &raised, &traceback);
    int64_t count;
    const tw_event *events = tw_generator_events(generator, &count);
    PyObject *ended = PyList_New(0);
    for (int64_t i = 0; ended && i < count; i++) {
        PyObject *number = PyLong_FromLongLong(events[i].request);
        PyObject *list = number ? PyObject_GetItem(lists, number) : NULL;
        if (list) list = appended(list, event_tuple(&events[i]));
        if (!list || (events[i].finish && PyList_Append(ended, number) < 0)) Py_CLEAR(ended);
        Py_XDECREF(list);
        Py_XDECREF(number);
    }
    if (!type) return ended;
    Py_XDECREF(ended);
    PyErr_Restore(type, raised, traceback);
    return NULL;
}

static PyObject *follow_generator(PyObject *Py_UNUSED(module), PyObject *args) {
    tw_generator *generator;
    const char *message;
    Py_ssize_t bytes;
    if (!PyArg_ParseTuple(args, "O&y#", to_generator, &generator, &message, &bytes)) return NULL;
    tw_error error;
    bool ran;
    WITHOUT_GIL(ran = tw_generator_follow(generator, (const void *)message, integer_count(bytes),
                                          NULL, &error));
    return none_or_error(ran, &error);
}

static PyObject *take_cache_memory(PyObject *Py_UNUSED(module), PyObject *capsule) {
    tw_generator *generator;
    if (!to_generator(capsule, &generator)) return NULL;
    bool took;
    WITHOUT_GIL(took = tw_generator_take_memory(generator));
    return PyBool_FromLong(took);
}

static PyObject *generator_facts(PyObject *Py_UNUSED(module), PyObject *capsule) {
    tw_generator *generator;
    if (!to_generator(capsule, &generator)) return NULL;
    const tw_generator_info i = tw_generator_describe(generator);
    const int64_t numbers[] = {i.vocabulary,
                               i.max_length,
                               i.capacity,
                               (int64_t)i.budget_bytes,
                               (int64_t)i.used_bytes,
                               (int64_t)i.held_bytes,
                               i.running,
                               i.waiting,
                               i.steps,
                               i.prompt_tokens,
                               i.reused_tokens,
                               i.new_tokens,
                               i.guesses,
                               i.right_guesses,
                               i.preemptions};
    return Py_BuildValue("zzN", i.unpaged_reason, i.unguessed_reason,
                         integer_list(numbers, (int)(sizeof numbers / sizeof *numbers)));
}

static PyObject *default_cache_bytes(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    return PyLong_FromSize_t(tw_default_cache_bytes());
}

/* Lookups */

static PyObject *create_lookup(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    tw_error error;
    tw_lookup *lookup = tw_lookup_create(&error);
    return wrap_lookup(lookup, NULL, &error);
}

static PyObject *lookup_guess(PyObject *Py_UNUSED(module), PyObject *args) {
    tw_lookup *lookup;
    const char *tokens;
    Py_ssize_t bytes;
    if (!PyArg_ParseTuple(args, "O&y#", to_lookup, &lookup, &tokens, &bytes)) return NULL;
    int64_t guesses[TW_MAX_GUESSES];
    const int count = tw_lookup_guess(lookup, (const void *)tokens, integer_count(bytes), guesses);
    return integer_list(guesses, count);
}

static PyObject *lookup_note_step(PyObject *Py_UNUSED(module), PyObject *args) {
    tw_lookup *lookup;
    long long tokens;
    double milliseconds;
    if (!PyArg_ParseTuple(args, "O&Ld", to_lookup, &lookup, &tokens, &milliseconds)) return NULL;
    tw_lookup_note_step(lookup, tokens, milliseconds);
    Py_RETURN_NONE;
}

PyMethodDef GENERATOR_METHODS[] = {
    {"create_generator", create_generator, METH_VARARGS, NULL},
    {"submit_request", submit_request, METH_VARARGS, NULL},
    {"cancel_request", cancel_request, METH_VARARGS, NULL},
    {"step_generator", step_generator, METH_VARARGS, NULL},
    {"follow_generator", follow_generator, METH_VARARGS, NULL},
    {"take_cache_memory", take_cache_memory, METH_O, NULL},
    {"generator_facts", generator_facts, METH_O, NULL},
    {"default_cache_bytes", default_cache_bytes, METH_NOARGS, NULL},
    {"create_lookup", create_lookup, METH_NOARGS, NULL},
    {"lookup_guess", lookup_guess, METH_VARARGS, NULL},
    {"lookup_note_step", lookup_note_step, METH_VARARGS, NULL},
    {0},
};
