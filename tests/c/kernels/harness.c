/* The harness of the kernels' tests. */
#include "harness.h"

#include <stdlib.h>

#include "variants.h"

struct allocation {
    struct allocation *next;
    void *data;
};

void *allocate(fixture *f, size_t bytes, size_t alignment) {
    struct allocation *allocation = malloc(sizeof *allocation);
    if (!allocation || posix_memalign(&allocation->data, alignment, bytes) != 0) abort();
    allocation->next = f->allocations;
    f->allocations = allocation;
    return memset(allocation->data, 0xff, bytes);
}

void release(fixture *f) {
    while (f->allocations) {
        struct allocation *allocation = f->allocations;
        f->allocations = allocation->next;
        free(allocation->data);
        free(allocation);
    }
}

static uint64_t random_bits(fixture *f) {
    f->random ^= f->random << 13;
    f->random ^= f->random >> 7;
    f->random ^= f->random << 17;
    return f->random;
}

int64_t random_below(fixture *f, int64_t bound) {
    return (int64_t)(random_bits(f) % (uint64_t)bound);
}

static int run_on_set(const tw_kernel_set *set, const struct CMUnitTest *tests, size_t count) {
    const char *name = tw_kernel_set_name(set);
    print_message("Kernel set %s\n", name);
    int failures = 0;
    for (size_t i = 0; i < count; i++) {
        fixture f = {.set = set,
                     .machine = {.set = set, .threads = 1},
                     .reference = {.set = tw_kernel_set_find("reference"), .threads = 1},
                     .random = 0x9e3779b97f4a7c15};
        struct CMUnitTest test[] = {tests[i]};
        test[0].initial_state = &f;
        failures += cmocka_run_group_tests_name(name, test, NULL, NULL);
        release(&f);
    }
    return failures;
}

int run_on_every_set(const struct CMUnitTest *tests, size_t count) {
    int failures = 0;
    const tw_kernel_set *set;
    for (int i = 0; (set = tw_kernel_set_at(i)); i++)
        failures += run_on_set(set, tests, count);
    return failures;
}

int run_on_every_variant(const struct CMUnitTest *tests, size_t count) {
    tw_kernel_set others[MOST_VARIANTS];
    int failures = run_on_every_set(tests, count);
    for (int i = 0, found = other_variants(others); i < found; i++)
        failures += run_on_set(&others[i], tests, count);
    return failures;
}

/* Tensors */

/* The number of elements from the first to the last, gaps included. */
static int64_t extent_of(const tw_tensor *tensor) {
    int64_t extent = 1;
    for (int axis = 0; axis < tensor->rank; axis++)
        extent += (tensor->shape[axis] - 1) * tensor->strides[axis];
    return tw_tensor_elements(tensor) == 0 ? 0 : extent;
}

tw_tensor blank_tensor(fixture *f, tw_dtype dtype, shape sizes, layout order) {
    tw_tensor tensor = {.dtype = dtype, .rank = sizes.rank};
    int last = sizes.rank - 1;
    int64_t stride = order == SPREAD ? 3 : 1;
    for (int i = last; i >= 0; i--) {
        int axis = order == TRANSPOSED ? last - i : i;
        bool repeats =
            (order == REPEAT_FIRST && axis == 0) || (order == REPEAT_LAST && axis == last);
        tensor.shape[axis] = sizes.sizes[axis];
        if (repeats) continue;
        tensor.strides[axis] = stride;
        stride = stride * sizes.sizes[axis] + (order == PADDED ? 3 : 0);
    }
    tensor.data = allocate(f, (size_t)extent_of(&tensor) * tw_dtype_size(dtype), 16);
    return tensor;
}

tw_tensor random_tensor(fixture *f, tw_dtype dtype, shape sizes, layout order) {
    tw_tensor tensor = blank_tensor(f, dtype, sizes, order);
    size_t size = tw_dtype_size(dtype);
    for (int64_t i = 0, extent = extent_of(&tensor); i < extent; i++) {
        char *data = (char *)tensor.data + (size_t)i * size;
        uint64_t bits[2] = {random_bits(f), ~f->random};
        if (tw_dtype_is_float(dtype) || dtype == TW_F64)
            tw_store_double(data, dtype, (double)(int64_t)bits[0] * 0x1p-62);
        else if (dtype == TW_BOOL)
            *data = (char)(bits[0] >> 63);
        else
            memcpy(data, bits, size);
    }
    return tensor;
}

tw_tensor filled_tensor(fixture *f, tw_dtype dtype, shape sizes, double value) {
    tw_tensor tensor = blank_tensor(f, dtype, sizes, DENSE);
    for (int64_t i = 0, count = tw_tensor_elements(&tensor); i < count; i++)
        tw_tensor_set(&tensor, i, value);
    return tensor;
}

shape shape_of(const tw_tensor *tensor) {
    shape sizes = {.rank = tensor->rank};
    memcpy(sizes.sizes, tensor->shape, sizeof sizes.sizes);
    return sizes;
}

tw_tensor slice(tw_tensor tensor, int axis, int64_t begin, int64_t count) {
    tensor.shape[axis] = count;
    if (tw_tensor_elements(&tensor) > 0)
        tensor.data = (char *)tensor.data +
                      (size_t)(begin * tensor.strides[axis]) * tw_dtype_size(tensor.dtype);
    return tensor;
}

