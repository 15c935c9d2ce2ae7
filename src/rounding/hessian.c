/* The products are the GEMM driver's, so no bit depends on the number of threads. */
#include "rounding/hessian.h"

#include <stdlib.h>

#include "kernels/isa/set_quantised.h"
#include "kernels/walk.h"

enum { BLOCK = TW_FEEDBACK_BLOCK, GRAM_ROWS = 192, TOKENS_AT_ONCE = 32 };

/* A sequence's first token can have activations a hundred times the others', which would drown
 * them. No row counts for more than this many times the median's energy. */
static const double MOST_ENERGY = 16;

/* As shares of the mean of the diagonal. The second is for as many rows as there are columns, and
 * keeps a few rows from being fitted too closely. Less damping did worse on other text. */
static const double LEAST_DAMPING = 0.03, SCARCE_DAMPING = 0.15;

void *tw_aligned_memory(tw_arena *arena, size_t bytes) {
    char *memory = TW_NEW(arena, char, bytes + TW_CACHE_LINE);
    return memory + -(uintptr_t)memory % TW_CACHE_LINE;
}

void tw_load_rotated(const tw_machine *machine, float *out, const tw_tensor *matrix, int64_t row,
                     int64_t rotation) {
    const tw_machine alone = tw_one_thread(machine);
    const int64_t width = matrix->shape[1];
    const tw_tensor to = tw_matrix(out, TW_F32, 1, width, width);
    tw_tensor from = *matrix;
    from.data = tw_position_address(matrix, 1, row);
    from.shape[0] = 1;
    tw_copy(&alone, &to, &from);
    machine->set->quantisers->rotate(out, (tw_span){out, TW_F32}, width, rotation);
}

typedef struct factoring {
    tw_machine machine;
    tw_arena *arena;
    size_t scratch_bytes;
    const tw_tensor *x;
    int64_t rows, depth, rotation;
    float *row_factors; /* 0 for a row that does not count */
    int32_t *order;
    uint16_t *columns; /* X^T in bf16, whose rounding is far below the damping */
    float *spare;      /* TOKENS_AT_ONCE rows for each thread */
    float *matrix, *pivots;
    float *product; /* the latest */
    tw_interval block;
} factoring;

static const void *pack(factoring *f, void *into, tw_tensor weight) {
    const size_t bytes =
        tw_packed_size(&f->machine, weight.dtype, weight.shape[0], weight.shape[1]);
    if (!into) into = tw_aligned_memory(f->arena, bytes);
    tw_pack_weight(&f->machine, into, &weight, 1);
    return into;
}

/* By the first `columns` of a packed weight. */
static void multiply(factoring *f, tw_tensor x, const void *packed, int64_t columns) {
    const tw_tensor out = tw_matrix(f->product, TW_F32, x.shape[0], columns, columns);
    const tw_gemm_args args = {.x.values = &x, .packed = packed, .out = &out};
    const size_t bytes = tw_gemm_scratch(&f->machine, &args);
    if (bytes > f->scratch_bytes) {
        f->scratch_bytes = 2 * bytes;
        f->machine.scratch = tw_aligned_memory(f->arena, f->scratch_bytes);
    }
    tw_gemm(&f->machine, &args);
}

/* The inputs */

typedef struct ranked {
    double energy;
    int32_t index;
} ranked;

static int by_energy(const void *left, const void *right) {
    const ranked *a = left, *b = right;
    if (a->energy != b->energy) return a->energy < b->energy ? -1 : 1;
    return (a->index > b->index) - (a->index < b->index);
}

