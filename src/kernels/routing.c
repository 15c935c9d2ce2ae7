#include "kernels/routing.h"

#include <math.h>

#include "kernels/elements.h"
#include "kernels/set.h"
#include "kernels/walk.h"

enum { ORDER_WORK = 32, DIVISION_WORK = 32 };

/* Ordering. A heap holds the best entries so far, with the worst of them on top. */

typedef struct entry {
    int64_t key, index;
} entry;

static bool precedes(entry a, entry b) {
    return a.key < b.key || (a.key == b.key && a.index < b.index);
}

static int64_t float_key(float value) {
    const int64_t magnitude = tw_float_bits(value) & INT32_MAX;
    return isnan(value) ? INT64_MAX : value < 0 ? -magnitude : magnitude;
}

static entry entry_at(const tw_order_args *args, const char *row, int64_t size, int64_t index) {
    const tw_dtype dtype = args->x->dtype;
    const int64_t key = tw_dtype_is_float(dtype)
                            ? float_key((float)tw_load_double(row + index * size, dtype))
                            : tw_load_integer(row + index * size, dtype);
    return (entry){args->descending ? ~key : key, index};
}

/* Puts `added` in the place of the entry at `at`. */
static void sift_down(entry *heap, int64_t count, int64_t at, entry added) {
    for (int64_t child = 2 * at + 1; child < count; at = child, child = 2 * at + 1) {
        child += child + 1 < count && precedes(heap[child], heap[child + 1]);
        if (!precedes(added, heap[child])) break;
        heap[at] = heap[child];
    }
    heap[at] = added;
}

static void order_row(const tw_order_args *args, int64_t position, entry *heap) {
    const int64_t size = (int64_t)tw_dtype_size(args->x->dtype), count = tw_row_width(args->values);
    const char *row = tw_position_address(args->x, args->x->rank - 1, position);
    for (int64_t i = count - 1; i >= 0; i--)
        sift_down(heap, count, i, entry_at(args, row, size, i));
    for (int64_t i = count; i < tw_row_width(args->x); i++) {
        const entry next = entry_at(args, row, size, i);
        if (precedes(next, heap[0])) sift_down(heap, count, 0, next);
    }

    char *values = (char *)args->values->data + position * count * size;
    int64_t *indices = (int64_t *)args->indices->data + position * count;
    for (int64_t last = count - 1; last >= 0; last--) {
        indices[last] = heap[0].index;
        memcpy(values + last * size, row + heap[0].index * size, (size_t)size);
        sift_down(heap, last, 0, heap[last]);
    }
}

typedef struct order_job {
    const tw_order_args *args;
    char *heaps;
    int64_t rows, tasks;
} order_job;

static int64_t heap_bytes(const tw_order_args *args) {
    if (tw_tensor_elements(args->values) == 0) return 0;
    return tw_round_up(tw_row_width(args->values) * (int64_t)sizeof(entry), TW_CACHE_LINE);
}

size_t tw_order_scratch(const tw_machine *machine, const tw_order_args *args) {
    return (size_t)(machine->threads * heap_bytes(args));
}

static void order_task(void *argument, int64_t task, int thread) {
    const order_job *job = argument;
    const tw_interval rows = tw_share(job->rows, job->tasks, task);
    for (int64_t row = rows.begin; row < rows.end; row++)
        order_row(job->args, row, (entry *)(job->heaps + thread * heap_bytes(job->args)));
}

void tw_order(const tw_machine *machine, const tw_order_args *args) {
    if (tw_tensor_elements(args->values) == 0) return;
    order_job job = {args, machine->scratch, tw_position_count(args->x, args->x->rank - 1), 0};
    job.tasks = tw_min(tw_task_count(machine, tw_tensor_elements(args->x) * ORDER_WORK), job.rows);
    tw_run_tasks(machine, job.tasks, order_task, &job);
}

/* Summing */

