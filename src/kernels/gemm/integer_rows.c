/* The integer method's prologue: a row of x as the kernel reads it, with what cancels the bias. */
#include "kernels/gemm/integer.h"

/* MXFP4's values times 4 on the left, and times 2 on the right, make every dot product even. So
 * with a factor that was capped at FLT_MAX, any but zero still overflows. */
static const int8_t QUADRUPLED_E2M1[16] = {0, 2,  4,  6,  8,  12,  16,  24,
                                           0, -2, -4, -6, -8, -12, -16, -24};

/* The sums of the bytes whose k % 4 is below 2, and of the others. */
typedef struct lane_sums {
    int32_t first, second;
} lane_sums;

/* Of up to TW_RUN_DEPTH bytes: eight at a time, made unsigned, in the four 16-bit lanes of a word.
 */
static lane_sums sum_run(const int8_t *bytes, int64_t count) {
    const uint64_t lanes = 0x0001000100010001, low_bytes = 0xff * lanes;
    const int64_t whole = count & ~7;
    uint64_t sums = 0;
    for (int64_t k = 0; k < whole; k += 8) {
        uint64_t word;
        memcpy(&word, bytes + k, sizeof word);
        word ^= 0x8080 * lanes;
        sums += (word & low_bytes) + (word >> 8 & low_bytes);
    }
    sums += sums >> 32;
    lane_sums run = {(uint16_t)sums - 64 * (int32_t)whole,
                     (uint16_t)(sums >> 16) - 64 * (int32_t)whole};
    for (int64_t k = whole; k < count; k++)
        *(k % 4 < 2 ? &run.first : &run.second) += bytes[k];
    return run;
}

static uint32_t run_start(int bias, lane_sums run) {
    return (uint16_t)(bias * run.first) | (uint32_t)(bias * run.second) << 16;
}

/* Returns what cancels the bias in a segment. It writes the starts of any runs, and moves on. */
static int32_t start_segment(const tw_integer_plan *own, const int8_t *bytes, int64_t count,
                             uint32_t **runs) {
    const int64_t run_depth = tw_run_depth(own);
    const int bias = own->levels.bias;
    const bool in_runs = own->in_runs;
    int32_t sum = 0;
    for (int64_t k = 0; k < count; k += run_depth) {
        const lane_sums run = sum_run(bytes + k, tw_min(run_depth, count - k));
        sum += run.first + run.second;
        if (in_runs) *(*runs)++ = run_start(bias, run);
    }
    return -bias * sum;
}

/* The same for all segments, from the sums of their spans. Those of a run fit its two lanes. */
static void start_spans(const tw_gemm_job *job, char *row, const int8_t *bytes) {
    const tw_integer_plan *own = &job->integers;
    tw_segment *segment = (tw_segment *)(row + own->segments_at);
    uint32_t *runs = (uint32_t *)(row + own->runs_at);
    const uint32_t *sums = runs;
    const int64_t spans = job->depth / TW_SPAN, per_segment = own->segment_depth / TW_SPAN;
    const int64_t per_run = tw_run_depth(own) / TW_SPAN;
    const int bias = own->levels.bias;
    if (!job->machine->set->dots->spans->sum(runs, bytes, spans) && job->counts_on_headroom)
        *job->lacks_headroom = true;
    if (per_run == 1 && !tw_has_offsets(job)) { /* only offsets need the segments' starts */
        for (int64_t span = 0; span < spans; span++)
            runs[span] =
                run_start(bias, (lane_sums){(int16_t)sums[span], (int16_t)(sums[span] >> 16)});
        return;
    }
    for (int64_t span = 0; span < spans; segment++) {
        int32_t total = 0;
        for (const int64_t end = tw_min(span + per_segment, spans); span < end;) {
            lane_sums run = {0};
            for (const int64_t last = tw_min(span + per_run, end); span < last; span++) {
                run.first += (int16_t)sums[span];
                run.second += (int16_t)(sums[span] >> 16);
            }
            total += run.first + run.second;
            *runs++ = run_start(bias, run);
        }
        segment->start = -bias * total;
    }
}

TW_INLINE void widen_four(int16_t *restrict wide, const int8_t *restrict bytes) {
    wide[0] = (int16_t)bytes[0];
    wide[1] = (int16_t)bytes[2];
    wide[2] = (int16_t)bytes[1];
    wide[3] = (int16_t)bytes[3];
}

static void widen_left(int16_t *restrict wide, const int8_t *restrict bytes, int64_t depth) {
    const int64_t whole = depth - depth % 4;
    for (int64_t k = 0; k < whole; k += 4)
        widen_four(wide + k, bytes + k);
    if (whole == depth) return;
    int8_t rest[4] = {0};
    memcpy(rest, bytes + whole, (size_t)(depth - whole));
    widen_four(wide + whole, rest);
}

