/* Copies, casts and selection by a condition. */
#include "kernels/elements.h"
#include "kernels/set.h"
#include "kernels/walk.h"

enum { OUT, IN };

typedef struct copy_job {
    const tw_row_kernels *kernels;
    tw_dtype out_dtype, in_dtype;
    int64_t out_size, in_size;
} copy_job;

static bool is_whole(tw_dtype dtype) {
    return dtype == TW_BOOL || tw_dtype_is_integer(dtype);
}

static void move_run(void *context, const tw_run *run) {
    const copy_job *job = context;
    tw_move_elements(run->data[OUT], run->steps[OUT], run->data[IN], run->steps[IN], job->in_size,
                     run->length);
}

static void cast_floats(void *context, const tw_run *run) {
    const copy_job *job = context;
    tw_span out = {run->data[OUT], job->out_dtype}, in = {run->data[IN], job->in_dtype};
    if (run->steps[OUT] == job->out_size && run->steps[IN] == job->in_size) {
        job->kernels->convert(out, in, run->length);
        return;
    }
    float before[TW_CHUNK], after[TW_CHUNK];
    for (int64_t done = 0; done < run->length; done += TW_CHUNK) {
        int64_t count = tw_min(TW_CHUNK, run->length - done);
        tw_move_elements(before, job->in_size, run->data[IN] + done * run->steps[IN],
                         run->steps[IN], job->in_size, count);
        job->kernels->convert((tw_span){after, out.dtype}, (tw_span){before, in.dtype}, count);
        tw_move_elements(run->data[OUT] + done * run->steps[OUT], run->steps[OUT], after,
                         job->out_size, job->out_size, count);
    }
}

static void store_as_floats(const copy_job *job, char *out, int64_t out_step, const int64_t *values,
                            int64_t count) {
    float wide[TW_CHUNK], rounded[TW_CHUNK];
    for (int64_t i = 0; i < count; i++)
        wide[i] = (float)values[i];
    job->kernels->convert((tw_span){rounded, job->out_dtype}, (tw_span){wide, TW_F32}, count);
    tw_move_elements(out, out_step, rounded, job->out_size, job->out_size, count);
}

static void cast_integers(void *context, const tw_run *run) {
    const copy_job *job = context;
    int64_t values[TW_CHUNK];
    for (int64_t done = 0; done < run->length; done += TW_CHUNK) {
        int64_t count = tw_min(TW_CHUNK, run->length - done);
        char *out = run->data[OUT] + done * run->steps[OUT];
        tw_load_integers(values, run->data[IN] + done * run->steps[IN], run->steps[IN],
                         job->in_dtype, count);
        if (is_whole(job->out_dtype))
            tw_store_integers(out, run->steps[OUT], job->out_dtype, values, count);
        else
            store_as_floats(job, out, run->steps[OUT], values, count);
    }
}

/* The casts that are rare in models: from floats to integers, and from or to f64. */
static void cast_through_double(void *context, const tw_run *run) {
    const copy_job *job = context;
    for (int64_t i = 0; i < run->length; i++) {
        double value = tw_load_double(run->data[IN] + i * run->steps[IN], job->in_dtype);
        tw_store_double(run->data[OUT] + i * run->steps[OUT], job->out_dtype, value);
    }
}

void tw_copy(const tw_machine *machine, const tw_tensor *out, const tw_tensor *in) {
    copy_job job = {machine->set->rows, out->dtype, in->dtype, (int64_t)tw_dtype_size(out->dtype),
                    (int64_t)tw_dtype_size(in->dtype)};
    tw_walk walk = {.tensors = {out, in}, .count = 2, .work = 1, .context = &job};
    if (out->dtype == in->dtype)
        tw_walk_elements(machine, &walk, move_run);
    else if (tw_dtype_is_float(in->dtype) && tw_dtype_is_float(out->dtype))
        tw_walk_elements(machine, &walk, cast_floats);
    else if (is_whole(in->dtype) && tw_dtype_is_arithmetic(out->dtype))
        tw_walk_elements(machine, &walk, cast_integers);
    else
        tw_walk_elements(machine, &walk, cast_through_double);
}

enum { CONDITION = 1, CHOSEN, OTHERWISE };

TW_INLINE void select_sized(int64_t size, const tw_run *run) {
    char *restrict out = run->data[OUT];
    for (int64_t i = 0; i < run->length; i++) {
        const char *chosen = run->data[CHOSEN] + i * run->steps[CHOSEN];
        const char *otherwise = run->data[OTHERWISE] + i * run->steps[OTHERWISE];
        bool holds = run->data[CONDITION][i * run->steps[CONDITION]] != 0;
        memcpy(out + i * size, holds ? chosen : otherwise, (size_t)size);
    }
}

static void select_run(void *context, const tw_run *run) {
    const size_t *size = context;
    TW_WITH_ELEMENT_SIZE(*size, select_sized, run)
}

void tw_where(const tw_machine *machine, const tw_tensor *out, const tw_tensor *condition,
              const tw_tensor *chosen, const tw_tensor *otherwise) {
    size_t size = tw_dtype_size(out->dtype);
    tw_walk walk = {
        .tensors = {out, condition, chosen, otherwise}, .count = 4, .work = 6, .context = &size};
    tw_walk_elements(machine, &walk, select_run);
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
