/* The RMS norm, the rotary embedding, and the two together on the heads of a merged projection.
 * A row is one thread's work, and stays in its cache from the first stage to the last. */
#include <math.h>

#include "kernels/rowwise/norm.h"
#include "kernels/walk.h"

/* One row of a norm. Spans other than `x` may be absent. */
typedef struct norm_row {
    tw_span x, residual, sum, out;
    int64_t width;
    const char *const *parts; /* with a residual, whose sum stands for x if there are any */
    int part_count;
    tw_next_rows next;
} norm_row;

/* Where a block of what is normed is. With a residual, in the sum's row or else in `buffer`. */
static tw_span input_block(const norm_row *row, int64_t first, void *buffer) {
    if (!row->residual.data) return tw_span_skip(row->x, first);
    return row->sum.data ? tw_span_skip(row->sum, first) : (tw_span){buffer, row->x.dtype};
}

/* Puts a block there, and returns the sum of its squares. */
TW_INLINE float prepare_block(const tw_kernel_set *set, const norm_row *row, int64_t first,
                              int64_t count, void *buffer) {
    const tw_span block = input_block(row, first, buffer);
    if (!row->residual.data) return set->rows->sum_squares(block, count);
    const char *parts[TW_MAX_GROUP];
    parts[0] = tw_span_skip(row->x, first).data;
    for (int i = 0; i < row->part_count; i++)
        parts[i] = row->parts[i] + first * tw_float_size(block.dtype);
    return set->rows->add_residual(block, parts, row->part_count ? row->part_count : 1,
                                   tw_span_skip(row->residual, first).data, count);
}

/* The mean is taken as tw_rowwise takes it. */
TW_INLINE float inverse_rms_of(const tw_kernel_set *set, const tw_norm_stage *stage,
                               const norm_row *row, void *buffer) {
    double squares = 0;
    for (int64_t done = 0; done < row->width; done += TW_SUM_BLOCK)
        squares += prepare_block(set, row, done, tw_min(TW_SUM_BLOCK, row->width - done), buffer);
    return 1 / sqrtf((float)squares / (float)row->width + stage->eps);
}

TW_INLINE tw_scaling scaling_from(const tw_norm_stage *stage, int64_t first) {
    return (tw_scaling){.weight = tw_span_skip(tw_span_of(stage->weight), first),
                        .bias = tw_span_skip(tw_span_of(stage->bias), first),
                        .weight_offset = stage->weight_offset,
                        .cast_first = stage->cast_first};
}

/* Returns the rsqrt term. A sum that is not kept is made again, a block at a time. */
static float normalize(const tw_kernel_set *set, const tw_norm_stage *stage, const norm_row *row) {
    _Alignas(TW_CACHE_LINE) float buffer[TW_SUM_BLOCK];
    const float inverse_rms = inverse_rms_of(set, stage, row, buffer);
    const bool present = !row->residual.data || row->sum.data || row->width <= TW_SUM_BLOCK;
    const int64_t step = present ? row->width : TW_SUM_BLOCK;
    for (int64_t done = 0; row->out.data && done < row->width; done += step) {
        const int64_t count = tw_min(step, row->width - done);
        tw_scaling scaling = scaling_from(stage, done);
        scaling.factor = inverse_rms;
        if (present)
            scaling.next = row->next;
        else
            prepare_block(set, row, done, count, buffer);
        set->rows->scale(tw_span_skip(row->out, done), input_block(row, done, buffer), &scaling,
                         count);
    }
    return inverse_rms;
}

static tw_span row_of(const tw_tensor *tensor, void *row) {
    return (tw_span){row, tw_span_of(tensor).dtype};
}

typedef struct norm_job {
    const tw_kernel_set *set;
    const tw_norm_args *args;
    bool streams;
} norm_job;

enum { NORM_X, NORM_RESIDUAL, NORM_SUM, NORM_OUT, NORM_INVERSE_RMS, NORM_TENSORS };

static void visit_norm(void *context, char *const *rows) {
    const norm_job *job = context;
    const tw_norm_args *args = job->args;
    tw_dtype dtype = args->x->dtype;
    norm_row row; /* an initialiser would clear it with a slow string instruction */
    row.x = (tw_span){rows[NORM_X], dtype};
    row.residual = row_of(args->residual, rows[NORM_RESIDUAL]);
    row.sum = row_of(args->sum, rows[NORM_SUM]);
    row.out = (tw_span){rows[NORM_OUT], args->out ? args->out->dtype : dtype};
    row.width = tw_row_width(args->x);
    row.part_count = row.next.count = 0;
    if (job->streams) tw_list_rows_after(&row.next, rows, row.width * tw_float_size(dtype));
    float inverse_rms = normalize(job->set, &args->stage, &row);
    if (rows[NORM_INVERSE_RMS]) *(float *)rows[NORM_INVERSE_RMS] = inverse_rms;
}