/* Scales the rows to a median energy of 1, and returns the median that they had. */
static double weigh_rows(factoring *f, int64_t *counted) {
    ranked *energies = TW_NEW(f->arena, ranked, f->rows + 1);
    *counted = 0;
    for (int64_t row = 0; row < f->rows; row++) {
        tw_load_rotated(&f->machine, f->spare, f->x, row, 1);
        double energy = 0;
        for (int64_t k = 0; k < f->depth; k += TW_SUM_BLOCK)
            energy += f->machine.set->rows->sum_squares((tw_span){f->spare + k, TW_F32},
                                                        tw_min(TW_SUM_BLOCK, f->depth - k));
        if (isfinite(energy) && energy > 0) energies[(*counted)++] = (ranked){energy, (int32_t)row};
    }
    qsort(energies, (size_t)*counted, sizeof *energies, by_energy);
    const double median = energies[*counted / 2].energy;
    for (const ranked *row = energies; row < energies + *counted; row++)
        f->row_factors[row->index] =
            (float)sqrt(fmin(MOST_ENERGY * median / row->energy, 1) / median);
    return median;
}

static void load_weighed(const factoring *f, float *out, int64_t row) {
    const float factor = f->row_factors[row];
    if (factor == 0) {
        memset(out, 0, (size_t)f->depth * sizeof *out);
        return;
    }
    tw_load_rotated(&f->machine, out, f->x, row, f->rotation);
    for (int64_t k = 0; k < f->depth; k++)
        out[k] *= factor;
}

/* The columns that matter most are rounded first, while many others can make up for them. */
static void order_columns(factoring *f) {
    ranked *energies = TW_NEW(f->arena, ranked, f->depth);
    float *sums = TW_NEW(f->arena, float, f->depth);
    for (int64_t row = 0; row < f->rows; row++) {
        load_weighed(f, f->spare, row);
        for (int64_t k = 0; k < f->depth; k++)
            sums[k] += f->spare[k] * f->spare[k];
    }
    for (int64_t k = 0; k < f->depth; k++)
        energies[k] = (ranked){sums[k], (int32_t)k};
    qsort(energies, (size_t)f->depth, sizeof *energies, by_energy);
    for (int64_t k = 0; k < f->depth; k++)
        f->order[k] = energies[k].index;
}

static void transpose_task(void *argument, int64_t task, int thread) {
    const factoring *f = argument;
    float *rows = f->spare + (int64_t)thread * TOKENS_AT_ONCE * f->depth;
    const int64_t first = task * TOKENS_AT_ONCE, count = tw_min(TOKENS_AT_ONCE, f->rows - first);
    for (int64_t i = 0; i < count; i++)
        load_weighed(f, rows + i * f->depth, first + i);
    for (int64_t k = 0; k < f->depth; k++) {
        float column[TOKENS_AT_ONCE];
        for (int64_t i = 0; i < count; i++)
            column[i] = rows[i * f->depth + f->order[k]];
        f->machine.set->rows->convert((tw_span){f->columns + k * f->rows + first, TW_BF16},
                                      (tw_span){column, TW_F32}, count);
    }
}

/* Fills the lower triangle with X^T X. */
static void multiply_inputs(factoring *f) {
    f->columns = TW_NEW(f->arena, uint16_t, f->depth * f->rows);
    tw_run_tasks(&f->machine, tw_ceil_div(f->rows, TOKENS_AT_ONCE), transpose_task, f);
    const void *packed = pack(f, NULL, tw_matrix(f->columns, TW_BF16, f->depth, f->rows, f->rows));
    for (int64_t first = 0; first < f->depth; first += GRAM_ROWS) {
        const int64_t end = tw_min(first + GRAM_ROWS, f->depth);
        multiply(f, tw_matrix(f->columns + first * f->rows, TW_BF16, end - first, f->rows, f->rows),
                 packed, end);
        for (int64_t row = first; row < end; row++)
            memcpy(f->matrix + row * f->depth, f->product + (row - first) * end,
                   (size_t)(row + 1) * sizeof(float));
    }
}

/* Cholesky's factorisation, looking left */

/* Finishes a row's part of the block. Above the diagonal, the block has its transpose. */
static void solve_row(const factoring *f, int64_t row) {
    const int64_t first = f->block.begin, count = tw_min(f->block.end, row + 1) - first;
    float *restrict own = f->matrix + row * f->depth + first;
    const float *earlier = f->product + (row - first) * tw_length(f->block);
    for (int64_t j = 0; j < count; j++)
        own[j] -= earlier[j];
    for (int64_t j = 0; j < count && first + j < row; j++) {
        float *above = f->matrix + (first + j) * f->depth + first;
        const float entry = own[j] /= above[j];
        if (row < f->block.end) above[row - first] = entry;
        for (int64_t i = j + 1; i < count; i++)
            own[i] -= entry * above[i];
    }
}

