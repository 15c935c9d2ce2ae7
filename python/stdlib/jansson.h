/* The part of Jansson's interface that tensorweld uses, filled by Python's json module. It stands
 * in for the library in a Python package that was built without it.
 *
 * A value is a Python object. A thread holds Python's lock for as long as it owns one, so it must
 * not wait meanwhile for another thread that calls Python. */
#ifndef TW_PYTHON_STDLIB_JANSSON_H
#define TW_PYTHON_STDLIB_JANSSON_H

#include <stdbool.h>
#include <stddef.h>

typedef struct json_t json_t;
typedef long long json_int_t;

typedef struct json_error_t {
    char text[160];
} json_error_t;

enum { JSON_REJECT_DUPLICATES = 1, JSON_COMPACT = 2 };

/* The caller owns these. NULL on failure. */
json_t *json_loadb(const char *text, size_t length, size_t flags, json_error_t *error);
json_t *json_loads(const char *text, size_t flags, json_error_t *error);
json_t *json_object(void);
json_t *json_array(void);
json_t *json_string(const char *text);
json_t *json_integer(json_int_t integer);
void json_decref(json_t *json);

/* These take `value` over, even if they fail. They return 0, or -1. */
int json_object_set_new(json_t *object, const char *key, json_t *value);
int json_array_append_new(json_t *array, json_t *value);

/* Always compact. For the caller to free. */
char *json_dumps(const json_t *json, size_t flags);

/* The rest take NULL and values of other types, and then give NULL, 0 or false. */
bool json_is_object(const json_t *json);
bool json_is_array(const json_t *json);
bool json_is_string(const json_t *json);
bool json_is_integer(const json_t *json);
bool json_is_boolean(const json_t *json);
bool json_is_true(const json_t *json);
bool json_equal(const json_t *a, const json_t *b);

const char *json_string_value(const json_t *json);
json_int_t json_integer_value(const json_t *json);
double json_number_value(const json_t *json);

size_t json_array_size(const json_t *array);
json_t *json_array_get(const json_t *array, size_t index);
size_t json_object_size(const json_t *object);
json_t *json_object_get(const json_t *object, const char *key);

bool next_json_member(const json_t *object, ptrdiff_t *place, const char **key, json_t **value);
#define json_object_foreach(object, key, value)                                                    \
    for (ptrdiff_t place_ = 0; next_json_member(object, &place_, &(key), &(value));)

#endif