tw_span tw_norm_row(const tw_kernel_set *set, const tw_norm_args *args, int64_t position,
                    void *spare) {
    int axes = args->x->rank - 1;
    const tw_tensor *tensors[] = {args->x, args->residual, args->sum, args->out, args->inverse_rms};
    char *rows[NORM_TENSORS];
    for (int i = 0; i < NORM_TENSORS; i++)
        rows[i] = tensors[i] ? tw_position_address(tensors[i], axes, position) : NULL;
    if (!args->out) rows[NORM_OUT] = spare;
    visit_norm(&(norm_job){set, args, tw_norm_streams(args->x)}, rows);
    return (tw_span){rows[NORM_OUT], (args->out ? args->out : args->x)->dtype};
}

static tw_span matrix_row(const tw_tensor *matrix, int64_t row) {
    return tw_span_skip(tw_span_of(matrix), matrix ? row * matrix->strides[0] : 0);
}

void tw_norm_summed_row(const tw_kernel_set *set, const tw_norm_args *args, int64_t position,
                        const char *const *parts, int count) {
    norm_row row = {.x = matrix_row(args->x, position),
                    .residual = matrix_row(args->residual, position),
                    .sum = matrix_row(args->sum, position),
                    .out = matrix_row(args->out, position),
                    .width = tw_row_width(args->x),
                    .parts = parts,
                    .part_count = count};
    normalize(set, &args->stage, &row);
}

void tw_norm(const tw_machine *machine, const tw_norm_args *args) {
    if (tw_row_width(args->x) == 0 && !args->inverse_rms) return;
    norm_job job = {machine->set, args, tw_norm_streams(args->x)};
    tw_walk walk = {.tensors = {args->x, args->residual, args->sum, args->out, args->inverse_rms},
                    .count = NORM_TENSORS,
                    .work = 3 * tw_row_width(args->x),
                    .context = &job};
    tw_walk_rows(machine, &walk, visit_norm);
}

static void visit_gated_norm(void *context, char *const *rows) {
    const norm_job *job = context;
    const tw_dtype dtype = job->args->x->dtype;
    const norm_row row = {
        .x = {rows[0], dtype}, .out = {rows[2], dtype}, .width = tw_row_width(job->args->x)};
    normalize(job->set, &job->args->stage, &row);
    _Alignas(TW_CACHE_LINE) float gates[TW_SUM_BLOCK], normed[TW_SUM_BLOCK];
    const tw_span gate = {gates, TW_F32}, wide = {normed, TW_F32};
    for (int64_t done = 0; done < row.width; done += TW_SUM_BLOCK) {
        const int64_t count = tw_min(TW_SUM_BLOCK, row.width - done);
        job->set->rows->convert(gate, tw_span_at((tw_span){rows[1], dtype}, done), count);
        job->set->rows->convert(wide, tw_span_at(row.out, done), count);
        job->set->rows->swiglu(TW_SCALAR_SILU, wide, gate, wide, count, 0);
        job->set->rows->convert(tw_span_at(row.out, done), wide, count);
    }
}

void tw_gated_norm(const tw_machine *machine, const tw_tensor *out, const tw_tensor *x,
                   const tw_tensor *gate, const tw_norm_stage *stage) {
    if (tw_row_width(x) == 0) return;
    norm_job job = {machine->set, &(tw_norm_args){.x = x, .stage = *stage}, false};
    tw_walk walk = {
        .tensors = {x, gate, out}, .count = 3, .work = 10 * tw_row_width(x), .context = &job};
    tw_walk_rows(machine, &walk, visit_gated_norm);
}

typedef struct rope_job {
    const tw_row_kernels *kernels;
    tw_rope_heads heads; /* without addresses */
    int64_t width;
} rope_job;

static void visit_rope(void *context, char *const *rows) {
    enum { OUT, X, COS, SIN };
    const rope_job *job = context;
    tw_rope_heads heads = job->heads;
    heads.out.data = rows[OUT];
    heads.x.data = rows[X];
    heads.cos.data = rows[COS];
    heads.sin.data = rows[SIN];
    job->kernels->rope(&heads);
    const size_t kept = (size_t)((job->width - heads.width) * tw_float_size(heads.x.dtype));
    for (int64_t head = 0; kept > 0 && head < heads.count; head++)
        memcpy(tw_span_at(heads.out, head * heads.out_stride + heads.width).data,
               tw_span_at(heads.x, head * heads.x_stride + heads.width).data, kept);
}