static void solve_rows(void *argument, tw_interval rows) {
    const factoring *f = argument;
    for (int64_t row = rows.begin; row < rows.end; row++)
        solve_row(f, f->block.end + row);
}

static void factor(factoring *f, float damping) {
    const int64_t depth = f->depth;
    void *packed = tw_aligned_memory(f->arena, tw_packed_size(&f->machine, TW_F32, BLOCK, depth));
    for (int64_t first = 0; first < depth; first += BLOCK) {
        f->block = (tw_interval){first, tw_min(first + BLOCK, depth)};
        const int64_t width = tw_length(f->block), below = depth - f->block.end;
        const float *rows = f->matrix + first * depth;
        if (first > 0) pack(f, packed, tw_matrix(rows, TW_F32, width, first, depth));
        multiply(f, tw_matrix(rows, TW_F32, depth - first, first, depth), packed, width);
        for (int64_t row = first; row < f->block.end; row++) {
            solve_row(f, row);
            float *diagonal = f->matrix + row * depth + row;
            f->pivots[row] = fmaxf(*diagonal, 0) + damping; /* only rounding makes it negative */
            *diagonal = sqrtf(f->pivots[row]);
        }
        tw_parallel_for(&f->machine, below, below * width * width, solve_rows, f);
    }
    for (int64_t row = 0; row < depth; row++)
        for (int64_t k = 0; k < row; k++)
            f->matrix[row * depth + k] /= f->matrix[k * depth + k];
}

static const void *const *pack_blocks(factoring *f) {
    const int64_t depth = f->depth;
    const void **packed = TW_NEW(f->arena, const void *, tw_ceil_div(depth, BLOCK));
    for (int64_t end = BLOCK; end < depth; end += BLOCK) {
        tw_tensor transposed =
            tw_matrix(f->matrix + end * depth + end - BLOCK, TW_F32, BLOCK, depth - end, 1);
        transposed.strides[1] = depth;
        packed[end / BLOCK - 1] = pack(f, NULL, transposed);
    }
    return packed;
}

tw_hessian tw_factor_hessian(const tw_machine *machine, tw_arena *arena, const tw_tensor *x) {
    const int64_t rows = x->shape[0], depth = x->shape[1];
    factoring f = {.machine = *machine,
                   .arena = arena,
                   .x = x,
                   .rows = rows,
                   .depth = depth,
                   .rotation = tw_rotation_for(depth),
                   .row_factors = TW_NEW(arena, float, rows),
                   .order = TW_NEW(arena, int32_t, depth),
                   .spare = TW_NEW(arena, float, depth * machine->threads * TOKENS_AT_ONCE),
                   .matrix = TW_NEW(arena, float, (depth * depth)),
                   .pivots = TW_NEW(arena, float, depth),
                   .product = TW_NEW(arena, float, (GRAM_ROWS * depth))};
    int64_t counted;
    const double unit = weigh_rows(&f, &counted) / (double)tw_max(counted, 1);
    order_columns(&f);
    if (counted > 0) multiply_inputs(&f);

    double trace = 0;
    for (int64_t k = 0; k < depth; k++)
        trace += f.matrix[k * depth + k];
    /* Without inputs, H is a multiple of the identity, and each weight is rounded to nearest. */
    const double damping =
        counted > 0 ? trace * (LEAST_DAMPING / (double)depth + SCARCE_DAMPING / (double)counted)
                    : 1;
    factor(&f, (float)damping);
    for (int64_t k = 0; k < depth; k++)
        f.pivots[k] = (float)(f.pivots[k] * unit);
    return (tw_hessian){depth,           f.order,      f.pivots,      f.matrix,
                        pack_blocks(&f), trace * unit, damping * unit};
}
