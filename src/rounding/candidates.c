#include "rounding/candidates.h"

#include "rounding/feedback.h"

static const tw_weight_format_id FORMATS[TW_STORED_WIDTHS] = {TW_WEIGHT_NORMAL4, TW_WEIGHT_INT5,
                                                              TW_WEIGHT_INT6};

/* The share of a weight's variance that int8 adds, where a group's peak is three deviations. */
static const double WIDEST_ERROR = 3.0 * 3 / (127 * 127 * 12);

/* Of a row. */
static int64_t scale_bytes(int bits, int64_t depth) {
    return depth / tw_rotated_group(bits, depth) * (int64_t)sizeof(uint16_t);
}

tw_candidates tw_make_candidates(tw_arena *arena, uint64_t key, const tw_tensor *weight) {
    tw_candidates made = {.matrices = weight->rank == 3 ? weight->shape[0] : 1,
                          .rows = weight->shape[weight->rank - 2],
                          .depth = weight->shape[weight->rank - 1]};
    made.column_errors = TW_NEW(arena, float, made.rows);
    for (int width = 0; width < TW_STORED_WIDTHS; width++) {
        const tw_weight_format *format = &TW_WEIGHT_FORMATS[FORMATS[width]];
        const size_t bytes =
            (size_t)(made.matrices * made.rows) *
            (size_t)(scale_bytes(format->bits, made.depth) + tw_bytes_of_codes(format, made.depth));
        made.rounded[width] = (tw_rounded_weight){key, format, TW_NEW(arena, char, bytes), bytes};
    }
    return made;
}

static double mean_square_sum(const tw_machine *machine, tw_arena *work, const tw_tensor *matrix) {
    const int64_t depth = matrix->shape[1];
    float *row = TW_NEW(work, float, depth);
    double sum = 0;
    for (int64_t i = 0; i < matrix->shape[0]; i++) {
        tw_load_rotated(machine, row, matrix, i, 1);
        for (int64_t k = 0; k < depth; k++)
            sum += row[k] * row[k];
    }
    return sum / (double)depth;
}

void tw_round_candidates(const tw_machine *machine, tw_arena *work, tw_candidates *candidates,
                         const tw_hessian *hessian, const tw_tensor *weight, int64_t index,
                         double share) {
    const int64_t rows = candidates->rows, first = index * rows;
    const int axis = weight->rank - 2;
    tw_tensor matrix = tw_matrix(tw_position_address(weight, axis, index), weight->dtype, rows,
                                 candidates->depth, weight->strides[axis]);
    matrix.strides[1] = weight->strides[axis + 1];
    float *errors = TW_NEW(work, float, rows);
    for (int width = 0; width < TW_STORED_WIDTHS; width++) {
        const tw_rounded_weight *into = &candidates->rounded[width];
        const int64_t depth = candidates->depth;
        uint16_t *scales =
            (uint16_t *)into->data + first * depth / tw_rotated_group(into->format->bits, depth);
        uint8_t *codes = (uint8_t *)into->data +
                         candidates->matrices * rows * scale_bytes(into->format->bits, depth) +
                         first * tw_bytes_of_codes(into->format, depth);
        tw_round_with_feedback(machine, work, hessian, &matrix, into->format,
                               (tw_rounded_rows){codes, scales, errors});
        for (int64_t row = 0; row < rows; row++) {
            candidates->errors[width] += share * errors[row];
            if (width == 0) candidates->column_errors[row] += (float)share * errors[row];
        }
    }
    candidates->errors[TW_STORED_WIDTHS] +=
        share * WIDEST_ERROR * hessian->trace * mean_square_sum(machine, work, &matrix);
}

double tw_candidate_bits(const tw_candidates *candidates, int width) {
    if (width < TW_STORED_WIDTHS) return 8 * (double)candidates->rounded[width].bytes;
    return 8 * (double)(candidates->matrices * candidates->rows *
                        (candidates->depth + scale_bytes(8, candidates->depth)));
}