typedef struct slices {
    const tw_kernel_set *set;
    tw_dtype dtype;
    int count;
    int64_t step, width;
} slices;

static void sum_row(void *context, char *const *rows) {
    static const float ZEROS[TW_CHUNK];
    const slices *s = context;
    const char *parts[1 + TW_MOST_SLICES] = {(const char *)ZEROS};
    for (int64_t done = 0; done < s->width; done += TW_CHUNK) {
        for (int i = 0; i < s->count; i++)
            parts[1 + i] = rows[1] + (i * s->step + done) * tw_float_size(s->dtype);
        s->set->rows->sum_parts(tw_span_at((tw_span){rows[0], s->dtype}, done), parts, 1 + s->count,
                                tw_min(TW_CHUNK, s->width - done));
    }
}

void tw_sum_slices(const tw_machine *machine, const tw_tensor *out, const tw_tensor *x, int axis) {
    slices s = {machine->set, x->dtype, (int)x->shape[axis], x->strides[axis], tw_row_width(x)};
    if (tw_tensor_elements(out) == 0) return;
    const tw_walk walk = {
        .tensors = {out, x}, .count = 2, .work = (1 + s.count) * s.width, .context = &s};
    tw_walk_rows(machine, &walk, sum_row);
}

/* Counting */

typedef struct bins {
    int64_t *counts, count;
    float low, high;
} bins;

/* The bin is found in fp32, in PyTorch's order, so that an element at an edge falls as it does. */
static void count_run(void *context, const tw_run *run) {
    const bins *b = context;
    for (int64_t i = 0; i < run->length; i++) {
        const float value = *(const float *)(run->data[0] + i * run->steps[0]);
        if (!(value >= b->low && value <= b->high)) continue;
        const float place = (value - b->low) * (float)b->count / (b->high - b->low);
        b->counts[place < (float)b->count ? tw_min((int64_t)place, b->count - 1) : b->count - 1]++;
    }
}

void tw_histogram(const tw_machine *machine, const tw_tensor *counts, const tw_tensor *x, float low,
                  float high) {
    bins b = {counts->data, counts->shape[0], low, high};
    memset(b.counts, 0, (size_t)b.count * sizeof *b.counts);
    const tw_machine in_order = tw_one_thread(machine);
    tw_walk_elements(&in_order, &(tw_walk){.tensors = {x}, .count = 1, .work = 1, .context = &b},
                     count_run);
}

/* Positions */

typedef struct division {
    tw_dtype dtype;
    int64_t divisor;
} division;

static void divide_run(void *context, const tw_run *run) {
    const division *d = context;
    int64_t values[TW_CHUNK];
    for (int64_t done = 0; done < run->length; done += TW_CHUNK) {
        const int64_t count = tw_min(TW_CHUNK, run->length - done);
        tw_load_integers(values, run->data[1] + done * run->steps[1], run->steps[1], d->dtype,
                         count);
        for (int64_t i = 0; i < count; i++)
            values[i] = values[i] / d->divisor - (values[i] % d->divisor < 0);
        tw_store_integers(run->data[0] + done * run->steps[0], run->steps[0], d->dtype, values,
                          count);
    }
}

void tw_quotient(const tw_machine *machine, const tw_tensor *out, const tw_tensor *x,
                 int64_t divisor) {
    division d = {x->dtype, divisor};
    const tw_walk walk = {.tensors = {out, x}, .count = 2, .work = DIVISION_WORK, .context = &d};
    tw_walk_elements(machine, &walk, divide_run);
}

int64_t tw_true_positions(const tw_tensor *positions, const tw_tensor *mask) {
    int64_t *out = positions->data, found = 0;
    for (int64_t i = 0; i < mask->shape[0]; i++) {
        if (!((const uint8_t *)mask->data)[i * mask->strides[0]]) continue;
        if (found < positions->shape[0]) out[found] = i;
        found++;
    }
    return found;
}