/* Gives each segment whole lines of its own, with zeros for what its neighbours have in them.
 * Returns how many bytes that makes. */
static int64_t spread_segments(const tw_gemm_job *job, char *row, int8_t *out,
                               const int8_t *bytes) {
    const tw_integer_plan *own = &job->integers;
    tw_segment *segment = (tw_segment *)(row + own->segments_at);
    uint32_t *runs = (uint32_t *)(row + own->runs_at);
    const int64_t depth = job->depth, line = tw_integer_line_depth(job);
    int64_t length = 0;
    memset(out, 0, (size_t)(own->segments * tw_segment_extent(job)));
    for (int64_t k = 0; k < depth; k += own->segment_depth, segment++) {
        const int64_t count = tw_min(own->segment_depth, depth - k), lead = k & (line - 1);
        memcpy(out + length + lead, bytes + k, (size_t)count);
        segment->start = start_segment(own, out + length, lead + count, &runs);
        length += (lead + count + line - 1) & -line;
    }
    return length;
}

/* Writes all of a packed row but the scales and offsets. Unless the row is wide, its K `bytes` may
 * be at `spare_at` if segments share lines, and otherwise at its start. */
static void pack_bytes(const tw_gemm_job *job, char *row, const int8_t *bytes) {
    const tw_integer_plan *own = &job->integers;
    if (own->shares_lines) {
        int8_t *spread = (int8_t *)row + (own->wide_left ? own->spare_at : 0);
        const int64_t length = spread_segments(job, row, spread, bytes);
        if (own->wide_left) widen_left((int16_t *)row, spread, length);
        return;
    }
    tw_segment *segment = (tw_segment *)(row + own->segments_at);
    uint32_t *runs = (uint32_t *)(row + own->runs_at);
    const int64_t depth = job->depth;
    if (own->in_runs || own->wide_left) {
        if (own->in_spans) start_spans(job, row, bytes);
        for (int64_t k = 0; k < depth && !own->in_spans; k += own->segment_depth, segment++)
            segment->start =
                start_segment(own, bytes + k, tw_min(own->segment_depth, depth - k), &runs);
        if (own->wide_left) {
            widen_left((int16_t *)row, bytes, depth);
            return;
        }
        memmove(row, bytes, (size_t)depth);
    } else {
        job->machine->set->dots->pack_left((int8_t *)row, segment, bytes, depth, own->segment_depth,
                                           own->levels.bias);
    }
    const int64_t padding = -depth & (tw_integer_line_depth(job) - 1);
    if (padding > 0) memset(row + depth, 0, (size_t)padding);
}

/* The threads share this row, and behind it are the bytes that it is made from. */
void tw_pack_ones(const tw_gemm_job *job) {
    if (!job->args->x.offset) return;
    char *row = tw_shared_scratch(job);
    pack_bytes(job, row, memset(row + job->left_stride, 1, (size_t)job->depth));
}

void tw_pack_integer_row(const tw_gemm_job *job, int64_t index, const tw_gemm_row *x) {
    const tw_integer_plan *own = &job->integers;
    char *row = tw_packed_row(job, 0, index);
    bool is_mxfp4 = job->x_encoding == TW_ENCODING_E2M1;
    char *unpacked = row + (own->shares_lines ? own->spare_at : 0);
    if (is_mxfp4) {
        const uint8_t *pairs = x->values;
        for (int64_t i = 0, count = job->depth / 2; i < count; i++) {
            int8_t pair[] = {QUADRUPLED_E2M1[pairs[i] & 15], QUADRUPLED_E2M1[pairs[i] >> 4]};
            memcpy(unpacked + 2 * i, pair, sizeof pair);
        }
    }
    pack_bytes(job, row, is_mxfp4 ? (const int8_t *)unpacked : (const int8_t *)x->values);

    tw_segment *segments = (tw_segment *)(row + own->segments_at);
    if (job->x_group_size == own->segment_depth && x->scale_dtype == TW_F32 && !x->offsets) {
        for (int64_t i = 0, count = own->segments; i < count; i++)
            segments[i].scale = *(const float *)(x->scales + i * x->scale_step) * own->levels.step;
        return;
    }
    float *offsets = (float *)(row + own->x_offsets_at);
    int64_t per_group = tw_ceil_div(job->x_group_size, own->segment_depth);
    for (int64_t i = 0, group = 0; i < own->segments; group++) {
        float scale = tw_row_scale(x, group) * own->levels.step;
        float offset = tw_row_offset(x, group);
        for (int64_t end = tw_min(i + per_group, own->segments); i < end; i++) {
            segments[i].scale = scale;
            if (x->offsets) offsets[i] = offset;
        }
    }
}
