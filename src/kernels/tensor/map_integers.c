/* Operands are widened to 64 bits a chunk at a time. Attention masks are large, and are made of
 * comparisons and of logic on booleans, so those two go straight to bytes. */
#include <assert.h>

#include "kernels/elements.h"
#include "kernels/tensor/mapping.h"

enum { OUT, LEFT }; /* the right operand is the last, and so the left one too if that is alone */

#define EACH(type, value)                                                                          \
    for (int64_t i = 0; i < count; i++)                                                            \
        out[i] = (type)(value);                                                                    \
    break

/* Arithmetic is unsigned, so that it wraps. */
static void compute(tw_scalar_op op, int64_t *restrict out, const int64_t *a, const int64_t *b,
                    int64_t count) {
    switch (op) {
    case TW_SCALAR_NEG: EACH(int64_t, -(uint64_t)a[i]);
    case TW_SCALAR_ABS: EACH(int64_t, a[i] < 0 ? -(uint64_t)a[i] : (uint64_t)a[i]);
    case TW_SCALAR_BITWISE_NOT: EACH(int64_t, ~a[i]);
    case TW_SCALAR_ADD: EACH(int64_t, (uint64_t)a[i] + (uint64_t)b[i]);
    case TW_SCALAR_SUB: EACH(int64_t, (uint64_t)a[i] - (uint64_t)b[i]);
    case TW_SCALAR_MUL: EACH(int64_t, (uint64_t)a[i] * (uint64_t)b[i]);
    case TW_SCALAR_MINIMUM: EACH(int64_t, tw_min(a[i], b[i]));
    case TW_SCALAR_MAXIMUM: EACH(int64_t, tw_max(a[i], b[i]));
    case TW_SCALAR_BITWISE_AND: EACH(int64_t, a[i] & b[i]);
    case TW_SCALAR_BITWISE_OR: EACH(int64_t, a[i] | b[i]);
    case TW_SCALAR_BITWISE_XOR: EACH(int64_t, a[i] ^ b[i]);
    default: assert(!"an operator on integers");
    }
}

/* By the difference's sign, less any overflow. Compilers vectorise that, but the baseline x86 has
 * no comparison of 64-bit lanes. */
static uint64_t is_less(int64_t a, int64_t b) {
    const uint64_t x = (uint64_t)a, y = (uint64_t)b, difference = x - y;
    return (difference ^ ((x ^ y) & (difference ^ x))) >> 63;
}

static void compare(tw_scalar_op op, uint8_t *restrict out, const int64_t *a, const int64_t *b,
                    int64_t count) {
    switch (op) {
    case TW_SCALAR_EQ: EACH(uint8_t, a[i] == b[i]);
    case TW_SCALAR_NE: EACH(uint8_t, a[i] != b[i]);
    case TW_SCALAR_LT: EACH(uint8_t, is_less(a[i], b[i]));
    default: EACH(uint8_t, is_less(b[i], a[i]) ^ 1);
    }
}

static void combine(tw_scalar_op op, uint8_t *restrict out, const uint8_t *a, const uint8_t *b,
                    int64_t count) {
    switch (op) {
    case TW_SCALAR_BITWISE_NOT: EACH(uint8_t, a[i] == 0);
    case TW_SCALAR_BITWISE_AND: EACH(uint8_t, (a[i] != 0) & (b[i] != 0));
    case TW_SCALAR_BITWISE_OR: EACH(uint8_t, (a[i] | b[i]) != 0);
    default: EACH(uint8_t, (a[i] != 0) ^ (b[i] != 0));
    }
}

static bool is_comparison(tw_scalar_op op) {
    return op == TW_SCALAR_EQ || op == TW_SCALAR_NE || op == TW_SCALAR_LT || op == TW_SCALAR_LE;
}

static bool is_logic(const tw_mapping *job) {
    bool bitwise = job->op == TW_SCALAR_BITWISE_NOT || job->op == TW_SCALAR_BITWISE_AND ||
                   job->op == TW_SCALAR_BITWISE_OR || job->op == TW_SCALAR_BITWISE_XOR;
    return bitwise && job->dtypes[OUT] == TW_BOOL && job->dtypes[LEFT] == TW_BOOL &&
           job->dtypes[job->count] == TW_BOOL;
}

/* A chunk of an operand as adjacent i64, in place or in `buffer`. A repeated element is still in
 * the buffer from the first chunk. */
static const int64_t *integer_chunk(const tw_mapping *job, const tw_strided_run *run, int operand,
                                    int64_t first, int64_t count, int64_t *buffer) {
    int64_t step = run->steps[operand];
    const char *data = run->data[operand] + first * step;
    if (job->dtypes[operand] == TW_I64 && step == sizeof *buffer) return (const int64_t *)data;
    if (step != 0 || first == 0) tw_load_integers(buffer, data, step, job->dtypes[operand], count);
    return buffer;
}

static void integer_run(void *context, const tw_strided_run *run) {
    const tw_mapping *job = context;
    int64_t left[TW_CHUNK], right[TW_CHUNK], results[TW_CHUNK];
    for (int64_t done = 0; done < run->length; done += TW_CHUNK) {
        int64_t count = tw_min(TW_CHUNK, run->length - done);
        const int64_t *a = integer_chunk(job, run, LEFT, done, count, left);
        const int64_t *b = integer_chunk(job, run, job->count, done, count, right);
        char *out = run->data[OUT] + done * run->steps[OUT];
        if (is_comparison(job->op)) {
            compare(job->op, (uint8_t *)out, a, b, count);
        } else {
            compute(job->op, results, a, b, count);
            tw_store_integers(out, run->steps[OUT], job->dtypes[OUT], results, count);
        }
    }
}

static const uint8_t *boolean_chunk(const tw_strided_run *run, int operand, int64_t first,
                                    int64_t count, uint8_t *buffer) {
    int64_t step = run->steps[operand];
    const char *data = run->data[operand] + first * step;
    if (step == 1) return (const uint8_t *)data;
    if (step != 0 || first == 0) tw_move_elements(buffer, 1, data, step, 1, count);
    return buffer;
}

static void boolean_run(void *context, const tw_strided_run *run) {
    const tw_mapping *job = context;
    uint8_t left[TW_CHUNK], right[TW_CHUNK];
    for (int64_t done = 0; done < run->length; done += TW_CHUNK) {
        int64_t count = tw_min(TW_CHUNK, run->length - done);
        combine(job->op, (uint8_t *)run->data[OUT] + done,
                boolean_chunk(run, LEFT, done, count, left),
                boolean_chunk(run, job->count, done, count, right), count);
    }
}

void tw_plan_integers(tw_mapping *mapping) {
    mapping->visit = is_logic(mapping) ? boolean_run : integer_run;
    mapping->work = is_logic(mapping) ? 1 : 4;
}
