/* ZIP files through Python's zipfile module. A tw_zip is a _stdlib_files.Zip. */
#include "calls.h"

#include "import/pt2/zip_file.h"

#define OBJECT(zip) ((PyObject *)(zip))

/* PyBUF_READ and PyBUF_WRITE, which the stable ABI names only from 3.11 on. */
enum { READABLE = 0x100, WRITABLE = 0x200 };

/* Ends a call that began with hold_python. False if it raised. `error` may be NULL. */
static bool finish(PyObject *result, tw_error *error) {
    char cause[256] = "";
    take_exception(cause, sizeof cause);
    if (*cause && error) tw_error_set(error, TW_ERROR_INPUT, "%s", cause);
    Py_XDECREF(result);
    release_python();
    return !*cause;
}

static bool is_value(const PyObject *result) {
    return result && result != Py_None;
}

tw_zip *tw_zip_open(int file, size_t bytes, tw_error *error) {
    hold_python();
    PyObject *result = call_stdlib("open_zip", "(iK)", file, (unsigned long long)bytes);
    PyObject *zip = is_value(result) ? Py_NewRef(result) : NULL;
    finish(result, error);
    return (tw_zip *)zip;
}

void tw_zip_close(tw_zip *zip) {
    hold_python();
    Py_XDECREF(OBJECT(zip));
    release_python();
}

const char *tw_zip_name(tw_zip *zip, int64_t index) {
    hold_python();
    PyObject *result = PyObject_CallMethod(OBJECT(zip), "name", "L", (long long)index);
    const char *name = is_value(result) ? PyBytes_AsString(result) : NULL; /* the Zip keeps it */
    finish(result, NULL);
    return name;
}

bool tw_zip_find(tw_zip *zip, const char *name, tw_zip_entry *entry) {
    long long index;
    unsigned long long bytes;
    unsigned checksum;
    int is_stored;
    hold_python();
    PyObject *result = PyObject_CallMethod(OBJECT(zip), "find", "y", name);
    const bool found =
        is_value(result) && PyArg_ParseTuple(result, "LKIp", &index, &bytes, &checksum, &is_stored);
    if (found) *entry = (tw_zip_entry){index, bytes, checksum, is_stored};
    finish(result, NULL);
    return found;
}

bool tw_zip_locate(tw_zip *zip, const tw_zip_entry *entry, size_t *offset, tw_error *error) {
    hold_python();
    PyObject *result = PyObject_CallMethod(OBJECT(zip), "locate", "L", (long long)entry->index);
    if (result) *offset = PyLong_AsSize_t(result);
    return finish(result, error);
}

int64_t tw_zip_read(tw_zip *zip, const tw_zip_entry *entry, char *data, size_t room,
                    tw_error *error) {
    hold_python();
    PyObject *result =
        PyObject_CallMethod(OBJECT(zip), "read", "LN", (long long)entry->index,
                            PyMemoryView_FromMemory(data, (Py_ssize_t)room, WRITABLE));
    if (result == Py_None) tw_error_set(error, TW_ERROR_INPUT, TW_ZIP_MISMATCH);
    const int64_t count = is_value(result) ? PyLong_AsLongLong(result) : -1;
    finish(result, error);
    return count;
}

/* A failure gives a checksum that does not match. */
uint32_t tw_zip_checksum(uint32_t checksum, const void *data, size_t bytes) {
    hold_python();
    PyObject *view = PyMemoryView_FromMemory((char *)data, (Py_ssize_t)bytes, READABLE);
    PyObject *result = call_stdlib("crc32", "(NI)", view, checksum);
    checksum = result ? (uint32_t)PyLong_AsUnsignedLong(result) : ~checksum;
    finish(result, NULL);
    return checksum;
}
