/* The memory of PyTorch's weights: noticing writes that PyTorch does not count, and giving back the
 * pages that a file can supply again. _native.pyi has the signatures. */
#include "module.h"

#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* A weight of up to SMALL bytes is read whole. EDGE bytes are read at each end of any weight. */
enum { SMALL = 64 << 10, EDGE = 64 };

/* Fingerprints */

static uint64_t mix(uint64_t hash, uint64_t word) {
    hash = (hash ^ word) * 0x9E3779B97F4A7C15U;
    return hash ^ hash >> 32;
}

static uint64_t mix_bytes(uint64_t hash, const char *bytes, size_t count) {
    uint64_t word = 0;
    for (; count >= sizeof word; bytes += sizeof word, count -= sizeof word) {
        memcpy(&word, bytes, sizeof word);
        hash = mix(hash, word);
    }
    while (count-- > 0)
        hash = mix(hash, (unsigned char)*bytes++);
    return hash;
}

static uint64_t mix_edges(uint64_t hash, const tw_tensor *tensor) {
    const size_t span = tw_tensor_span(tensor), edge = span < EDGE ? span : EDGE;
    if (span == 0) return hash;
    const char *first = tensor->data;
    return mix_bytes(mix_bytes(hash, first, edge), first + span - edge, edge);
}

/* Each is a miss of the caches and of the TLB, so all are asked for before any is read. */
static void prefetch_edges(const tensor_list *tensors) {
    for (int i = 0; i < tensors->count; i++) {
        const char *first = tensors->items[i].data;
        const size_t span = tw_tensor_span(&tensors->items[i]);
        __builtin_prefetch(first);
        if (span > 0) __builtin_prefetch(first + span - 1);
    }
}

/* Near the golden section of `count`, which spreads multiples most evenly, and prime to it. */
static int64_t lattice_step(int64_t count) {
    for (int64_t step = count * 618 / 1000;; step++) {
        int64_t a = count, b = step;
        while (b != 0) {
            const int64_t rest = a % b;
            a = b;
            b = rest;
        }
        if (a == 1) return step;
    }
}

/* People edit rows, columns and blocks: a token, a neuron, a head. This lattice meets every row and
 * column of a matrix, and any block with a few times as many elements. Each element is a
 * miss of the caches, so a batch of them is asked for at once. */
static uint64_t mix_matrix(uint64_t hash, const char *data, size_t size, const int64_t shape[2],
                           const int64_t strides[2]) {
    enum { BATCH = 64 };
    const int64_t rows = shape[0], columns = shape[1], step = lattice_step(columns);
    int64_t row = 0, column = 0;
    for (int64_t left = rows > columns ? rows : columns; left > 0; left -= BATCH) {
        const int count = left < BATCH ? (int)left : BATCH;
        const char *elements[BATCH];
        for (int i = 0; i < count; i++) {
            elements[i] = data + (size_t)(row * strides[0] + column * strides[1]) * size;
            __builtin_prefetch(elements[i]);
            row = row + 1 < rows ? row + 1 : 0;
            column += column + step < columns ? step : step - columns;
        }
        for (int i = 0; i < count; i++)
            hash = mix_bytes(hash, elements[i], size);
    }
    return hash;
}

static uint64_t mix_lattice(uint64_t hash, const tw_tensor *tensor) {
    const size_t span = tw_tensor_span(tensor), size = tw_dtype_size(tensor->dtype);
    if (span <= SMALL || tensor->rank < 2) return mix_bytes(hash, tensor->data, span);
    const int last = tensor->rank - 1;
    const int64_t rows = tensor->shape[last - 1], columns = tensor->shape[last];
    const int64_t matrices = tw_tensor_elements(tensor) / (rows * columns);
    for (int64_t matrix = 0; matrix < matrices; matrix++) {
        int64_t start = 0;
        for (int64_t axis = last - 2, left = matrix; axis >= 0; left /= tensor->shape[axis--])
            start += left % tensor->shape[axis] * tensor->strides[axis];
        hash = mix_matrix(hash, (const char *)tensor->data + (size_t)start * size, size,
                          &tensor->shape[last - 1], &tensor->strides[last - 1]);
    }
    return hash;
}

static PyObject *fingerprint(PyObject *Py_UNUSED(module), PyObject *args) {
    tensor_list tensors;
    int thorough;
    if (!PyArg_ParseTuple(args, "O&p", to_tensors, &tensors, &thorough)) return NULL;
    uint64_t hash = 0;
    if (!thorough) prefetch_edges(&tensors);
    for (int i = 0; i < tensors.count; i++)
        hash = (thorough ? mix_lattice : mix_edges)(hash, &tensors.items[i]);
    return PyLong_FromUnsignedLongLong(hash);
}

