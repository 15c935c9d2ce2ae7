/* Copies, casts and selection by a condition. */
#include "kernels/elements.h"
#include "kernels/encodings.h"
#include "kernels/tensor/mapping.h"

enum { OUT, IN };

static int64_t size_of(const tw_mapping *job, int tensor) {
    return (int64_t)tw_dtype_size(job->dtypes[tensor]);
}

static bool is_whole(tw_dtype dtype) {
    return dtype == TW_BOOL || tw_dtype_is_integer(dtype);
}

static void move_run(void *context, const tw_strided_run *run) {
    tw_move_elements(run->data[OUT], run->steps[OUT], run->data[IN], run->steps[IN],
                     size_of(context, IN), run->length);
}

static void cast_floats(void *context, const tw_strided_run *run) {
    const tw_mapping *job = context;
    tw_span out = {run->data[OUT], job->dtypes[OUT]}, in = {run->data[IN], job->dtypes[IN]};
    const int64_t out_size = tw_float_size(out.dtype), in_size = tw_float_size(in.dtype);
    if (run->steps[OUT] == out_size && run->steps[IN] == in_size) {
        job->set->rows->convert(out, in, run->length);
        return;
    }
    float before[TW_CHUNK], after[TW_CHUNK];
    for (int64_t done = 0; done < run->length; done += TW_CHUNK) {
        int64_t count = tw_min(TW_CHUNK, run->length - done);
        tw_move_elements(before, in_size, run->data[IN] + done * run->steps[IN], run->steps[IN],
                         in_size, count);
        job->set->rows->convert((tw_span){after, out.dtype}, (tw_span){before, in.dtype}, count);
        tw_move_elements(run->data[OUT] + done * run->steps[OUT], run->steps[OUT], after, out_size,
                         out_size, count);
    }
}

static void store_as_floats(const tw_mapping *job, char *out, int64_t out_step,
                            const int64_t *values, int64_t count) {
    const int64_t out_size = tw_float_size(job->dtypes[OUT]);
    float wide[TW_CHUNK], rounded[TW_CHUNK];
    for (int64_t i = 0; i < count; i++)
        wide[i] = (float)values[i];
    job->set->rows->convert((tw_span){rounded, job->dtypes[OUT]}, (tw_span){wide, TW_F32}, count);
    tw_move_elements(out, out_step, rounded, out_size, out_size, count);
}

static void cast_integers(void *context, const tw_strided_run *run) {
    const tw_mapping *job = context;
    int64_t values[TW_CHUNK];
    for (int64_t done = 0; done < run->length; done += TW_CHUNK) {
        int64_t count = tw_min(TW_CHUNK, run->length - done);
        char *out = run->data[OUT] + done * run->steps[OUT];
        tw_load_integers(values, run->data[IN] + done * run->steps[IN], run->steps[IN],
                         job->dtypes[IN], count);
        if (is_whole(job->dtypes[OUT]))
            tw_store_integers(out, run->steps[OUT], job->dtypes[OUT], values, count);
        else
            store_as_floats(job, out, run->steps[OUT], values, count);
    }
}

/* As in the rows of a quantised embedding. The compiler vectorises this loop. */
static void cast_codes(void *context, const tw_strided_run *run) {
    const tw_mapping *job = context;
    const tw_span out = {run->data[OUT], job->dtypes[OUT]};
    if (run->steps[IN] != 1 || run->steps[OUT] != tw_float_size(out.dtype)) {
        cast_integers(context, run);
        return;
    }
    float wide[TW_CHUNK];
    for (int64_t done = 0; done < run->length; done += TW_CHUNK) {
        const int64_t count = tw_min(TW_CHUNK, run->length - done);
        const int8_t *codes = (const int8_t *)run->data[IN] + done;
        for (int64_t i = 0; i < count; i++)
            wide[i] = codes[i];
        job->set->rows->convert(tw_span_at(out, done), (tw_span){wide, TW_F32}, count);
    }
}

