/* Exported models and their weights, function for function. _native.pyi has the signatures. */
#include "module.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#ifdef __GLIBC__
#include <malloc.h>
#endif

static const char MAPPING[] = "tensorweld.mapping";

/* A model keeps a set of the mappings that its weights lie in. */
DEFINE_HANDLE(model)

static PyObject *load_model(PyObject *Py_UNUSED(module), PyObject *args) {
    const char *path;
    if (!PyArg_ParseTuple(args, "y", &path)) return NULL;
    tw_error error;
    tw_model *model;
    WITHOUT_GIL(model = tw_model_load(path, &error));
    return wrap_model(model, NULL, &error);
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

static bool read_part(PyObject *item, PyObject *mappings, tw_tensor *part) {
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
    *part = tw_tensor_dense(data + start, dtype, 1, &count);
    part->is_mapped = true;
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
    tw_tensor *parts = calloc((size_t)count + 1, sizeof *parts);
    if (!parts) return PyErr_NoMemory();
    bool is_read = true;
    for (int i = 0; is_read && i < count; i++)
        is_read = read_part(PyList_GetItem(list, i), mappings, &parts[i]);
    tw_error error;
    const bool is_set = is_read && tw_model_set_weight(model, name, parts, count, &error);
    free(parts);
    return is_read ? none_or_error(is_set, &error) : NULL;
}

/* Parsing a tokenizer leaves as much again in freed blocks. */
static PyObject *trim_heap(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
#ifdef __GLIBC__
    malloc_trim(0);
#endif
    Py_RETURN_NONE;
}

PyMethodDef MODEL_METHODS[] = {
    {"load_model", load_model, METH_VARARGS, NULL},
    {"extra_file", extra_file, METH_VARARGS, NULL},
    {"map_file", map_file, METH_VARARGS, NULL},
    {"set_mapped_weight", set_mapped_weight, METH_VARARGS, NULL},
    {"trim_heap", trim_heap, METH_NOARGS, NULL},
    {0},
};