/* Takes over `result`. */
static bool mix_result(uint64_t *hash, PyObject *result) {
    if (!result) return false;
    const Py_hash_t own = PyObject_Hash(result);
    Py_DECREF(result);
    *hash = mix(*hash, (uint64_t)own);
    return own != -1;
}

/* Of the objects' addresses, and of what each function returns for each. No result is kept, so they
 * all take the same few bytes, which stay in the processor's cache. */
static PyObject *digest(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *sequence, *functions;
    if (!PyArg_ParseTuple(args, "OO!", &sequence, &PyTuple_Type, &functions)) return NULL;
    PyObject *objects = PySequence_Tuple(sequence);
    if (!objects) return NULL;
    const Py_ssize_t count = PyTuple_Size(objects), asked = PyTuple_Size(functions);
    uint64_t hash = 0;
    bool answered = true;
    for (Py_ssize_t i = 0; answered && i < count; i++) {
        PyObject *object = PyTuple_GetItem(objects, i);
        hash = mix(hash, (uintptr_t)object);
        for (Py_ssize_t j = 0; answered && j < asked; j++)
            answered = mix_result(
                &hash, PyObject_CallFunctionObjArgs(PyTuple_GetItem(functions, j), object, NULL));
    }
    Py_DECREF(objects);
    return answered ? PyLong_FromUnsignedLongLong(hash) : NULL;
}

/* Pages */

/* Bits of an entry of /proc/self/pagemap. A private mapping's page stops being the file's when it
 * is written. */
#define PRESENT ((uint64_t)1 << 63)
#define SWAPPED ((uint64_t)1 << 62)
#define OF_A_FILE ((uint64_t)1 << 61)

static bool has_only_file_pages(int pagemap, const tw_tensor *tensor) {
    enum { BATCH = 1024 };
    const size_t page = (size_t)sysconf(_SC_PAGESIZE), start = (uintptr_t)tensor->data;
    const size_t end = (start + tw_tensor_span(tensor) + page - 1) / page;
    uint64_t entries[BATCH];
    for (size_t next = start / page; next < end; next += BATCH) {
        const size_t count = end - next < BATCH ? end - next : BATCH;
        const size_t bytes = count * sizeof *entries;
        if (pread(pagemap, entries, bytes, (off_t)(next * sizeof *entries)) != (ssize_t)bytes)
            return false;
        for (size_t i = 0; i < count; i++)
            if (entries[i] & (PRESENT | SWAPPED) && !(entries[i] & OF_A_FILE)) return false;
    }
    return true;
}

/* False too where the system does not say. */
static PyObject *is_file_backed(PyObject *Py_UNUSED(module), PyObject *bytes) {
    tensor_list tensors;
    if (!to_tensors(bytes, &tensors)) return NULL;
    if (tensors.count == 0) Py_RETURN_TRUE;
    const int pagemap = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
    bool backed = pagemap >= 0;
    for (int i = 0; backed && i < tensors.count; i++)
        backed = has_only_file_pages(pagemap, &tensors.items[i]);
    if (pagemap >= 0) close(pagemap);
    return PyBool_FromLong(backed);
}

/* Only for tensors that are file-backed. Their edges stay, since each step reads those. They are
 * read first: the system maps the pages round one that it faults in. */
static PyObject *unload(PyObject *Py_UNUSED(module), PyObject *bytes) {
    tensor_list tensors;
    if (!to_tensors(bytes, &tensors)) return NULL;
    const size_t page = (size_t)sysconf(_SC_PAGESIZE);
    volatile uint64_t edges = 0;
    for (int i = 0; i < tensors.count; i++)
        edges = mix_edges(edges, &tensors.items[i]);
    for (int i = 0; i < tensors.count; i++) {
        char *data = tensors.items[i].data;
        const size_t span = tw_tensor_span(&tensors.items[i]);
        const size_t lead = EDGE + -((uintptr_t)data + EDGE) % page;
        if (span >= lead + page + EDGE)
            madvise(data + lead, (span - lead - EDGE) / page * page, MADV_DONTNEED);
    }
    Py_RETURN_NONE;
}

static PyObject *move_weights(PyObject *Py_UNUSED(module), PyObject *args) {
    tw_engine *engine;
    unsigned long long identity;
    PyObject *from, *to;
    if (!PyArg_ParseTuple(args, "O&KO!O!", to_engine, &engine, &identity, &PyLong_Type, &from,
                          &PyLong_Type, &to))
        return NULL;
    tw_engine_move_weights(engine, identity, PyLong_AsVoidPtr(from), PyLong_AsVoidPtr(to));
    Py_RETURN_NONE;
}

PyMethodDef WEIGHT_METHODS[] = {
    {"fingerprint", fingerprint, METH_VARARGS, NULL},   {"digest", digest, METH_VARARGS, NULL},
    {"is_file_backed", is_file_backed, METH_O, NULL},   {"unload", unload, METH_O, NULL},
    {"move_weights", move_weights, METH_VARARGS, NULL}, {0},
};
