#include "calls.h"
#include "jansson.h"

#define OBJECT(json) ((PyObject *)(json))

/* Owning */

/* The caller has taken a hold, which goes with the value. */
static json_t *owned(PyObject *value, json_error_t *error) {
    if (value) return (json_t *)value;
    take_exception(error ? error->text : NULL, sizeof error->text);
    release_python();
    return NULL;
}

json_t *json_loadb(const char *text, size_t length, size_t flags, json_error_t *error) {
    hold_python();
    return owned(call_stdlib("parse_json", "(s#i)", text, (Py_ssize_t)length,
                             (flags & JSON_REJECT_DUPLICATES) != 0),
                 error);
}

json_t *json_loads(const char *text, size_t flags, json_error_t *error) {
    return json_loadb(text, strlen(text), flags, error);
}

json_t *json_object(void) {
    hold_python();
    return owned(PyDict_New(), NULL);
}

json_t *json_array(void) {
    hold_python();
    return owned(PyList_New(0), NULL);
}

json_t *json_string(const char *text) {
    hold_python();
    return owned(PyUnicode_FromString(text), NULL);
}

json_t *json_integer(json_int_t integer) {
    hold_python();
    return owned(PyLong_FromLongLong(integer), NULL);
}

void json_decref(json_t *json) {
    if (!json) return;
    Py_DECREF(OBJECT(json));
    release_python();
}

static int taken_over(json_t *value, bool is_placed) {
    if (value) take_exception(NULL, 0);
    json_decref(value);
    return is_placed ? 0 : -1;
}

int json_object_set_new(json_t *object, const char *key, json_t *value) {
    return taken_over(value, value && json_is_object(object) &&
                                 PyDict_SetItemString(OBJECT(object), key, OBJECT(value)) == 0);
}

int json_array_append_new(json_t *array, json_t *value) {
    return taken_over(value, value && json_is_array(array) &&
                                 PyList_Append(OBJECT(array), OBJECT(value)) == 0);
}

char *json_dumps(const json_t *json, size_t Py_UNUSED(flags)) {
    PyObject *bytes = call_stdlib("dump_json", "(O)", json);
    char *text = bytes ? strdup(PyBytes_AsString(bytes)) : NULL;
    Py_XDECREF(bytes);
    take_exception(NULL, 0);
    return text;
}

/* Reading */

bool json_is_object(const json_t *json) {
    return json && PyDict_CheckExact(OBJECT(json));
}

bool json_is_array(const json_t *json) {
    return json && PyList_CheckExact(OBJECT(json));
}

bool json_is_string(const json_t *json) {
    return json_string_value(json) != NULL;
}

bool json_is_integer(const json_t *json) {
    return json && PyLong_CheckExact(OBJECT(json));
}

bool json_is_boolean(const json_t *json) {
    return json && PyBool_Check(OBJECT(json));
}

bool json_is_true(const json_t *json) {
    return OBJECT(json) == Py_True;
}

bool json_equal(const json_t *a, const json_t *b) {
    if (!a || !b) return false;
    const bool is_equal = PyObject_RichCompareBool(OBJECT(a), OBJECT(b), Py_EQ) == 1;
    take_exception(NULL, 0);
    return is_equal;
}

const char *json_string_value(const json_t *json) {
    if (!json || !PyUnicode_CheckExact(OBJECT(json))) return NULL;
    const char *text = PyUnicode_AsUTF8AndSize(OBJECT(json), NULL);
    if (!text) take_exception(NULL, 0);
    return text;
}

json_int_t json_integer_value(const json_t *json) {
    return json_is_integer(json) ? PyLong_AsLongLong(OBJECT(json)) : 0;
}

double json_number_value(const json_t *json) {
    return json && PyFloat_CheckExact(OBJECT(json)) ? PyFloat_AsDouble(OBJECT(json))
                                                    : (double)json_integer_value(json);
}

size_t json_array_size(const json_t *array) {
    return json_is_array(array) ? (size_t)PyList_Size(OBJECT(array)) : 0;
}

json_t *json_array_get(const json_t *array, size_t index) {
    if (index >= json_array_size(array)) return NULL;
    return (json_t *)PyList_GetItem(OBJECT(array), (Py_ssize_t)index);
}

size_t json_object_size(const json_t *object) {
    return json_is_object(object) ? (size_t)PyDict_Size(OBJECT(object)) : 0;
}

json_t *json_object_get(const json_t *object, const char *key) {
    if (!key || !json_is_object(object)) return NULL;
    return (json_t *)PyDict_GetItemString(OBJECT(object), key);
}

bool next_json_member(const json_t *object, ptrdiff_t *place, const char **key, json_t **value) {
    PyObject *name, *member;
    if (!json_is_object(object) || !PyDict_Next(OBJECT(object), place, &name, &member))
        return false;
    const char *text = json_string_value((json_t *)name);
    *key = text ? text : "";
    *value = (json_t *)member;
    return true;
}
