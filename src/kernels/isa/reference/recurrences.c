/* The recurrences' innermost loops, in portable C. */
#include <math.h>

#include "kernels/isa/reference/spans.h"
#include "kernels/isa/set.h"

static void convolve(tw_span out, const tw_taps *taps, int64_t channels) {
    for (int64_t c = 0; c < channels; c++) {
        float sum = taps->bias ? load_element(taps->bias, out.dtype, c) : 0;
        for (int i = 0; i < taps->count; i++)
            sum += taps->weights[i * channels + c] * load_element(taps->inputs[i], out.dtype, c);
        store(out, c, sum);
    }
}

static void advance(const tw_strip_step *step) {
    for (int column = 0; column < TW_STRIP_COLUMNS; column++) {
        float written = step->values[column], sum = 0;
        if (step->decayed_key) {
            float recalled = 0;
            for (int64_t row = 0; row < step->rows; row++)
                recalled += step->decayed_key[row] * step->state[row * TW_STRIP_COLUMNS + column];
            written = (written - recalled) * step->beta;
        }
        for (int64_t row = 0; row < step->rows; row++) {
            const int64_t at = row * TW_STRIP_COLUMNS + column;
            const float decay =
                step->rates ? expf(step->rates[at] * step->steps[column]) : step->decays[row];
            step->state[at] = step->state[at] * decay + step->key[row] * written;
            sum += step->query[row] * step->state[at];
        }
        step->out[column] = sum;
    }
}

const tw_recurrence_kernels tw_reference_recurrences = {convolve, advance};
