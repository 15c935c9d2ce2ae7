/* What the kernels' tests share: a run for each kernel set, pretend threads, and tensors in heap
 * blocks of their exact size, so that a sanitizer sees every overrun. */
#ifndef TW_TESTS_KERNELS_HARNESS_H
#define TW_TESTS_KERNELS_HARNESS_H

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "base/dtype.h"
#include "kernels/gemm.h"

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define FORMAT(id) (&TW_WEIGHT_FORMATS[TW_WEIGHT_##id])

static const tw_dtype FLOATS[] = {TW_BF16, TW_F16, TW_F32};

/* A test's state. It owns all memory that the functions below return, until release(). */
typedef struct fixture {
    const tw_kernel_set *set;
    tw_machine machine, reference; /* one thread and no scratch, on `set` and on the reference */
    uint64_t random;
    struct allocation *allocations;
} fixture;

/* Runs the tests on each set that the processor has, and returns the number of failures. */
int run_on_every_set(const struct CMUnitTest *tests, size_t count);
/* For tests of products: also on the variants of variants.h. */
int run_on_every_variant(const struct CMUnitTest *tests, size_t count);

void *allocate(fixture *f, size_t bytes, size_t alignment); /* filled with 0xff: NaN, or -1 */
void release(fixture *f);
int64_t random_below(fixture *f, int64_t bound);

typedef struct shape {
    int rank;
    int64_t sizes[TW_MAX_RANK];
} shape;

#define SHAPE(...) ((shape){(int)COUNT(((int64_t[]){__VA_ARGS__})), {__VA_ARGS__}})

typedef enum layout {
    DENSE,
    PADDED,       /* rows, with gaps along every other axis */
    REPEAT_FIRST, /* stride 0 along the first axis */
    SPREAD,       /* gaps between all elements */
    TRANSPOSED,   /* the first axis is the innermost */
    REPEAT_LAST,  /* stride 0 along the last axis */
    LAYOUT_COUNT,
} layout;

tw_tensor blank_tensor(fixture *f, tw_dtype dtype, shape sizes, layout order);
/* Floats are within 2 of zero, and integers take their whole range. */
tw_tensor random_tensor(fixture *f, tw_dtype dtype, shape sizes, layout order);
tw_tensor filled_tensor(fixture *f, tw_dtype dtype, shape sizes, double value);
shape shape_of(const tw_tensor *tensor);

/* Views */
tw_tensor slice(tw_tensor tensor, int axis, int64_t begin, int64_t count);
tw_tensor swap_axes(tw_tensor tensor, int first, int second);
tw_tensor broadcast(tw_tensor tensor, shape sizes); /* aligns the last axes */

void *element(const tw_tensor *tensor, int64_t position);
double *values_of(fixture *f, const tw_tensor *tensor); /* in row-major order */

/* Unfused steps, into new tensors. */
tw_tensor cast(fixture *f, tw_tensor in, tw_dtype dtype);
tw_tensor apply(fixture *f, tw_scalar_op op, tw_dtype dtype, tw_tensor a, tw_tensor b);

/* Any NaN counts as any other. */
void assert_same_bits(const tw_tensor *actual, const tw_tensor *expected);
/* That `actual` is `expected`, off by at most `error`, and then rounded to `dtype`. */
void assert_rounded(double actual, double expected, double error, tw_dtype dtype);

/* Repeats a call on 1, 2, 3 and 5 pretend threads, which take tasks in a shuffled order, and checks
 * that the outputs get the same bits each time:
 *
 *   for (trial t = TRIAL(f, &out); next_trial(&t);) tw_copy(&t.machine, &out, &in); */
typedef struct trial {
    fixture *owner;
    const tw_tensor *outputs[3];
    tw_machine machine;
    tw_tensor first_results[3];
    size_t round;
} trial;

#define TRIAL(f, ...) ((trial){.owner = (f), .outputs = {__VA_ARGS__}})

bool next_trial(trial *t);

#endif