tw_tensor swap_axes(tw_tensor tensor, int first, int second) {
    tw_tensor view = tensor;
    view.shape[first] = tensor.shape[second];
    view.shape[second] = tensor.shape[first];
    view.strides[first] = tensor.strides[second];
    view.strides[second] = tensor.strides[first];
    return view;
}

tw_tensor broadcast(tw_tensor tensor, shape sizes) {
    tw_tensor view = {.data = tensor.data, .dtype = tensor.dtype, .rank = sizes.rank};
    for (int axis = 0; axis < sizes.rank; axis++) {
        int own = axis - (sizes.rank - tensor.rank);
        view.shape[axis] = sizes.sizes[axis];
        if (own >= 0 && tensor.shape[own] == sizes.sizes[axis])
            view.strides[axis] = tensor.strides[own];
    }
    return view;
}

void *element(const tw_tensor *tensor, int64_t position) {
    int64_t offset = 0;
    for (int axis = tensor->rank - 1; axis >= 0; axis--) {
        offset += position % tensor->shape[axis] * tensor->strides[axis];
        position /= tensor->shape[axis];
    }
    return (char *)tensor->data + (size_t)offset * tw_dtype_size(tensor->dtype);
}

double *values_of(fixture *f, const tw_tensor *tensor) {
    int64_t count = tw_tensor_elements(tensor);
    double *values = allocate(f, (size_t)count * sizeof *values, 16);
    for (int64_t i = 0; i < count; i++)
        values[i] = tw_tensor_get(tensor, i);
    return values;
}

tw_tensor cast(fixture *f, tw_tensor in, tw_dtype dtype) {
    tw_tensor out = blank_tensor(f, dtype, shape_of(&in), DENSE);
    tw_copy(&f->machine, &out, &in);
    return out;
}

tw_tensor apply(fixture *f, tw_scalar_op op, tw_dtype dtype, tw_tensor a, tw_tensor b) {
    tw_tensor out = blank_tensor(f, dtype, shape_of(&a), DENSE);
    tw_map(&f->machine, op, &out, (tw_tensor[]){a, broadcast(b, shape_of(&a))});
    return out;
}

/* Checks */

void assert_same_bits(const tw_tensor *actual, const tw_tensor *expected) {
    int64_t count = tw_tensor_elements(expected);
    size_t size = tw_dtype_size(expected->dtype);
    assert_int_equal(actual->dtype, expected->dtype);
    assert_int_equal(tw_tensor_elements(actual), count);
    if (memcmp(actual->strides, expected->strides, sizeof actual->strides) == 0 &&
        memcmp(actual->data, expected->data, (size_t)extent_of(expected) * size) == 0)
        return;
    for (int64_t i = 0; i < count; i++) {
        if (memcmp(element(actual, i), element(expected, i), size) == 0) continue;
        double got = tw_tensor_get(actual, i), wanted = tw_tensor_get(expected, i);
        if (!tw_dtype_is_float(actual->dtype) || !isnan(got) || !isnan(wanted))
            fail_msg("%s element %lld of %lld is %a, not %a", tw_dtype_name(actual->dtype),
                     (long long)i, (long long)count, got, wanted);
    }
}

void assert_rounded(double actual, double expected, double error, tw_dtype dtype) {
    if (!isfinite(expected)) error = 0;
    double lowest = tw_round_to(dtype, (float)(expected - error));
    double highest = tw_round_to(dtype, (float)(expected + error));
    if (isnan(expected) ? !isnan(actual) : !(actual >= lowest && actual <= highest))
        fail_msg("%s %.9g is not %.9g, give or take %.3g", tw_dtype_name(dtype), actual, expected,
                 error);
}

/* Pretend threads */

static void run_shuffled(void *pool, int64_t count, tw_task *task, void *argument) {
    trial *t = pool;
    int64_t *order = allocate(t->owner, (size_t)count * sizeof *order, 16);
    for (int64_t i = 0; i < count; i++) {
        int64_t other = random_below(t->owner, i + 1);
        order[i] = order[other];
        order[other] = i;
    }
    for (int64_t i = 0; i < count; i++)
        task(argument, order[i], (int)random_below(t->owner, t->machine.threads));
}

static void check_output(trial *t, size_t which) {
    const tw_tensor *output = t->outputs[which];
    tw_tensor *first = &t->first_results[which];
    if (t->round > 1) {
        assert_same_bits(output, first);
        return;
    }
    size_t bytes = (size_t)extent_of(output) * tw_dtype_size(output->dtype);
    *first = *output;
    first->data = memcpy(allocate(t->owner, bytes, 16), output->data, bytes);
}

bool next_trial(trial *t) {
    static const int THREADS[] = {1, 2, 3, 5};
    bool more = t->round < COUNT(THREADS);
    for (size_t i = 0; i < COUNT(t->outputs) && t->round > 0; i++) {
        const tw_tensor *output = t->outputs[i];
        if (!output) continue;
        check_output(t, i);
        if (more)
            memset(output->data, 0xff, (size_t)extent_of(output) * tw_dtype_size(output->dtype));
    }
    if (more) t->machine = (tw_machine){t->owner->set, THREADS[t->round++], run_shuffled, t, NULL};
    return more;
}
