/* The recurrences' innermost loops. A strip's row is a few vectors, each with its own sums. */
#include "kernels/isa/vector/functions.h"

enum { VECTORS = TW_STRIP_COLUMNS / VEC_LANES };

TW_INLINE void convolve_as(tw_dtype dtype, void *out, const tw_taps *taps, int64_t channels) {
    for (int64_t c = 0; c < channels; c += VEC_LANES) {
        vec sum =
            taps->bias ? span_load((tw_span){(void *)taps->bias, dtype}, c, channels) : vec_zero();
        for (int i = 0; i < taps->count; i++) {
            const tw_span weights = {(void *)(taps->weights + i * channels), TW_F32};
            const tw_span inputs = {(void *)taps->inputs[i], dtype};
            sum = vec_fma(span_load(weights, c, channels), span_load(inputs, c, channels), sum);
        }
        span_store((tw_span){out, dtype}, c, channels, sum);
    }
}

static void convolve(tw_span out, const tw_taps *taps, int64_t channels) {
    WITH_DTYPE(out.dtype, convolve_as, out.data, taps, channels);
}

TW_INLINE void correct(const tw_strip_step *step, vec *written) {
    vec recalled[VECTORS] = {0};
    for (int64_t row = 0; row < step->rows; row++) {
        const vec key = vec_splat(step->decayed_key[row]);
        const float *state = step->state + row * TW_STRIP_COLUMNS;
        UNROLLED
        for (int64_t v = 0; v < VECTORS; v++)
            recalled[v] = vec_fma(key, vec_load(state + v * VEC_LANES), recalled[v]);
    }
    UNROLLED
    for (int v = 0; v < VECTORS; v++)
        written[v] = (written[v] - recalled[v]) * step->beta;
}

/* `step` is a copy, which the stores to the state cannot alias. */
TW_INLINE void update(bool has_rates, tw_strip_step step, const vec *written) {
    vec sums[VECTORS] = {0};
    for (int64_t row = 0; row < step.rows; row++) {
        const vec key = vec_splat(step.key[row]), query = vec_splat(step.query[row]);
        vec decay = vec_splat(has_rates ? 0 : step.decays[row]);
        UNROLLED
        for (int64_t v = 0; v < VECTORS; v++) {
            const int64_t at = row * TW_STRIP_COLUMNS + v * VEC_LANES;
            if (has_rates)
                decay = vec_exp(vec_load(step.rates + at) * vec_load(step.steps + v * VEC_LANES));
            const vec state = vec_fma(key, written[v], vec_load(step.state + at) * decay);
            vec_store(step.state + at, state);
            sums[v] = vec_fma(query, state, sums[v]);
        }
    }
    UNROLLED
    for (int64_t v = 0; v < VECTORS; v++)
        vec_store(step.out + v * VEC_LANES, sums[v]);
}

static void advance(const tw_strip_step *step) {
    vec written[VECTORS];
    UNROLLED
    for (int64_t v = 0; v < VECTORS; v++)
        written[v] = vec_load(step->values + v * VEC_LANES);
    if (step->decayed_key) correct(step, written);
    if (step->rates)
        update(true, *step, written);
    else
        update(false, *step, written);
}

const tw_recurrence_kernels VEC_EXPORT(recurrences) = {convolve, advance};
