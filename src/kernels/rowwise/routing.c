/* Histograms, quotients and the positions of true elements, for routing tokens to experts. */

#include "kernels/elements.h"
#include "kernels/isa/set.h"
#include "kernels/walk.h"

enum { DIVISION_WORK = 32 };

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
static void count_run(void *context, const tw_strided_run *run) {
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

static void divide_run(void *context, const tw_strided_run *run) {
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