/* The casts that are rare in models: from floats to integers, and from or to f64 or fp8. */
static void cast_through_double(void *context, const tw_strided_run *run) {
    const tw_mapping *job = context;
    const tw_dtype from = job->dtypes[IN], to = job->dtypes[OUT];
    for (int64_t i = 0; i < run->length; i++) {
        const uint8_t *in = (const uint8_t *)run->data[IN] + i * run->steps[IN];
        uint8_t *out = (uint8_t *)run->data[OUT] + i * run->steps[OUT];
        const double value = tw_dtype_is_fp8(from) ? tw_fp8_value(tw_encoding_of(NULL, from), *in)
                                                   : tw_load_double(in, from);
        if (tw_dtype_is_fp8(to))
            *out = tw_minifloat_code(tw_minifloat_of(tw_encoding_of(NULL, to)), (float)value);
        else
            tw_store_double(out, to, value);
    }
}

void tw_plan_copy(tw_mapping *mapping) {
    const tw_dtype out = mapping->dtypes[OUT], in = mapping->dtypes[IN];
    mapping->work = 1;
    if (out == in)
        mapping->visit = move_run;
    else if (tw_dtype_is_float(in) && tw_dtype_is_float(out))
        mapping->visit = cast_floats;
    else if (in == TW_I8 && tw_dtype_is_float(out))
        mapping->visit = cast_codes;
    else if (is_whole(in) && tw_dtype_is_arithmetic(out))
        mapping->visit = cast_integers;
    else
        mapping->visit = cast_through_double;
}

void tw_copy(const tw_machine *machine, const tw_tensor *out, const tw_tensor *in) {
    tw_walk_mapping(machine, &(tw_mapping){.count = 1}, tw_plan_copy, out, &in);
}

enum { CONDITION = 1, CHOSEN, OTHERWISE };

/* As in making an additive mask. The compiler vectorises this loop. */
#define SELECT_CONSTANTS(type)                                                                     \
    if (size == sizeof(type)) {                                                                    \
        type chosen, otherwise;                                                                    \
        memcpy(&chosen, run->data[CHOSEN], sizeof(type));                                          \
        memcpy(&otherwise, run->data[OTHERWISE], sizeof(type));                                    \
        for (int64_t i = 0; i < count; i++)                                                        \
            ((type *)out)[i] = condition[i] ? chosen : otherwise;                                  \
        return true;                                                                               \
    }

static bool select_constants(int64_t size, const tw_strided_run *run) {
    if (run->steps[CONDITION] != 1 || run->steps[CHOSEN] || run->steps[OTHERWISE]) return false;
    void *restrict out = run->data[OUT];
    const char *restrict condition = run->data[CONDITION];
    const int64_t count = run->length;
    SELECT_CONSTANTS(uint16_t)
    SELECT_CONSTANTS(uint32_t)
    return false;
}

TW_INLINE void select_sized(int64_t size, const tw_strided_run *run) {
    char *restrict out = run->data[OUT];
    for (int64_t i = 0; i < run->length; i++) {
        const char *chosen = run->data[CHOSEN] + i * run->steps[CHOSEN];
        const char *otherwise = run->data[OTHERWISE] + i * run->steps[OTHERWISE];
        bool holds = run->data[CONDITION][i * run->steps[CONDITION]] != 0;
        memcpy(out + i * size, holds ? chosen : otherwise, (size_t)size);
    }
}

static void select_run(void *context, const tw_strided_run *run) {
    const int64_t size = size_of(context, OUT);
    if (select_constants(size, run)) return;
    TW_WITH_ELEMENT_SIZE(size, select_sized, run)
}

void tw_plan_where(tw_mapping *mapping) {
    mapping->visit = select_run;
    mapping->work = 6;
}

void tw_where(const tw_machine *machine, const tw_tensor *out, const tw_tensor *condition,
              const tw_tensor *chosen, const tw_tensor *otherwise) {
    tw_walk_mapping(machine, &(tw_mapping){.count = 3}, tw_plan_where, out,
                    (const tw_tensor *[]){condition, chosen, otherwise});
}

void tw_copy_bytes(const tw_machine *machine, void *out, const void *in, int64_t bytes) {
    if (machine->threads == 1 || tw_task_count(machine, bytes / 4) == 1) {
        memcpy(out, in, (size_t)bytes);
        return;
    }
    tw_tensor to = tw_tensor_dense(out, TW_U8, 1, &bytes), from = to;
    from.data = (void *)in;
    tw_copy(machine, &to, &from);
}