/* A head is short, so those of a token go to the kernel together. */
void tw_rope(const tw_machine *machine, const tw_tensor *out, const tw_tensor *x,
             const tw_rope_stage *rope) {
    enum { MOST_HEADS = 256 }; /* more rows than that are worth sharing among threads */
    const tw_span none = {NULL, x->dtype};
    rope_job job = {
        machine->set->rows,
        {none, none, none, none, tw_row_width(rope->cos), 1, .interleaved = rope->interleaved},
        tw_row_width(x)};
    if (job.width == 0) return;
    tw_tensor first_heads = *out;
    const int axis = x->rank - 2;
    if (axis >= 0 && x->shape[axis] <= MOST_HEADS && rope->cos->strides[axis] == 0 &&
        rope->sin->strides[axis] == 0) {
        job.heads.count = x->shape[axis];
        job.heads.out_stride = out->strides[axis];
        job.heads.x_stride = x->strides[axis];
        first_heads.shape[axis] = 1;
    }
    tw_walk walk = {.tensors = {&first_heads, x, rope->cos, rope->sin},
                    .count = 4,
                    .work = 3 * job.width * job.heads.count,
                    .context = &job};
    tw_walk_rows(machine, &walk, visit_rope);
}

typedef struct qkv_job {
    const tw_kernel_set *set;
    const tw_qkv_args *args;
    bool streams;
} qkv_job;

enum { QKV, QKV_COS, QKV_SIN, QKV_Q, QKV_K, QKV_V, QKV_TENSORS };
enum { HEADS_AT_ONCE = 8 };

static int64_t head_count(const tw_tensor *heads) {
    return heads->shape[heads->rank - 2];
}

/* Norms and rotates as many heads of `in` as `heads` has, and returns what follows them. A head is
 * short, and each of its stages waits for the one before. So each stage takes several heads. */
static tw_span norm_and_rotate(const qkv_job *job, char *const *rows, const tw_norm_stage *stage,
                               const tw_tensor *heads, tw_span out, tw_span in) {
    const tw_row_kernels *kernels = job->set->rows;
    const tw_rope_stage *rope = &job->args->rope;
    const tw_span cos = {rows[QKV_COS], in.dtype}, sin = {rows[QKV_SIN], in.dtype};
    const int64_t width = tw_row_width(heads), size = tw_float_size(in.dtype);
    tw_scaling scaling = scaling_from(stage, 0);
    for (int64_t left = head_count(heads); left > 0; left -= HEADS_AT_ONCE) {
        const int64_t count = tw_min(left, HEADS_AT_ONCE);
        float factors[HEADS_AT_ONCE];
        for (int64_t i = 0; i < count; i++) {
            const norm_row row = {.x = tw_span_skip(in, i * width), .width = width};
            factors[i] = inverse_rms_of(job->set, stage, &row, NULL);
        }
        for (int64_t i = 0; i < count; i++, in = tw_span_skip(in, width)) {
            const tw_span head = tw_span_skip(out, i * width);
            scaling.factor = factors[i];
            if (job->streams)
                scaling.next = (tw_next_rows){
                    2,
                    {(uintptr_t)in.data + (uintptr_t)(tw_row_width(job->args->qkv) * size),
                     (uintptr_t)head.data + (uintptr_t)(head_count(heads) * width * size)}};
            kernels->scale(head, in, &scaling, width);
        }
        kernels->rope(&(tw_rope_heads){out, out, cos, sin, tw_row_width(rope->cos), count, width,
                                       width, rope->interleaved});
        out = tw_span_skip(out, count * width);
    }
    return in;
}

static void visit_qkv(void *context, char *const *rows) {
    const qkv_job *job = context;
    const tw_qkv_args *args = job->args;
    tw_span in = row_of(args->qkv, rows[QKV]);
    in = norm_and_rotate(job, rows, &args->q_norm, args->q, row_of(args->q, rows[QKV_Q]), in);
    in = norm_and_rotate(job, rows, &args->k_norm, args->k, row_of(args->k, rows[QKV_K]), in);
    int64_t v_bytes = head_count(args->v) * tw_row_width(args->v) * tw_float_size(in.dtype);
    if (v_bytes > 0) memcpy(rows[QKV_V], in.data, (size_t)v_bytes);
}

void tw_qkv_norm_rope(const tw_machine *machine, const tw_qkv_args *args) {
    if (tw_row_width(args->qkv) == 0) return;
    qkv_job job = {machine->set, args, tw_norm_streams(args->qkv)};
    tw_walk walk = {
        .tensors = {args->qkv, args->rope.cos, args->rope.sin, args->q, args->k, args->v},
        .count = QKV_TENSORS,
        .work = 6 * tw_row_width(args->qkv),
        .context = &job};
    tw_walk_rows(machine, &walk, visit_qkv);
}
