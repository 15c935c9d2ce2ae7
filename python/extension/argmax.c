/* torch.argmax of logits of 16 bits, which PyTorch would widen and then search one by one. */
#include "module.h"

enum { BLOCK = 256, F16_INFINITY = 0x7c00, BF16_INFINITY = 0x7f80 };

/* In the order of the numbers. Both zeros are equal, and so are all NaNs, which are greatest. */
static int16_t key_of(int16_t bits, int16_t infinity) {
    const int16_t magnitude = (int16_t)(bits & INT16_MAX), sign = (int16_t)-(bits < 0);
    const int16_t is_nan = (int16_t)-(magnitude > infinity);
    return (int16_t)((((magnitude ^ sign) - sign) & ~is_nan) | (INT16_MAX & is_nan));
}

/* The first of equals wins. With blocks, and keys without a branch, compilers vectorise it. */
static int64_t argmax(const int16_t *row, int64_t count, int16_t infinity) {
    int16_t greatest = INT16_MIN;
    int64_t best = 0;
    for (int64_t first = 0; first < count; first += BLOCK) {
        const int64_t end = first + BLOCK < count ? first + BLOCK : count;
        int16_t own = INT16_MIN;
        for (int64_t i = first; i < end; i++) {
            const int16_t key = key_of(row[i], infinity);
            own = (int16_t)(key > own ? key : own);
        }
        if (own <= greatest) continue;
        greatest = own;
        best = first;
    }
    while (key_of(row[best], infinity) != greatest)
        best++;
    return best;
}

/* Of each sequence's last token, in [batch, tokens, vocabulary]. None for any other logits. */
static PyObject *last_argmax(PyObject *Py_UNUSED(module), PyObject *bytes) {
    tensor_list given;
    if (!to_tensors(bytes, &given)) return NULL;
    const tw_tensor *logits = given.items;
    if (given.count != 1 || (logits->dtype != TW_F16 && logits->dtype != TW_BF16) ||
        logits->rank != 3 || logits->strides[2] != 1 || tw_tensor_elements(logits) == 0)
        Py_RETURN_NONE;
    const int16_t infinity = logits->dtype == TW_F16 ? F16_INFINITY : BF16_INFINITY;
    const int16_t *row =
        (const int16_t *)logits->data + (logits->shape[1] - 1) * logits->strides[1];
    PyObject *tokens = PyList_New(0);
    for (int64_t i = 0; tokens && i < logits->shape[0]; i++) {
        const int64_t token = argmax(row + i * logits->strides[0], logits->shape[2], infinity);
        tokens = appended(tokens, PyLong_FromLongLong(token));
    }
    return tokens;
}

PyMethodDef ARGMAX_METHODS[] = {
    {"last_argmax", last_argmax, METH_O, NULL},
    {0},
};
